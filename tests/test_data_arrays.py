"""npy, npz, IDX and CIFAR files, and fitting them to a network's input."""

import gzip
import pickle
import subprocess
import sys
from functools import partial
from hashlib import md5

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bnn.data import Hints, cifar, dataset, open_data
from bnn.errors import DataError
from bnn.network import PixelScale
from bnn.pixels import input_values
from tests.data_cases import (
    CLASSES,
    LABELS,
    cifar_archive,
    cifar_records,
    idx,
    network,
    pixels,
    put,
    read,
    saved,
)

GREY = pixels(4, 5)
COLOUR = pixels(32, 32, 3)
FORMS = {
    "a.npy": saved(np.save, GREY),
    "a.npy.gz": gzip.compress(saved(np.save, GREY)),
    "by column.npy": saved(np.save, np.asfortranarray(GREY)),
    "flat.npy": saved(np.save, GREY.reshape(7, -1)),
    "planes.npy": saved(np.save, GREY[:, None]),
    "wide.npy": saved(np.save, GREY.astype(">i8")),
    "whole floats.npy": saved(np.save, GREY.astype(np.float64)),
    "a.npz": saved(np.savez, GREY),
    "packed.npz": saved(np.savez_compressed, anything=GREY),
    "by column.npz": saved(np.savez_compressed, images=np.asfortranarray(GREY)),
    "idx": idx(GREY),
    "idx.bin": idx(GREY.astype(np.int16)),
    "idx.gz": gzip.compress(idx(GREY)),
    "two members.gz": gzip.compress(idx(GREY)[:50]) + gzip.compress(idx(GREY)[50:]),
    "unzipped by a browser.gz": idx(GREY),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_images_in_any_chunks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(dataset, "CHUNK_BYTES", 1)
    data = open_data(put(tmp_path, name, FORMS[name]), network())
    for batch, sizes in ((3, [3, 3, 1]), (7, [7])):
        chunks = list(data.chunks(batch))
        assert [len(chunk) for chunk in chunks] == sizes
        assert_array_equal(np.concatenate(chunks), GREY[..., None], strict=True)
    assert_array_equal(data.head(2)[..., 0], GREY[:2])
    assert {at: image.sum() for at, image in data.sample(3).items()} == {
        at: GREY[at].sum() for at in (0, 3, 6)
    }


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": GREY, "labels": LABELS},
        {"X": GREY, "y": LABELS[:, None].astype(float)},
        {"x_train": GREY[:2], "y_train": LABELS[:2], "x_test": GREY, "y_test": LABELS},
        {"images": GREY, "labels": np.eye(3)[LABELS]},
        {"images": GREY, "labels": np.array(CLASSES)[LABELS]},
    ],
)
def test_labels_in_an_npz(tmp_path, arrays):
    path = put(tmp_path, "a.npz", saved(np.savez, **arrays))
    assert read(path)[1] == LABELS.tolist()
    assert read(path, limit=2)[1] == [2, 0]


@pytest.mark.parametrize(
    "content",
    [
        idx(LABELS),
        saved(np.save, LABELS),
        "2\n0\n1\n1\n0\n2\n1",
        "\ufeffLabel\r\nankle boot\r\nT-shirt/top\r\n\r\nCAFÉ\r\n1\r\n0\r\n2\r\n1.0\r\n",
    ],
)
def test_labels_in_a_file_of_their_own(tmp_path, content):
    images = put(tmp_path, "a.npy", FORMS["a.npy"])
    assert read(images, labels=put(tmp_path, "b", content))[1] == LABELS.tolist()


def test_numbers_that_are_class_names_are_not_positions(tmp_path):
    images = put(tmp_path, "a.npy", saved(np.save, GREY[:2]))
    model = network(classes=("1", "2", "3"))
    assert read(images, model, labels=put(tmp_path, "b", "3\n1"))[1] == [2, 0]
    with pytest.raises(DataError, match="'0' is none of"):
        read(images, model, labels=put(tmp_path, "b", "0\n1"))


