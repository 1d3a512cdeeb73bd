"""`predict` on a real GPU, as programs call it: queued, captured, in any size and from threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations

import numpy as np
import pytest

import bnn
from bnn import layers
from bnn.errors import RunError
from bnn.profiles import Placement

pytestmark = pytest.mark.gpu

CYCLES = 500_000_000  # of a kernel that keeps a stream busy while the host goes on


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def hybrid(scored):
    placements = [
        Placement() if layer.type in ("step", "flatten") else Placement("gpu:0")
        for layer in scored[0].layers
    ]
    with bnn.Net(scored[0], placements, threads=4) as loaded:
        yield loaded


class Library:
    """What the tests need of PyTorch or CuPy, on a stream that PyTorch can keep busy."""

    def __init__(self, name, torch):
        self.torch, self.module = torch, pytest.importorskip(name)
        self.stream = self.own = torch.cuda.Stream()
        if name == "cupy":
            self.own = self.module.cuda.Stream(non_blocking=True)
            self.stream = torch.cuda.ExternalStream(self.own.ptr)

    def current(self):
        return self.torch.cuda.stream(self.own) if self.module is self.torch else self.own

    def upload(self, array):
        array = np.ascontiguousarray(array)
        if self.module is self.torch:
            return self.torch.from_numpy(array).cuda()
        return self.module.asarray(array)

    def download(self, array):
        return array.cpu().numpy() if self.module is self.torch else array.get()

    @contextmanager
    def never_waiting(self):
        self.stream.synchronize()
        with self.torch.cuda.stream(self.stream):
            self.torch.cuda._sleep(CYCLES)
        awake = self.stream.record_event()
        yield
        assert not awake.query()

    def captured(self, call):
        """The call's result, and what replays it."""
        if self.module is self.torch:
            graph = self.torch.cuda.CUDAGraph()
            with self.torch.cuda.graph(graph):
                result = call()
            return result, graph.replay
        self.own.begin_capture()
        try:
            result = call()
        finally:
            graph = self.own.end_capture()
        return result, graph.launch


@pytest.fixture(params=["torch", "cupy"])
def library(request, torch):
    found = Library(request.param, torch)
    with found.current():
        yield found
    torch.cuda.synchronize()


@pytest.mark.parametrize("traffic", ["steady", "changing", "unaligned"])
def test_calls_are_only_queued(scored, gpu_net, library, traffic):
    _, images, expected = scored
    parts = {
        "steady": [slice(16 * (at % 7), 16 * (at % 7) + 64) for at in range(45)],
        "changing": [slice(0, count) for count in range(300, 0, -7)],
        "unaligned": [slice(at, at + 50) for at in range(1, 9)],
    }[traffic]
    source, given = library.upload(images), library.upload(images)
    # The libraries' allocators may wait when they grow, and so may a kernel's first launch.
    warm = [gpu_net.predict(given[part]) for part in [slice(None), *parts]]
    del warm
    given[...] = source
    given[...] = 0
    with library.never_waiting():
        given[...] = source
        results = [gpu_net.predict(given[part]) for part in parts]
        given[...] = 0
    for part, scores in zip(parts, results, strict=True):
        np.testing.assert_array_equal(library.download(scores), expected[part])


def test_the_default_stream_does_not_wait_for_the_host(scored, gpu_net, torch):
    _, images, expected = scored
    given = torch.from_numpy(images).cuda()
    gpu_net.predict(given)
    torch.cuda._sleep(CYCLES)
    awake = torch.cuda.current_stream().record_event()
    scores = gpu_net.predict(given)
    assert not awake.query()
    np.testing.assert_array_equal(scores.cpu(), expected)


def test_streams_take_turns_in_one_workspace(scored, gpu_net, torch):
    _, images, expected = scored
    orders = [np.random.default_rng(seed).integers(300, size=4000) for seed in range(4)]
    given = [torch.from_numpy(images[order]).cuda() for order in orders]
    torch.cuda.synchronize()

    def calls(at):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [gpu_net.predict(given[at][: 4000 - 100 * turn]) for turn in range(30)]
            return [scores.cpu().numpy() for scores in results]

    with ThreadPoolExecutor(4) as pool:
        for order, results in zip(orders, pool.map(calls, range(4)), strict=True):
            for scores in results:
                np.testing.assert_array_equal(scores, expected[order[: len(scores)]])


def test_queued_work_survives_growing_and_closing(scored, library):
    network, images, expected = scored
    given = library.upload(images)
    with bnn.load(network, device="gpu") as net:
        net.predict(given[:3])
        with library.never_waiting():
            results = [net.predict(given[:3])]
        results.append(net.predict(given))
        with library.never_waiting():
            results.append(net.predict(given))
    for scores in results:
        np.testing.assert_array_equal(library.download(scores), expected[: len(scores)])


