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
        ("id,label\n1,0\n1,2\n2,0\n10,0\n", ", line 3 gives 'a/1.png' a second label"),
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
    assert "rows go in order, not by the column 'File'" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "image_name,label\n10.png,1\n1.png,2\n2.png,0\n",
        "img,label\n10,1\n1,2\n2,0\n",
        "label;filepath\n1;/data/pictures/b/10.png\n2;/data/pictures/a/1.png\n0;C:\\old\\a\\2.png\n",
        "Datei\tZiffer\n10.png\t1\n1.png\t2\n2.png\t0\n",
        "Scans, March\n\nDatei,Ziffer\n10.png,1\n1.png,2\n2.png,0\n",
        "10.png,1\n1.png,2\n2.png,0\n",
        "b/10.png 1\na/1.png 2\na/2.png 0\n",
        ",fname,target\n0,10.png,1\n1,1.png,2\n2,2.png,0\n",
        ",x,z\n0,10.png,1\n1,1.png,2\n2,2.png,0\n",
        '"fname","label"\n"1","10.png",1\n"2","1.png",2\n"3","2.png",0\n',
        "id,scan,label\n71,10,1\n72,1,2\n73,2,0\n",
        "photo,fold,kind\n10.png,0,café\n1.png,0,Ankle boot\n2.png,1,T-shirt/top\n",
        "src,label\nold/a/1.png,0\npictures/a/1.png,2\npictures/a/2.png,0\npictures/b/10.png,1\n",
    ],
)
def test_columns_are_known_by_what_they_hold(tmp_path, folder, caplog, content):
    assert read(folder, labels=put(tmp_path, "a.csv", content))[1] == [2, 0, 1]
    assert not caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "digit\n2\n0\n1\n",
        ",digit\n0,2\n1,0\n2,1\n",
        "label,confidence,fold\n2,0.5,7\n0,0.75,7\n1,0.25,8\n",
        "label,name\n2,Ankle boot\n0,T-shirt/top\n1,café\n",
    ],
)
def test_rows_that_name_no_picture_go_in_order(tmp_path, folder, content):
    assert read(folder, labels=put(tmp_path, "a.csv", content))[1] == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("img,label\n10.jpg,1\n1.jpg,2\n2.jpg,0\n", "no row for the image 'a/1.png' in .* 'img'"),
        ("scan,label\n10,1\n1,2\n3,0\n", "no row for the image 'a/2.png'"),
        ("scan,label\nx,1\nz,2\nw,0\n", "no row for the image"),
        ("src,label\nb/1.png,1\nb/2.png,2\nb/10.png,0\n", "no row for the image 'a/1.png'"),
        ("src,fold,kind\n10.png,0,1\n1.png,0,2\n2.png,1,0\n", "none is plainly the label"),
        ("a,b,label\n10.png,1.png,1\n1.png,2.png,2\n2.png,10.png,0\n", "a second label"),
        ("10.png,hat\n1.png,2\n2.png,0\n", "line 1: the label 'hat'"),
    ],
)
def test_doubtful_tables_never_go_by_position(tmp_path, folder, content, message):
    with pytest.raises(DataError, match=message):
        read(folder, labels=put(tmp_path, "a.csv", content))


def test_row_numbers_and_labels_dont_pass_for_names(tmp_path):
    for index, image in enumerate(IMAGES):
        put(tmp_path, f"pictures/{index}.png", picture(image))
    table = put(tmp_path, "a.csv", ",scan,label\n0,1,0\n1,2,1\n2,0,2\n")
    assert read(tmp_path / "pictures", labels=table)[1] == [2, 0, 1]
    for content in ("0,2\n1,0\n2,1\n", "id,src,label\n0,x.png,2\n1,y.png,0\n2,z.png,1\n"):
        with pytest.raises(DataError, match=r"plainly the label|no row"):
            read(tmp_path / "pictures", labels=put(tmp_path, "b.csv", content))


def test_accents_match_however_they_are_stored(tmp_path):
    path = put(tmp_path, "e\u0301.png", picture(IMAGES[0]))
    assert read(path, labels=put(tmp_path, "a.csv", "b.png,0\n\xe9.png,2\n"))[1] == [2]


def test_shuffled_row_numbers_are_refused_for_images_with_no_names(tmp_path, images):
    with pytest.raises(DataError, match="numbers the rows out of order"):
        read(images, labels=put(tmp_path, "a.csv", "row,label\n1,0\n2,1\n0,2\n"))