def test_a_published_folder_gives_the_part_that_is_asked_for(tmp_path):
    put(tmp_path, "t10k-images-idx3-ubyte", idx(GREY))
    put(tmp_path, "t10k-labels-idx1-ubyte.gz", gzip.compress(idx(LABELS)))
    with pytest.raises(DataError):
        read(tmp_path, training=True)
    put(tmp_path, "train-images.idx3-ubyte", idx(GREY[:2]))
    put(tmp_path, "train-labels.idx1-ubyte", idx(LABELS[:2]))
    assert read(tmp_path)[1] == LABELS.tolist()
    assert read(tmp_path, training=True)[1] == [2, 0]


def test_one_image_needs_no_axis_for_the_count(tmp_path):
    images, _ = read(put(tmp_path, "a.npy", saved(np.save, GREY[0])))
    assert_array_equal(images[..., 0], GREY[:1])


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_cifar_batches(tmp_path, layout):
    wanted = COLOUR if layout == "NHWC" else COLOUR.transpose(0, 3, 1, 2)
    model = network(wanted.shape[1:], layout=layout)
    put(tmp_path, "set/data_batch_1.bin", cifar_records(COLOUR[:3], LABELS[:3]))
    put(tmp_path, "set/data_batch_2.bin", cifar_records(COLOUR[3:], LABELS[3:]))
    for path in (
        put(tmp_path, "ten.bin", cifar_records(COLOUR, LABELS)),
        put(tmp_path, "hundred.bin", cifar_records(COLOUR, LABELS * 9, LABELS)),
        put(tmp_path, "a.tar.gz", cifar_archive("test_batch.bin", cifar_records(COLOUR, LABELS))),
        tmp_path / "set",
    ):
        for limit in (2, 5, 7):
            images, labels = read(path, model, training=path.is_dir(), limit=limit)
            assert_array_equal(images, wanted[:limit])
            assert labels == LABELS[:limit].tolist()