@pytest.mark.parametrize("start", [0, 1])
def test_a_captured_call_follows_its_array(scored, library, start):
    network, images, expected = scored
    whole, out = library.upload(images), library.upload(np.zeros((71, 10), "f"))
    given, out = whole[start : start + 70], out[start : start + 70]
    with bnn.load(network, device="gpu", batch=128 if start else 32) as net:
        net.predict(given)
        results, replay = library.captured(lambda: (net.predict(given), net.predict(given, out)))
        for first in (100, 200):
            given[...] = library.upload(images[first : first + 70])
            net.predict(library.upload(images))  # its workspace may grow
            replay()
            for scores in results:
                np.testing.assert_array_equal(library.download(scores), expected[first:][:70])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_layers_on_the_cpu_cannot_be_captured(scored, hybrid, library):
    _, images, expected = scored
    given = library.upload(images)
    hybrid.predict(given)
    with pytest.raises(RunError, match="wholly on the GPU"):
        library.captured(lambda: hybrid.predict(given))
    np.testing.assert_array_equal(library.download(hybrid.predict(given)), expected)


@pytest.mark.parametrize(("high", "factor"), [(1, 255), (255, 1 / 255), (1, np.nan)])
def test_floats_on_another_scale_never_pass(library, high, factor):
    taken = bnn.Input((8,), "float32", pixels=bnn.PixelScale(0, high))
    values = np.linspace(0, high, 8000, dtype="f").reshape(-1, 8)[::-1]
    right, wrong = library.upload(values), library.upload(values * np.float32(factor))
    given = library.upload(values)
    with bnn.load(bnn.Network(taken, [layers.Relu()]), "gpu") as net:
        library.stream.synchronize()
        with pytest.raises(bnn.DataError, match="floats pass unscaled"):
            net.predict(wrong)
        net.predict(right)
        captured, replay = library.captured(lambda: net.predict(given))
        for each in (wrong, right):
            given[...] = each
            replay()
            assert np.isnan(library.download(captured)).all() == (each is wrong)
        np.testing.assert_array_equal(library.download(captured), values)
        with library.torch.cuda.stream(library.stream):
            library.torch.cuda._sleep(CYCLES)
        [net.predict(right), net.predict(wrong)]  # for the allocators
        with library.never_waiting():
            good, bad = net.predict(right), net.predict(wrong)
        np.testing.assert_array_equal(library.download(good), values)
        assert np.isnan(library.download(bad)).all()


def test_every_batch_size_stays_within_its_arrays(scored, gpu_net, torch):
    _, images, expected = scored
    order = np.arange(5000) % 300
    images, expected = images[order], expected[order]
    given, out = torch.from_numpy(images).cuda(), torch.empty(5001, 10, device="cuda")
    rng = np.random.default_rng(0)
    for count in [5000, *rng.permutation(300) + 1, *rng.integers(1, 5000, 100), *[150] * 40]:
        np.testing.assert_array_equal(gpu_net.predict(images[-count:]), expected[-count:])
        gpu_net.predict(given[:count], out.fill_(0.5)[:count])
        np.testing.assert_array_equal(out[:count].cpu(), expected[:count])
        assert (out[count:] == 0.5).all()


@pytest.mark.parametrize("count", [257, 1000, 20_011])
def test_a_long_input_through_both_devices(scored, hybrid, count):
    _, images, expected = scored
    order = np.random.default_rng(0).integers(300, size=count)
    for _ in range(2):
        np.testing.assert_array_equal(hybrid.predict(images[order]), expected[order])


@pytest.mark.parametrize("order", list(permutations(["gpu:0", "opencl:0", "cpu"])), ids=">".join)
def test_one_config_mixes_cuda_opencl_and_the_cpu(scored, opencl, torch, order):
    """Each device takes a product and what follows it."""
    network, images, expected = scored
    turns = np.cumsum([layer.type in ("conv", "gemm") for layer in network.layers]) - 1
    with bnn.Net(network, [Placement(order[turn]) for turn in turns], batch=27) as net:
        for count in (1, 300):
            np.testing.assert_array_equal(net.predict(images[:count]), expected[:count])
        np.testing.assert_array_equal(net.predict(torch.from_numpy(images).cuda()).cpu(), expected)


@pytest.mark.parametrize("held_seconds", [0, 1])
def test_single_images_from_many_threads(scored, gpu_net, hybrid, monkeypatch, held_seconds):
    monkeypatch.setattr("bnn.kernels.cuda.brief._HELD_SECONDS", held_seconds)
    _, images, expected = scored

    def calls(each):
        return np.vstack([each.predict(image) for image in images])

    with ThreadPoolExecutor(8) as pool:
        for scores in pool.map(calls, [gpu_net, gpu_net, gpu_net, hybrid] * 4):
            np.testing.assert_array_equal(scores, expected)
