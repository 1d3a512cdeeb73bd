"""`predict` on a real GPU: arrays from other libraries, streams, threads and memory."""

import gc
import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import cases
import ends_cases
import numpy as np
import pytest

import bnn
from bnn import layers, pixels, reference
from bnn.errors import OutOfMemoryError
from bnn.kernels import devices
from bnn.profiles import Placement

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def several(scored):
    """The same layers, so that few kernels are new, beside a second input and output."""
    network, images, _ = scored
    row = bnn.Input((40,), "float32", name="row")
    chain = [*network.layers, layers.Relu(name="relu", inputs=("row",))]
    outputs = [bnn.Output("rectified", "relu"), bnn.Output("scores", network.layers[-1].name)]
    network = bnn.Network(network.input, chain, outputs=outputs, other_inputs=[row])
    given = {"input": images[:70], "row": np.linspace(-1, 1, 2800, dtype="f").reshape(70, 40)}
    return network, given, reference.scores(network, given)


def free_bytes():
    from bnn.kernels.cuda.driver import cu

    with devices.open_device("gpu:0").context:
        return cu.cuMemGetInfo()[1]


def test_torch_on_a_side_stream(scored, gpu_net):
    torch = pytest.importorskip("torch")
    _, images, expected = scored
    source = torch.from_numpy(images).cuda()
    gpu_net.predict(source)
    given = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        given.copy_(source)
        scores = gpu_net.predict(given)
    assert isinstance(scores, torch.Tensor)
    np.testing.assert_array_equal(scores.cpu(), expected)


@pytest.mark.parametrize("way", ["tensor", "interface", "dlpack"])
def test_scores_outlive_a_late_reader_on_another_stream(scored, gpu_net, way):
    torch = pytest.importorskip("torch")
    _, images, expected = scored
    halves, side = list(torch.from_numpy(images).cuda().split(160)), torch.cuda.Stream()
    halves[0], halves[1] = halves[0][:140], halves[1][:140]
    if way != "tensor":
        halves = [OnlyDlpack(half) for half in halves]
    take = torch.from_dlpack if way == "dlpack" else partial(torch.as_tensor, device="cuda")
    for _ in range(5):
        scores = take(gpu_net.predict(halves[0]))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            copy = scores.clone()
        scores.record_stream(side)
        del scores
        gpu_net.predict(halves[1])
        torch.cuda.synchronize()
        np.testing.assert_array_equal(copy.cpu(), expected[:140])


@pytest.mark.parametrize("seed", cases.seeds(0))
def test_random_networks_with_several_ends(seed):
    network, images = ends_cases.branching(seed + 1, count=70)
    with bnn.Net(network, cases.mixed(network, seed + 1), batch=27) as net:
        assert bnn.verify(net, images).mismatch is None
        ends_cases.assert_same(net.predict(images), reference.scores(network, images))


@pytest.mark.parametrize("homes", [("cpu", "cpu"), ("gpu:0", "gpu:0"), ("gpu:0", "cpu")], ids=str)
def test_several_inputs_and_outputs(several, homes):
    torch = pytest.importorskip("torch")
    network, images, expected = several
    on_gpu = {name: torch.from_numpy(part).cuda() for name, part in images.items()}
    placements = [Placement(homes[layer.name == "relu"]) for layer in network.layers]
    with bnn.Net(network, placements, batch=27) as net:
        ends_cases.assert_same(net.predict(images), expected)
        found = net.predict(on_gpu)
        ends_cases.assert_same({name: x.cpu() for name, x in found.items()}, expected)
        # Outputs that start one float into their memory aren't aligned.
        out = {k: x.new_zeros(x.numel() + 1)[1:].view(x.shape) for k, x in found.items()}
        net.predict(on_gpu, out)
        ends_cases.assert_same({name: x.cpu() for name, x in out.items()}, expected)
        found = net.predict({name: OnlyDlpack(part) for name, part in on_gpu.items()})
        ends_cases.assert_same({name: x.copy_to_host() for name, x in found.items()}, expected)


