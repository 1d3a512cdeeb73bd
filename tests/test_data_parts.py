"""Sources that have a training part and a test part."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bnn.data import named
from bnn.errors import DataError
from tests.data_cases import LABELS, cifar_archive, idx, network, picture, pixels, put, read, saved

GREY = pixels(4, 5)


def assert_parts(source):
    for training, part in ((True, slice(2)), (False, slice(2, None))):
        images, labels = read(source, training=training)
        assert_array_equal(images[..., 0], GREY[part])
        assert labels == LABELS[part].tolist()


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "X_train y_train X_val y_val",
        "train train_labels test test_labels",
        "images labels test_images test_labels",
    ],
)
def test_an_npz_gives_the_part_that_is_asked_for(tmp_path, keys):
    arrays = dict(zip(keys.split(), (GREY[:2], LABELS[:2], GREY[2:], LABELS[2:]), strict=True))
    assert_parts(put(tmp_path, "a.npz", saved(np.savez, **arrays)))


def test_folders_give_the_part_that_is_asked_for(tmp_path):
    for at in range(4):
        put(tmp_path, f"{'Train' if at < 2 else 'test'}/{LABELS[at]}/{at}.png", picture(GREY[at]))
    put(tmp_path, "val/2/a.png", picture(GREY[6]))
    assert read(tmp_path, training=True)[1] == [0, 2]
    assert read(tmp_path)[1] == [1, 1]


def test_a_class_may_be_called_train(tmp_path):
    put(tmp_path, "train/a.png", picture(GREY[0]))
    assert read(tmp_path, network(classes=("bus", "train")))[1] == [1]


def test_a_named_set_gives_the_part_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(named, "_fashion_folders", lambda: [tmp_path])
    put(tmp_path, "t10k-images-idx3-ubyte", idx(GREY[2:]))
    put(tmp_path, "t10k-labels-idx1-ubyte", idx(LABELS[2:]))
    with pytest.raises(DataError, match="training images aren't on this machine"):
        read("fashion-mnist", training=True)
    put(tmp_path, "train-images-idx3-ubyte", idx(GREY[:2]))
    put(tmp_path, "train-labels-idx1-ubyte", idx(LABELS[:2]))
    assert_parts("fashion-mnist")


def test_one_part_never_stands_in_for_the_other(tmp_path):
    only_test = [
        "fashion-mnist-sample",
        put(tmp_path, "a.npz", saved(np.savez, x_test=GREY, y_test=LABELS)),
        put(tmp_path, "a.tar.gz", cifar_archive("test_batch.bin", bytes(3073))),
        put(tmp_path, "idx/t10k-images-idx3-ubyte", idx(GREY)).parent,
        put(tmp_path, "pictures/test/0/a.png", picture(GREY[0])).parents[2],
    ]
    for source in only_test:
        with pytest.raises(DataError, match="test images"):
            read(source, training=True)
    with pytest.raises(DataError, match="no test images"):
        read(put(tmp_path, "b.npz", saved(np.savez, x_train=GREY, y_train=LABELS)))
