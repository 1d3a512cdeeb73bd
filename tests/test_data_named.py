"""Data sets by name. Downloads come from a server on the loopback interface."""

import gzip
import threading
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler
from posixpath import basename

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bnn.data import named, open_data
from bnn.errors import DataError
from tests.data_cases import LABELS, cifar_archive, cifar_records, idx, network, pixels, put, read

GREY, COLOUR = pixels(28, 28), pixels(32, 32, 3)
FASHION, CIFAR = network((28, 28, 1), (), 10), network((32, 32, 3), (), 10)
SERVED = {
    "t10k-images-idx3-ubyte.gz": gzip.compress(idx(GREY)),
    "t10k-labels-idx1-ubyte.gz": gzip.compress(idx(LABELS)),
    "cifar-10-binary.tar.gz": cifar_archive("test_batch.bin", cifar_records(COLOUR, LABELS)),
}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A machine with no data sets, whose downloads all lead to this server."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

    for name, content in SERVED.items():
        put(tmp_path, f"site/{name}", content)
    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site"))
    server.requests = []
    site = f"http://127.0.0.1:{server.server_port}"
    local = {
        name: {f"{site}/{file}": sha256(SERVED[file]).hexdigest() for file in map(basename, files)}
        for name, files in named.DOWNLOADS.items()
    }
    monkeypatch.setattr(named, "DOWNLOADS", local)
    monkeypatch.setattr(named, "DEBIAN_FASHION", tmp_path / "debian")
    monkeypatch.setenv("BNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "model", "wanted", "files"),
    [("Fashion-MNIST", FASHION, GREY[..., None], 2), ("cifar10", CIFAR, COLOUR, 1)],
)
def test_a_set_is_downloaded_once(server, capsys, name, model, wanted, files):
    for _ in range(2):
        images, labels = read(name, model)
        assert_array_equal(images, wanted)
        assert labels == LABELS.tolist()
    assert len(server.requests) == files
    printed = capsys.readouterr()
    assert "100%" in printed.err and not printed.out


def test_a_download_of_the_wrong_hash_is_not_kept(tmp_path):
    put(tmp_path, "site/t10k-images-idx3-ubyte.gz", gzip.compress(idx(GREY[::-1])))
    with pytest.raises(DataError, match="known hash"):
        read("fashion-mnist", FASHION)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_download_that_stopped_halfway_is_finished_later(tmp_path, server):
    name = "t10k-labels-idx1-ubyte.gz"
    (tmp_path / "site" / name).unlink()
    with pytest.raises(DataError, match="answered 404"):
        read("fashion-mnist", FASHION)
    put(tmp_path, f"site/{name}", SERVED[name])
    assert read("fashion-mnist", FASHION)[1] == LABELS.tolist()
    assert server.requests[1:] == [f"/{name}"] * 2


def test_offline_the_message_says_what_to_fetch_and_how_to_pass_it(tmp_path, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError, match=r"Fetch http\S+\.tar\.gz, then pass --data") as caught:
        read("cifar10", CIFAR)
    advised = str(caught.value).split()[-1]
    assert_array_equal(read(tmp_path / "site" / advised, CIFAR)[0], COLOUR)


@pytest.mark.parametrize("folder", ["debian", "data/FashionMNIST/raw", "home/FashionMNIST/raw"])
def test_a_copy_on_this_machine_comes_first(tmp_path, server, folder):
    for name, content in SERVED.items():
        put(tmp_path / folder, name, content)
    assert read("fashion-mnist", FASHION, prefer_sample=True)[1] == LABELS.tolist()
    assert not server.requests


def test_the_sample_spares_a_download_and_says_so(server, caplog):
    data = open_data("fashion-mnist", FASHION, prefer_sample=True)
    assert len(data) == 1000 and data.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert "sample" in data.title and "sample" in caplog.text
    assert not server.requests


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_random_images_have_no_accuracy(dtype):
    data = open_data("random", network(dtype=dtype), limit=50)
    images = data.head(99)
    assert images.shape == (50, 4, 5, 1) and images.dtype == dtype and images.std() > 0.5
    assert data.is_random and data.accuracy(np.zeros((50, 3))) is None


@pytest.mark.parametrize(
    ("source", "limit", "message"),
    [
        ("CIFAR-10", None, "try cifar10$"),
        ("~no such user/a.npy", None, "no file or folder"),
        ("", None, "no file or folder"),
        ("random", 0, "at least 1"),
        ("random", 10**12, "past the limit"),
    ],
)
def test_bad_requests(source, limit, message):
    with pytest.raises(DataError, match=message):
        open_data(source, FASHION, limit)
