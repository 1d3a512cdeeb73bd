"""The file of --labels."""

import numpy as np
import pytest

from bnn.errors import DataError
from tests.data_cases import network, picture, pixels, put, read, saved

IMAGES = pixels(4, 5)[:3]


@pytest.fixture
def images(tmp_path):
    return put(tmp_path, "scans.npy", saved(np.save, IMAGES))


@pytest.fixture
def folder(tmp_path):
    for name, image in zip(("a/1.png", "a/2.png", "b/10.png"), IMAGES, strict=True):
        put(tmp_path / "pictures", name, picture(image))
    return tmp_path / "pictures"


@pytest.mark.parametrize(
    "content",
    [
        "2\n0\n\n1\n",
        "Scans, March\n\nLabel\nankle boot\n0\nCAFÉ\n",
        "id,label\n7,2\n8,0\n9,1\n",
        'sep=;\r\nclass;note;label\r\n0;"a;b";2\r\n0;;0\r\n0;c;1\r\n',
    ],
)
def test_lists_and_tables(tmp_path, images, content):
    assert read(images, labels=put(tmp_path, "a.csv", content))[1] == [2, 0, 1]


def test_a_class_may_look_like_a_heading_or_like_two_cells(tmp_path, images):
    model, path = network(classes=("x", "y", "a, b")), put(tmp_path, "a.txt", "y\na, b\nx\n")
    assert read(images, model, labels=path)[1] == [1, 2, 0]


@pytest.mark.parametrize(
    "keys", [("b/10.png", "./a/1.png", "a\\2.png"), ("10.png", "1.png", "2.png"), (10, 1, 2)]
)
def test_rows_go_to_the_pictures_that_they_name(tmp_path, folder, caplog, keys):
    path = put(tmp_path, "a.csv", "file,label\n{},1\n{},2\nspare,1\n{},0\n".format(*keys))
    assert read(folder, labels=path)[1] == [2, 0, 1]
    assert "no accuracy" not in caplog.text


def test_a_file_name_that_two_pictures_share_labels_neither(tmp_path, folder):
    put(folder, "b/1.png", picture(IMAGES[0]))
    with pytest.raises(DataError, match=r"no row for the image 'a/1\.png'"):
        read(folder, labels=put(tmp_path, "a.csv", "file,label\n1.png,0\n2.png,0\n10.png,0\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label\n0\n\n3\n1\n", ", line 4: the label '3'"),
        ("0\n1\n", ": there are 3 images but 2 labels"),
        ("2,0,1\n", ", line 1 has several cells"),
        ("label\n", " holds no labels"),
        ("id,label\n1,0\n1,2\n", ", line 3 gives '1' a second label"),
        (saved(np.save, [0, 1, 3]), ", image 2: the label '3'"),
        (saved(np.savez, labels=[0, 1, 2]), " is an archive"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_faults_name_the_file_of_labels(tmp_path, folder, content, message):
    with pytest.raises(DataError, match=f"mine{message}"):
        read(folder, labels=put(tmp_path, "mine", content))


def test_the_labels_that_it_replaces_are_never_read(tmp_path, caplog):
    put(tmp_path, "labels.npy", "damaged")
    header = ",".join(["label", *(f"p{index}" for index in range(20))])
    rows = np.c_[[-1] * 3, IMAGES.reshape(3, -1)]
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",", header=header)
    np.save(tmp_path / "images.npy", IMAGES)
    np.savez(tmp_path / "a.npz", images=IMAGES, notes=[1])
    for name in ("a.csv", "images.npy", "a.npz"):
        assert read(tmp_path / name, labels=put(tmp_path, "a.txt", "2\n0\n1"))[1] == [2, 0, 1]
    assert not caplog.text


def test_names_that_cant_be_matched_get_a_notice(tmp_path, images, caplog):
    path = put(tmp_path, "a.csv", "File,label\nc.png,2\na.png,0\nb.png,1\n")
    assert read(images, labels=path)[1] == [2, 0, 1]
    assert "rows go in order, not by 'File'" in caplog.text