def test_only_a_pickle_of_known_hash_is_loaded(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    model, trap = network((32, 32, 3)), pickle.dumps(Trap())
    for content in (trap, cifar_archive("test_batch", trap), saved(np.save, np.array([Trap()]))):
        with pytest.raises(DataError, match="pickle"):
            read(put(tmp_path, "test_batch", content), model)
    assert not (tmp_path / "ran").exists()

    rows = COLOUR.transpose(0, 3, 1, 2).reshape(7, -1)
    batch = pickle.dumps({"data": rows, "labels": LABELS.tolist()}, 2)
    monkeypatch.setattr(cifar, "PICKLED_TEST_BATCH_MD5", md5(batch).hexdigest())
    assert_array_equal(read(put(tmp_path, "test_batch", batch), model)[0], COLOUR)


@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("stored", ["NHWC", "NCHW"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("form", ["picture", "row", "viewed row"])
def test_layout_and_scale_follow_the_input(tmp_path, channels, stored, layout, form):
    def arranged(images, order):
        return images if order == "NHWC" else images.transpose(0, 3, 1, 2)

    images = pixels(6, 5, channels)
    mean, std = np.float32([0.5, 0.4, 0.3][:channels]), np.float32([0.2, 0.3, 0.7][:channels])
    wanted = arranged((images.astype(np.float32) / 255 - mean) / std, layout)
    model = network(
        wanted.shape[1:] if form == "picture" else (wanted[0].size,),
        dtype="float32",
        layout=layout,
        pixels=PixelScale(0, 1, tuple(mean), tuple(std)),
        view=wanted.shape[1:] if form == "viewed row" else (),
    )
    path = put(tmp_path, "a.npy", saved(np.save, arranged(images, stored)))
    found, _ = read(path, model)
    assert found.dtype == np.uint8
    assert_array_equal(input_values(found, model.input).ravel(), wanted.ravel(), strict=True)


def test_pixels_that_need_no_scaling_stay_bytes(tmp_path):
    model = network(dtype="float32", pixels=PixelScale())
    assert read(put(tmp_path, "a.npy", FORMS["wide.npy"]), model)[0].dtype == np.uint8


@pytest.mark.parametrize("values", [GREY / 255, GREY % 2, GREY.astype(int) - 128])
def test_values_that_are_not_pixels_pass_unchanged(tmp_path, values):
    found, _ = read(put(tmp_path, "a", saved(np.save, values)), network((20,), dtype="float32"))
    assert_array_equal(found, values.reshape(7, 20).astype(np.float32), strict=True)


UNIT = {"dtype": "float32", "pixels": PixelScale(0, 1)}


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (GREY, {"dtype": "float32"}, "--input-range"),
        (GREY / 255, {}, "multiply by 255"),
        (GREY.astype(int) - 1000, {}, "whole numbers from 0 to 255"),
        (GREY * np.nan, {}, "holds nan"),
        (GREY * np.nan, UNIT, "NaN"),
        (GREY * 1.0, UNIT, "takes 0 to 1"),
        (GREY / 255, {"dtype": "float32", "pixels": PixelScale()}, "takes 0 to 255"),
        (GREY > 99, UNIT, "just 0 and 1"),
        (GREY.transpose(0, 2, 1), {}, "images of 5x4, but the model takes 4x5x1"),
        (LABELS, {}, "one number for each image"),
        (GREY[:0], {}, "no images"),
        (GREY.astype(str), {}, "holds text"),
        (GREY.astype(complex), {}, "not plain numbers"),
    ],
)
def test_values_that_would_be_mangled_are_refused(tmp_path, values, options, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path, "a.npy", saved(np.save, values)), network(**options))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (idx(GREY)[:10], "header can't be read"),
        (idx(GREY)[:-1], "140 bytes, but only 139 follow"),
        (idx(GREY) + b"\0", "but more follow"),
        (idx(GREY, (2**32 - 1, 4, 5)), "but only 140 follow"),
        (gzip.compress(idx(GREY, (2**32 - 1, 4, 5))), "but only 140 follow"),
        (gzip.compress(idx(GREY, (6, 4, 5))), "but more follow"),
        (gzip.compress(idx(GREY))[:-20], "cut short"),
        (FORMS["a.npz"][:-30], "cut short"),
        (FORMS["a.npz"].replace(GREY[6].tobytes(), bytes(20)), "CRC"),
        (saved(np.savez, images=GREY, labels=LABELS[1:]), "7 images but 6 labels"),
        (saved(np.savez, images=GREY, labels=LABELS + 1), "image 0: the label '3' is none of"),
        (saved(np.savez, images=GREY, labels=np.full(14, 2**30, "u4").view("U2")), "not Unicode"),
        (saved(np.savez, a=GREY, b=LABELS), "name the arrays"),
        (saved(np.savez, GREY, LABELS, GREY, LABELS), "name the arrays"),
        (b"what is this?", "no format that bnn reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_name(tmp_path, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(put(tmp_path, "bad file", content))
    assert "bad file" in str(caught.value)


PEAK_MEMORY = """
import re, sys
from tests.data_cases import network
from bnn.data import open_data
def peak(limit):
    data = open_data(sys.argv[1], network((28, 28, 1)), limit)
    assert sum(len(chunk) + int(chunk[:, 0, 0].sum()) for chunk in data.chunks()) == limit
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak(100_000)
print(peak(600_000) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_file(tmp_path, request):
    path = tmp_path / "large.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (600_000, 28, 28))  # 470 MB, all a hole
    command = [sys.executable, "-c", PEAK_MEMORY, path]
    growth_kib = subprocess.check_output(command, cwd=request.config.rootpath)
    assert int(growth_kib) < 50_000


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_pictures_of_0_and_1_are_refused_as_predict_refuses_them(tmp_path, caplog, dtype):
    bits = pixels(4, 5) % 2
    path = put(tmp_path, "a.npy", saved(np.save, bits.astype(dtype)))
    with pytest.raises(DataError, match="multiply by 255"):
        read(path)
    assert_array_equal(read(path, network((20,)))[0], bits.reshape(-1, 20))
    assert not caplog.text
    assert_array_equal(read(put(tmp_path, "b.npy", saved(np.save, bits)))[0][..., 0], bits)
    assert "all but black" in caplog.text


def test_one_image_may_have_a_lone_label(tmp_path):
    path = put(tmp_path, "a.npz", saved(np.savez, image=pixels(4, 5)[0], label=2))
    assert read(path)[1] == [2]


MANY = np.random.default_rng(0).integers(0, 256, (4000, 4, 5), np.uint8)
MANY_ROWS = saved(partial(np.savetxt, fmt="%3d", delimiter=","), MANY.reshape(4000, -1))


def gzipped_as(content, original):
    """What unpacks to `content`, under the checksum and the length of `original`."""
    return gzip.compress(content)[:-8] + gzip.compress(original)[-8:]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def damaged_archive():
    archive = gzip.decompress(cifar_archive("test_batch.bin", cifar_records(COLOUR, LABELS)))
    return gzipped_as(flipped(archive, 600), archive)


DAMAGED = {
    "changed.gz": gzipped_as(flipped(idx(MANY), 30), idx(MANY)),
    "longer.gz": gzipped_as(flipped(idx(MANY), 30) + bytes(50_000), idx(MANY)),
    "a.npz": flipped(saved(np.savez, images=MANY), 300),
    "a.csv.gz": gzipped_as(flipped(MANY_ROWS, 2), MANY_ROWS),
    "a.tar.gz": damaged_archive(),
}


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("name", DAMAGED)
def test_damage_that_only_a_checksum_shows_is_refused(tmp_path, name, limit):
    model = network((32, 32, 3)) if "tar" in name else network()
    with pytest.raises(DataError, match="is damaged"):
        read(put(tmp_path, name, DAMAGED[name]), model, limit=limit)


def test_labels_are_checked_against_their_checksum(tmp_path):
    labels = np.zeros(4000, np.uint8)
    put(tmp_path, "labels.gz", gzipped_as(flipped(idx(labels), 30), idx(labels)))
    both = saved(np.savez, labels=labels.astype(np.int64), images=MANY)
    for name, content in (("images", idx(MANY)), ("a.npz", flipped(both, 20_000))):
        with pytest.raises(DataError, match="is damaged"):
            read(put(tmp_path, name, content))


def test_a_limit_does_not_wait_for_a_far_checksum(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("bnn.data.arrays.MAX_CHECKED_BYTES", 1 << 20)
    path = put(tmp_path, "a.gz", gzip.compress(idx(np.zeros((60_000, 4, 5), np.uint8))))
    assert len(read(path, limit=3)[0]) == 3
    assert "checksum is untested" in caplog.text


@pytest.mark.parametrize("suffix", ["npy", "csv"])
@pytest.mark.parametrize("stored", ["NHWC", "NCHW"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_flat_colour_rows_need_their_layout(tmp_path, suffix, stored, layout):
    images = {"NHWC": pixels(5, 5, 3), "NCHW": pixels(5, 5, 3).transpose(0, 3, 1, 2)}
    np.save(tmp_path / "a.npy", rows := images[stored].reshape(7, -1))
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",")
    path, model = tmp_path / f"a.{suffix}", network(images[layout].shape[1:], layout=layout)
    with pytest.raises(DataError, match="--data-layout NCHW"):
        read(path, model)
    assert_array_equal(read(path, model, hints=Hints(stored))[0], images[layout])
    flat = network((75,), layout=layout)  # its rows are its own input, unless told otherwise
    assert_array_equal(read(path, flat)[0], rows)
    assert_array_equal(read(path, flat, hints=Hints(stored))[0], images[layout].reshape(7, -1))


def test_labels_that_count_from_one_are_refused_under_a_limit_too(tmp_path):
    path = put(tmp_path, "a.npz", saved(np.savez, images=GREY, labels=np.sort(LABELS) + 1))
    with pytest.raises(DataError, match="the label '3'"):
        read(path, limit=2)


def test_numbers_that_could_be_names_are_said_to_be_positions(tmp_path, caplog):
    model = network(classes=("0", "2", "1"))
    as_text = put(tmp_path, "a.npz", saved(np.savez, images=GREY, labels=LABELS.astype(str)))
    assert read(as_text, model)[1] == [1, 0, 2, 2, 0, 1, 2]
    assert not caplog.text
    as_numbers = put(tmp_path, "b.npz", saved(np.savez, images=GREY, labels=LABELS))
    assert read(as_numbers, model)[1] == LABELS.tolist()
    assert "are positions" in caplog.text
