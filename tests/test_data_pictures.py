"""Picture files and folders of them."""

import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from PIL.ImageOps import exif_transpose

import bnn
from bnn.data import Hints, open_data, pictures
from bnn.errors import DataError
from tests.data_cases import network, picture, pixels, put, read, saved

GREY = pixels(4, 5)
COLOUR = pixels(4, 5, 3)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return picture(np.rot90(image), exif=exif)


ONE = GREY[0]
CONVERTED = {
    "RGB pictures were converted to greyscale": picture(np.dstack([ONE] * 3)),
    "palette pictures": saved(Image.fromarray(ONE).convert("P").save, "PNG"),
    "16-bit": picture(ONE.astype(np.uint16) * 257),
    "upright": turned(ONE),
    "background, [255, 255, 255]": picture(np.dstack([0 * ONE, 255 - ONE])),
    "first frame": picture(ONE, "TIFF", save_all=True, append_images=[Image.new("L", (5, 4))]),
}


@pytest.mark.parametrize("notice", CONVERTED)
def test_conversions_keep_the_picture_and_are_told_once(tmp_path, caplog, notice):
    for name in ("a.png", "b.PNG"):
        put(tmp_path, name, CONVERTED[notice])
    assert_array_equal(read(tmp_path)[0][..., 0], [ONE, ONE])
    assert caplog.text.count(notice) == 1


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_a_picture_that_fits_is_exact_and_silent(tmp_path, caplog, kind):
    path = put(tmp_path, f"é 1.{kind}", picture(COLOUR[0], kind, lossless=True))
    assert_array_equal(read(path, network((4, 5, 3)))[0], COLOUR[:1])
    planes, _ = read(path, network((3, 4, 5), layout="NCHW"))
    assert_array_equal(planes, COLOUR[:1].transpose(0, 3, 1, 2))
    assert not caplog.text


def test_a_large_photograph_is_resized(tmp_path, caplog):
    halves = np.repeat(np.uint8([[40, 200]]), 300, axis=1).repeat(400, axis=0)
    path = put(tmp_path, "a.jpg", picture(halves, "JPEG"))
    (image,), _ = read(path, network((48,)))  # a flat input: 4x4 in colour
    assert np.abs(image.reshape(4, 4, 3)[:, [0, 3]] - [[40], [200]]).max() <= 2
    assert "resized to 4x4" in caplog.text


def test_subfolders_are_labels_and_clutter_is_passed_over(tmp_path, caplog):
    names = ["1/x.png", "ankle_boot/2.png", "ankle_boot/10.png", "cafe\u0301/a/b.png"]
    names.append("T-shirt top/y.png")
    for name, image in zip(names, GREY, strict=False):
        put(tmp_path, name, picture(image))
    for name in (
        ".DS_Store",
        "1/._x.png",
        "__MACOSX/x.png",
        "1/Thumbs.db",
        "notes.txt",
        "@eaDir/x.png/SYNOFILE_THUMB_M.jpg",
        "1/@eaDir/x.jpg",
        "#recycle/x.png",
    ):
        put(tmp_path, name, "clutter")
    (tmp_path / "1" / "loop").symlink_to(tmp_path)
    data = open_data(tmp_path, network())
    assert (data.names, data.labels.tolist()) == (names, [1, 2, 2, 1, 0])
    assert_array_equal(data.head(9)[..., 0], GREY[:5])
    assert "(1, such as notes.txt)" in caplog.text


@pytest.mark.parametrize(("name", "cause"), [("hats/b.png", "'hats' is none"), ("b.png", "b.png")])
def test_a_picture_of_no_class_means_no_accuracy(tmp_path, caplog, name, cause):
    put(tmp_path, "café/a.png", picture(ONE))
    put(tmp_path, name, picture(ONE))
    assert read(tmp_path)[1] is None
    assert cause in caplog.text


def test_small_blocks_join_into_whole_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_BLOCK_SIZE", 2)
    for index, image in enumerate(GREY):
        put(tmp_path, f"{index}.png", picture(image))
    chunks = list(open_data(tmp_path, network()).chunks(4))
    assert [len(chunk) for chunk in chunks] == [4, 3]
    assert_array_equal(np.concatenate(chunks)[..., 0], GREY)


