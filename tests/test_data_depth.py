"""Pictures whose samples aren't plain bytes. Pillow can't write most, so they are made here."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bnn
from bnn import reference
from bnn.data import Hints
from bnn.errors import DataError
from tests.data_cases import network, pixels, put, read

GREY, COLOUR = (pixels(4, 6, bands)[0].astype(np.int64) for bands in (1, 3))
SHOWN = GREY > 99


def png(samples, clear=()):
    height, width, bands = samples.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[bands]
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 16, kind)]
    chunks += [b"tRNS" + np.array(clear, ">u2").tobytes()] * bool(clear)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(samples, dtype, photometric=1, bits=None, zipped=False, planar=1):
    (height, width, bands), dtype = samples.shape, np.dtype(dtype)
    order, data = ">" if dtype.byteorder == ">" else "<", samples.astype(dtype).tobytes()
    if bits:
        data = np.packbits(samples.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes()
    data = zlib.compress(data) if zipped else data
    tags = {256: width, 257: height, 258: bits or 8 * dtype.itemsize, 259: 8 if zipped else 1}
    tags |= {262: photometric, 273: 8, 277: bands, 278: height, 279: len(data), 284: planar}
    tags |= {339: "uif".index(dtype.kind) + 1}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def ppm(samples, most):
    kind = "P5" if samples.shape[2] == 1 else "P6"
    return f"{kind} 6 4 {most} ".encode() + samples.astype(">u2").tobytes()


def decoded(tmp_path, content, expected, stated=None):
    model = network(expected.shape, background=7)
    return read(put(tmp_path, "a.png", content), model, hints=Hints(picture_range=stated))[0][0]


PLAIN = {
    "16 bits": (png(GREY * 256 + 99), GREY),
    "16-bit colour": (png(COLOUR * 256 + 99), COLOUR),
    "dark, but stretched from bytes": (png(GREY // 32 * 257), GREY // 32),
    "black": (png(0 * COLOUR), 0 * COLOUR),
    "12-bit TIFF": (tiff(GREY * 16, "u2", bits=12), GREY),
    "dark 12-bit TIFF": (tiff(GREY, "u2", bits=12), GREY // 16),
    "dark 12-bit PGM": (ppm(GREY // 32 * 16 + 8, 4095), GREY // 32),
    "WhiteIsZero": (tiff(65535 - GREY * 257, "u2", photometric=0), GREY),
    "8-bit WhiteIsZero": (tiff(255 - GREY, "u1", photometric=0), GREY),
    "signed bytes": (tiff(GREY - 128, "i1"), GREY),
    "signed words": (tiff(GREY * 257 - 32768, ">i2"), GREY),
    "grey and alpha": (png(np.dstack([GREY * 257, SHOWN * 65535])), np.where(SHOWN, GREY, 7)),
    "colour and alpha": (png(np.dstack([COLOUR * 257, SHOWN * 65535])), np.where(SHOWN, COLOUR, 7)),
    "a clear grey": (png(np.where(SHOWN, GREY * 257, 300), [300]), np.where(SHOWN, GREY, 7)),
    "a clear colour": (
        png(np.where(SHOWN, COLOUR * 257, [300, 1, 2]), [300, 1, 2]),
        np.where(SHOWN, COLOUR, 7),
    ),
}


@pytest.mark.parametrize("form", PLAIN)
def test_what_a_file_declares_is_honoured(tmp_path, form):
    content, expected = PLAIN[form]
    assert_array_equal(decoded(tmp_path, content, expected), expected)


DOUBTFUL = {
    "8 bits": (png(GREY), GREY, (0, 255)),
    "12 bits": (png(GREY * 16), GREY, (0, 4095)),
    "14 bits": (tiff(GREY * 64, ">u2"), GREY, (0, 16383)),
    "dark": (png(GREY * 16), GREY // 16, (0, 65535)),
    "colour PNG": (png(COLOUR), COLOUR, (0, 255)),
    "colour TIFF": (tiff(COLOUR * 16, "<u2", 2), COLOUR, (0, 4095)),
    "zipped colour TIFF": (tiff(COLOUR * 16, ">u2", 2, zipped=True), COLOUR, (0, 4095)),
    "PGM": (ppm(GREY * 16, 65535), GREY, (0, 4095)),
    "PPM": (ppm(COLOUR * 16, 65535), COLOUR, (0, 4095)),
    "alpha of 8 bits": (png(np.dstack([GREY, SHOWN * 255])), np.where(SHOWN, GREY, 7), (0, 255)),
    "WhiteIsZero": (tiff(4095 - GREY * 16, "u2", photometric=0), GREY, (0, 4095)),
    "signed, never negative": (tiff(GREY * 128, "i2"), GREY, (0, 32767)),
    "signed, narrow": (tiff(GREY * 16 - 1024, "i2"), GREY, (-1024, 3071)),
    "32 bits": (tiff(GREY << 24, "u4"), GREY, (0, 2**32 - 1)),
    "floats": (tiff(GREY / 255, "f4"), GREY, (0, 1)),
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_doubtful_range_is_asked_for(tmp_path, form):
    content, expected, stated = DOUBTFUL[form]
    with pytest.raises(DataError, match=r"a\.png .*--picture-range"):
        decoded(tmp_path, content, expected)
    assert_array_equal(decoded(tmp_path, content, expected, stated), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(GREY * 257), "outside --picture-range"),
        (tiff(GREY * np.nan, "f4"), "outside --picture-range"),
        (tiff(COLOUR, "u2", 2, planar=2), "separate planes"),
    ],
    ids=range(3),
)
def test_a_stated_range_never_clips(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        decoded(tmp_path, content, GREY, (0, 4095))


@pytest.mark.parametrize("name", ["run", "verify", "sweep --batch 1", "tune --threads 1"])
@pytest.mark.parametrize(
    ("data", "answer"), [("a.png", "--picture-range 0,4095"), ("a.npy", "--data-layout nchw")]
)
def test_each_command_asks_and_takes_the_answer(command, tmp_path, name, data, answer):
    bnn.save_model(model := network(COLOUR.shape), "m")
    put(tmp_path, "a.png", png(COLOUR * 16))
    np.save("a.npy", COLOUR.transpose(2, 0, 1).reshape(1, -1))
    line, option = f"{name} m --device cpu --data {data}", answer.split()[0]
    for refused in (command(line), command(f"{line} {option} 9,x")):
        assert refused.status == 2
        assert option in refused.err
    assert command(f"{line} {answer}" + " --output s.npy" * (name == "run")).status == 0
    if name == "run":
        assert_array_equal(np.load("s.npy"), reference.scores(model, COLOUR[None]))