def test_a_second_input_that_is_still_being_made(several):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    network, images, expected = several
    given = {name: cupy.asarray(part) for name, part in images.items()}
    source = torch.from_numpy(images["row"]).cuda()
    with bnn.load(network, device="gpu") as net:
        net.predict(given)
        given["row"] = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            given["row"].copy_(source)
            found = {name: x.get() for name, x in net.predict(given).items()}
    ends_cases.assert_same(found, expected)


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_jax_arrays_that_are_still_being_made(scored, gpu_net, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    _, images, expected = scored

    @jax.jit
    def late(x):
        busy = jax.lax.fori_loop(0, 20, lambda _, m: m @ m, jax.numpy.eye(2048) + x[0, 0, 0, 0] * 0)
        return x * busy[0, 0].astype("uint8")

    for count in (300, 300, 0):
        given = late(jax.numpy.asarray(images))
        scores = jax.numpy.from_dlpack(gpu_net.predict(given if count else given[:0]))
        np.testing.assert_array_equal(scores, expected[:count])


def test_pixels_are_scaled_and_floats_checked_as_on_the_host():
    torch = pytest.importorskip("torch")
    network, images = cases.scaled_case(0, count=70)
    floats = pixels.input_values(images, network.input)
    with bnn.load(network, device="gpu") as net:
        expected = net.predict(floats)
        for given in (images, floats):
            scores = net.predict(torch.from_numpy(given).cuda())
            np.testing.assert_array_equal(scores.cpu(), expected)
        unscaled = torch.from_numpy(images).cuda().float()
        torch.cuda.synchronize()
        with pytest.raises(bnn.DataError, match="floats pass unscaled"):
            net.predict(unscaled)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_has_no_gpu(scored, gpu_net, monkeypatch):
    monkeypatch.setattr(devices.backend("opencl"), "gpu_count", lambda: 0)  # which would step in
    network, images, expected = scored
    gpu_net.predict(images)

    def in_the_child():
        for use in (partial(gpu_net.predict, images), partial(bnn.load, network, "gpu")):
            with pytest.raises(bnn.DeviceError, match=r"forked .* 'spawn'"):
                use()
        np.testing.assert_array_equal(bnn.load(network).predict(images), expected)

    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(90)
    assert child.exitcode == 0


def test_torch_slices_and_out(scored, gpu_net):
    torch = pytest.importorskip("torch")
    _, images, expected = scored
    given, out = torch.from_numpy(images).cuda(), torch.zeros(300, 10, device="cuda")
    for start in (0, 1, 16, 299, 300):
        part = out[start:].zero_()
        assert gpu_net.predict(given[start:], out=part) is part
        np.testing.assert_array_equal(part.cpu(), expected[start:])
    np.testing.assert_array_equal(gpu_net.predict(given[5]).cpu(), expected[5:6])
    for wrong, fix in (
        (given[::2], "contiguous"),
        (given.float(), "uint8"),
        (given.half(), "uint8"),
    ):
        with pytest.raises(bnn.DataError, match=fix):
            gpu_net.predict(wrong)


def test_a_known_form_is_still_checked(scored):
    torch = pytest.importorskip("torch")
    network, images, expected = scored
    given = torch.from_numpy(images).cuda()
    with bnn.load(network, device="gpu") as net:
        for start in range(12):  # the same shape, at addresses of every alignment
            scores = net.predict(given[start : start + 150]).cpu()
            np.testing.assert_array_equal(scores, expected[start : start + 150])
        with pytest.raises(bnn.DataError, match="contiguous"):
            net.predict(given[::2])
        for out in (np.empty((150, 10), "f"), torch.empty(150, 10), torch.empty(9, 10).cuda()):
            with pytest.raises(bnn.DataError, match="out must be a float32 GPU array"):
                net.predict(given[:150], out)
        with pytest.raises(bnn.DataError, match="gradients"):
            net.predict(given[:150], torch.empty(150, 10, device="cuda", requires_grad=True))
        with pytest.raises(bnn.DataError, match="overlaps"):
            net.predict(given[:150], given.view(-1)[:6000].view(torch.float32).view(150, 10))
    with pytest.raises(bnn.BnnError, match="closed"):
        net.predict(given[:150])


def test_cupy_on_a_side_stream(scored, gpu_net):
    cupy = pytest.importorskip("cupy")
    _, images, expected = scored
    source, busy = cupy.asarray(images), cupy.zeros(1 << 28, np.uint8)
    given = cupy.zeros_like(source)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            busy.fill(0)
        given[...] = source
        scores = gpu_net.predict(given)
    assert isinstance(scores, cupy.ndarray)
    np.testing.assert_array_equal(scores.get(), expected)


def test_numba(scored, gpu_net):
    from numba import cuda

    _, images, expected = scored
    scores = gpu_net.predict(cuda.to_device(images, stream=cuda.stream()))
    np.testing.assert_array_equal(cuda.as_cuda_array(scores).copy_to_host(), expected)


@pytest.mark.parametrize("primary", [True, False])
def test_pycuda(scored, gpu_net, primary):
    driver = pytest.importorskip("pycuda.driver")
    from pycuda import gpuarray

    _, images, expected = scored
    driver.init()
    context = (
        driver.Device(0).retain_primary_context() if primary else driver.Device(0).make_context()
    )
    if primary:
        context.push()
    try:
        out = gpuarray.empty(expected.shape, np.float32)
        np.testing.assert_array_equal(
            gpu_net.predict(gpuarray.to_gpu(images), out=out).get(), expected
        )
        del out
    finally:
        context.pop()


def test_arrays_of_another_context(scored, gpu_net):
    from cuda import bindings

    from bnn.kernels.cuda.driver import checked, cu

    def foreign(array):
        address = checked(cu.cuMemAlloc(array.nbytes))
        checked(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        face = array.__array_interface__ | {"data": (int(address), False)}
        return SimpleNamespace(__cuda_array_interface__=face, address=address)

    _, images, expected = scored
    scores, parameters = np.zeros(expected.shape, "f"), [None] * (bindings.__version__ >= "13")
    context = checked(cu.cuCtxCreate(*parameters, 0, checked(cu.cuDeviceGet(0))))
    try:
        out = gpu_net.predict(foreign(images), out=foreign(scores))
        checked(cu.cuMemcpyDtoH(scores.ctypes.data, out.address, scores.nbytes))
    finally:
        cu.cuCtxDestroy(context)
    np.testing.assert_array_equal(scores, expected)


def test_bytes_are_never_read_as_floats():
    from numba import cuda

    chain = [layers.Gemm(np.full(shape, 15)) for shape in ((64, 64), (2, 64), (2, 2))]
    network = bnn.Network(bnn.Input((64,), "float32"), chain)
    with bnn.load(network, "gpu") as net, pytest.raises(bnn.DataError, match="pass float32"):
        net.predict(cuda.to_device(np.ones((2, 64), np.uint8)))


def test_numpy_integers_in_a_shape(scored):
    from numba import cuda

    network, images, expected = scored
    given = cuda.to_device(images)
    face = given.__cuda_array_interface__ | {"shape": tuple(np.array(images.shape))}
    with bnn.load(network, device="gpu") as net:
        scores = net.predict(SimpleNamespace(__cuda_array_interface__=face))
    np.testing.assert_array_equal(scores.copy_to_host(), expected)


def test_closing_frees_old_results_but_not_living_ones(scored):
    from numba import cuda

    network, images, expected = scored
    with bnn.load(network, device="gpu") as net:
        kept = net.predict(cuda.to_device(images))
        dropped = weakref.ref(net.predict(cuda.to_device(images)).memory)
        assert dropped() is not None
    assert dropped() is None
    np.testing.assert_array_equal(kept.copy_to_host(), expected)


def test_results_are_never_overwritten(scored, gpu_net):
    from numba import cuda

    _, images, expected = scored
    results = [gpu_net.predict(cuda.to_device(images[at : at + 50])) for at in range(0, 300, 50)]
    np.testing.assert_array_equal(np.vstack([each.copy_to_host() for each in results]), expected)


def test_gpu_arrays_through_cpu_layers(scored):
    from numba import cuda

    network, images, expected = scored
    with bnn.load(network, device="cpu", batch=7) as net:
        np.testing.assert_array_equal(net.predict(cuda.to_device(images)).copy_to_host(), expected)


def test_long_inputs_overlap_their_uploads(scored, gpu_net):
    _, images, expected = scored
    order = np.random.default_rng(0).integers(300, size=100_003)
    np.testing.assert_array_equal(gpu_net.predict(images[order]), expected[order])


def test_threads(scored, gpu_net):
    _, images, expected = scored

    def call(count):
        return np.array_equal(gpu_net.predict(images[-count:]), expected[-count:])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, [*range(1, 301)] * 3))