def test_pictures_in_memory():
    decoder = pictures.Decoder(network().input, Hints())
    assert_array_equal([decoder(picture(image), "a")[..., 0] for image in GREY], GREY)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (picture(pixels(40, 50)[0])[:-200], "cut short"),
        (b"<html>", "can't be read as"),
        (b"P5 10000 10000 255 ", "past the limit"),
        (b"P5 900000 900000 255 ", "past the limit"),
        (picture(ONE.astype(np.float32), "TIFF"), "floats"),
    ],
    ids=range(5),
)
def test_a_bad_picture_is_named(tmp_path, content, message):
    put(tmp_path, "a.png", picture(ONE))
    put(tmp_path, "b.png", content)
    with pytest.raises(DataError, match=rf"b\.png .*{message}"):
        read(tmp_path)


def test_32_bit_values_are_refused_rather_than_made_black(tmp_path):
    with pytest.raises(DataError, match="no known range"):
        read(put(tmp_path, "a.tif", picture(ONE.astype(np.int32), "TIFF")))


def test_thumbnails_dont_hide_a_folders_parts(tmp_path):
    for name in ("test/café/a.png", "@eaDir/a.png"):
        put(tmp_path, name, picture(ONE))
    assert read(tmp_path)[1] == [1]


def test_avif(tmp_path):
    ramp = np.linspace(0, 255, 20).astype(np.uint8).reshape(4, 5)
    put(tmp_path, "a.avif", picture(ramp, "AVIF", quality=100))
    assert np.abs(read(tmp_path)[0].reshape(4, 5) - ramp.astype(int)).max() <= 2


@pytest.mark.parametrize("brand", [b"heic", b"mif1"])
@pytest.mark.parametrize("name", ["b.HEIC", "b.jpg"])
def test_heic_is_named(tmp_path, name, brand):
    put(tmp_path, "a.png", picture(ONE))
    path = put(tmp_path, name, b"\0\0\0\x18ftyp" + brand + b"\0\0\0\0mif1heic" + bytes(99))
    for source in (path, tmp_path):
        with pytest.raises(DataError, match=f"{name} is a HEIC picture"):
            read(source)


def test_an_unsupported_picture_may_lie_beside_its_copy(tmp_path):
    put(tmp_path, "a.png", picture(ONE))
    put(tmp_path, "a.heic", "the original")
    assert open_data(tmp_path, network()).names == ["a.png"]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_every_orientation_is_as_pillow_shows_it(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    shown = np.asarray(exif_transpose(Image.open(io.BytesIO(picture(ONE, exif=exif)))))
    for image in (ONE, ONE * np.uint16(257)):
        path = put(tmp_path, "a.png", picture(image, kind, exif=exif))
        assert_array_equal(read(path, network(shown.shape))[0], [shown])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_bad_exif_does_no_harm(tmp_path, kind):
    def decoded(**options):
        return read(put(tmp_path, "a.png", picture(ONE, kind, lossless=True, **options)))[0]

    assert_array_equal(decoded(exif=b"Exif\0\0not a TIFF header"), decoded())
    # Upside down, and with text where the resolution should be a fraction.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 3, 0x011A, 2, 4, b"odd", 0)
    assert_array_equal(decoded(exif=b"Exif\0\0II*\0\x08\0\0\0" + tags), decoded()[:, ::-1, ::-1])


def test_transparent_parts_take_the_models_background(tmp_path):
    alpha = np.where(ONE > 99, 255, 0).astype(np.uint8)
    path = put(tmp_path, "a.png", picture(np.dstack([COLOUR[0], alpha])))
    bnn.save_model(network((4, 5, 3), background=(1, 2, 3)), tmp_path / "m")
    found, _ = read(path, bnn.load_model(tmp_path / "m"))
    assert_array_equal(found, [np.where(alpha[..., None], COLOUR[0], [1, 2, 3])])
    with pytest.raises(bnn.ModelError, match="background"):
        network(background=256)


def test_fashions_black_background_survives_onnx(command):
    pytest.importorskip("onnx")
    assert command("export fashion_cpu --output a.onnx").status == 0
    assert command("import a.onnx --output m --data random --limit 1").status == 0
    assert bnn.load_model("m").input.background == (0, 0, 0)


@pytest.mark.parametrize(("width", "is_told"), [(1, True), (2, False)])
def test_numbered_folders_say_which_order_they_take(tmp_path, caplog, width, is_told):
    for number in range(12):
        put(tmp_path, f"{number:0{width}}/a.png", picture(ONE))
    assert read(tmp_path, network(classes=(), scores=12))[1] == list(range(12))
    assert ("classes: [0,1,10,11,2,3,4,5,6,7,8,9]" in caplog.text) == is_told
    caplog.clear()
    torchvisions = network(classes=sorted(map(str, range(12))))
    assert read(tmp_path, torchvisions)[1] == [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3]
    assert not caplog.text