def test_pickled(scored, gpu_net):
    with pickle.loads(pickle.dumps(gpu_net)) as copy:
        np.testing.assert_array_equal(copy.predict(scored[1]), scored[2])


def test_a_missing_gpu_is_named(scored):
    with pytest.raises(bnn.DeviceError, match="there is no gpu:77"):
        bnn.load(scored[0], device="gpu:77")


def test_every_layer_and_copy_is_timed(scored, gpu_net):
    timings = gpu_net.time_layers(scored[1])
    assert [step.kernel for step in timings.steps if step.kind == "copy"] == ["upload", "download"]
    assert all(0 < layer.ms_alone < 5 and layer.device == "gpu" for layer in timings)


def test_a_batch_too_large_for_memory_is_split(scored, monkeypatch):
    network, images, expected = scored
    gpu = devices.open_device("gpu:0")
    with pytest.raises(OutOfMemoryError):
        gpu.allocate(1 << 45)
    allocate = gpu.allocate
    monkeypatch.setattr(gpu, "allocate", lambda size: allocate(size if size < 1 << 17 else 1 << 45))
    with bnn.load(network, device="gpu", batch=300) as net:
        np.testing.assert_array_equal(net.predict(images), expected)
        assert net.batch_limit < 300


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
def test_gpu_memory_does_not_grow(scored, gpu_net):
    network, images, _ = scored
    counts = np.random.default_rng(0).integers(1, 301, 10_000)

    def churn(calls, loads):
        for count in calls:
            gpu_net.predict(images[:count])
        for _ in range(loads):
            with bnn.load(network, device="gpu") as other:
                other.predict(images)
        gc.collect()
        return free_bytes()

    before = churn(range(300, 0, -1), 3)
    assert churn(counts, 100) >= before - (2 << 20)
