"""Every GPU kernel against the reference: on a real GPU, and on tiny networks in the simulator."""

import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import cases
import numpy as np
import pytest
import token_cases
from fault_cases import by_reference, fault_case

from bnn import FaultyNet, layers, reference
from bnn.errors import DeviceError
from bnn.kernels import devices
from bnn.kernels.cuda.hardware import FAMILIES, FAMILY_VARIABLE
from bnn.network import INPUT, PixelScale
from bnn.plan.planner import make_plan
from bnn.profiles import PROFILES, Placement
from bnn.scheduler.net import Net
from bnn.verification import verify

pytestmark = pytest.mark.gpu

TINY = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
SEEDS = cases.seeds(1)  # each compiles for minutes
slow_to_simulate = pytest.mark.skipif(TINY, reason="too slow to simulate")

# A GPU that claims one multiprocessor takes the wide kernels at any batch size.
SIZES = {
    "narrow": {"multiprocessors": 10_000},
    "wide": {"multiprocessors": 1},
    "unstaged": {"multiprocessors": 1, "shared_bytes": 0},
}
# Ampere's narrow and unstaged kernels are Hopper's.
TENSOR_PATHS = [f"{family}-{size}" for family in FAMILIES for size in SIZES if family != "ampere"]
TENSOR_PATHS.append("ampere-wide")
STAGED_PATHS = [path for path in TENSOR_PATHS if "unstaged" not in path]


@pytest.fixture
def pretend(monkeypatch):
    """Make the GPU take a path, and return the kernel that does."""
    gpu = devices.open_device("gpu:0")

    def take(path, **changes):
        family, _, size = path.partition("-")
        monkeypatch.setattr(gpu, "card", replace(gpu.card, **SIZES.get(size, changes)))
        if family == "popcount":
            return family
        monkeypatch.setenv(FAMILY_VARIABLE, family)
        try:
            assert gpu.hardware.family == family
        except DeviceError as error:
            pytest.skip(str(error))
        return "tensor"

    return take


def on_gpu(network, profile="XYZ", kernel="auto"):
    return cases.everywhere(network, "gpu:0", profile, kernel)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", cases.CASES)
@pytest.mark.parametrize("profile", PROFILES)
def test_profiles(profile, kind, seed):
    if TINY and kind != "binary" and (PROFILES.index(profile) + len(kind)) % len(PROFILES):
        pytest.skip("too slow to simulate every pair")
    # Profiles share their machine code, so on a GPU one network for all seven compiles once.
    network, images = cases.CASES[kind](seed + TINY * PROFILES.index(profile), TINY, count=2)
    cases.check(network, images, on_gpu(network, profile, "popcount"))


def test_the_kernels_for_tokens():
    network, images = token_cases.every_kernel(count=1)
    cases.check(network, images, on_gpu(network))


@slow_to_simulate
@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_transformers(seed, pretend):
    pretend("popcount", multiprocessors=seed // 4 % 2 * 10_000)
    network, images = token_cases.random_case(seed, count=19)
    profile = PROFILES[seed % 7] if seed % 4 > 1 else "XYZ"
    precision = "fp16" if seed % 3 > 1 else "fp32"
    cases.check(network, images, on_gpu(network, profile), precision=precision)


@slow_to_simulate
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", cases.CASES)
def test_threads_that_take_several_images(kind, seed, pretend):
    pretend("popcount", multiprocessors=0)
    network, images = cases.CASES[kind](seed + 100, count=19)
    cases.check(network, images, on_gpu(network, kernel="popcount"))


def tensor_cases():
    """Families share their epilogues, so only one meets every kind of network."""
    for path in STAGED_PATHS if TINY else TENSOR_PATHS:
        kinds = ["binary", "quantized", "wide", "branching"]
        if TINY or "unstaged" in path:
            kinds = ["binary"]
        elif "hopper" in path:
            kinds = cases.CASES
        yield from ((path, kind) for kind in kinds)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("path", "kind"), list(tensor_cases()))
def test_tensor_cores(path, kind, seed, pretend):
    pretend(path)
    network, images = cases.CASES[kind](seed + (2 if TINY else 200), TINY, count=5 if TINY else 37)
    cases.check(network, images, on_gpu(network))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "path",
    ["popcount"] if TINY else ["popcount", *(p for p in STAGED_PATHS if "blackwell" not in p)],
)
def test_half_precision(path, seed, pretend):
    kernel = pretend(path)
    network, images = cases.branching_case(seed + 1, TINY, count=2 if TINY else 9)
    cases.check(network, images, on_gpu(network, kernel=kernel), precision="fp16")


@pytest.mark.parametrize("path", ["hopper-narrow", "hopper-wide"])
@pytest.mark.parametrize("kind", ["binary", "float"])
def test_float32_in_parts(kind, path, pretend):
    if TINY and (kind, path) != ("float", "hopper-wide"):
        pytest.skip("too slow to simulate every pair")
    pretend(path)
    build = cases.Builder(7, (2, 2, 5), "float32", count=2).conv(9, kind=kind)
    cases.check(*build.done(), on_gpu(build.done()[0]))


@slow_to_simulate
@pytest.mark.parametrize(("size", "channels"), [(1, 4), (1, 16), (3, 3), (7, 3), (3, 256)])
def test_float32_in_parts_keeps_its_accuracy_and_range(size, channels):
    build = cases.Builder(8, (12, 12, channels), "float32", count=200)
    network, images = build.conv(64, (size, size), "float", padding=(0, 0, 0, 0)).done()
    weights = network.layers[0].weights.astype(float)
    with (
        Net(network, on_gpu(network)) as split,
        Net(network, on_gpu(network, kernel="popcount")) as direct,
    ):
        for given in (images, abs(images), images * 1e37, images * 1e-30):
            windows = np.lib.stride_tricks.sliding_window_view(given, (size, size), (1, 2))
            exact = np.tensordot(windows, weights, [(4, 5, 3), (1, 2, 3)]).reshape(len(given), -1)
            found = [net.predict(given).reshape(exact.shape) for net in (split, direct)]
            error, usual = (np.linalg.norm(each - exact) for each in found)
            assert error <= 2 * usual
            np.testing.assert_array_equal(split.predict(given[:1]).ravel(), found[0][0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["joining"] if TINY else cases.CASES)
def test_mixed_placements(kind, seed):
    network, images = cases.CASES[kind](seed + 300, TINY, count=2)
    placements = [replace(p, kernel="popcount") if TINY else p for p in cases.mixed(network, seed)]
    cases.check(network, images, placements)


@pytest.mark.parametrize("seed", range(0, 7, 3) if TINY else range(7 * len(SEEDS)))
def test_plans_with_maps_removed(seed, pretend):
    path = "popcount" if TINY else ("hopper-wide", "popcount", "hopper-narrow")[seed % 3]
    network, images = cases.passing_case(seed, TINY, count=1 if TINY else 37)
    precision = ("fp32", "fp16")[seed % 2]
    cases.check(network, images, on_gpu(network, kernel=pretend(path)), precision=precision)


@pytest.mark.parametrize("path", ["hopper-wide"] if TINY else ["popcount", *STAGED_PATHS])
def test_a_ragged_batch_is_updated_in_place_once(path, pretend):
    network, images = cases.updating_in_place(count=33 if TINY else 1025)
    placements = on_gpu(network, kernel=pretend(path, multiprocessors=0))
    with Net(network, placements, batch=len(images)) as net:
        np.testing.assert_array_equal(net.predict(images), reference.scores(network, images))


def squares_case(seed):
    """Two products fill a concat, whose bits are kept whole and whose values are only pooled."""
    shape = (2, 4, 8) if TINY else (2 * (seed % 5 + 3), 26, 32)
    build = cases.Builder(seed, shape, "float32", count=2 if TINY else 37)
    shortcut, bits = build.last, build.step().last
    if TINY:
        joined = build.conv(32, (1, 1)).scale().last
    else:
        first = build.conv(32).scale().add(layers.Add, inputs=(shortcut, build.last)).last
        second = build.conv((32, 64, 128)[seed % 3], (1, 1), source=bits).scale().prelu().last
        joined = build.add(layers.Concat, inputs=(first, second)).last
    channels = build.shape()[2]
    strided = build.step().conv(channels, (2, 2), stride=(2, 2), padding=(0,) * 4).scale().last
    build.add((layers.AvgPool, layers.MaxPool)[seed % 2], (2, 2), inputs=(joined,))
    build.conv(channels, (1, 1) if TINY else (1, 3), "float")
    return build.add(layers.Add, inputs=(strided, build.last)).done()


def stem_case(seed, dtype="float32"):
    """A first convolution, and a max pool whose windows overlap."""
    height, width = (3, 11) if TINY else (7 + 3 * seed % 20, (13, 27, 40)[seed % 3])
    channels, stride = 16 if TINY else (64, 20, 48, 144)[seed % 4], 1 + (dtype == "float32")
    build = cases.Builder(
        seed, (stride * height, stride * width, 3), dtype, count=2 if TINY else 37
    )
    build.conv(channels, kind="float" if dtype == "float32" else "binary", stride=(stride, stride))
    build.maxpool((3, 3), stride=(2, 2), padding=(0, 0, 2, 2) if seed % 2 else (1, 1, 1, 1))
    return (build.scale().prelu() if dtype == "float32" else build.step()).done()


POOLED = {"squares": squares_case, "pixels": partial(stem_case, dtype="uint8"), "stem": stem_case}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", list(POOLED)[: 2 if TINY else None])
@pytest.mark.parametrize("family", ["hopper"] if TINY else FAMILIES)
def test_products_do_the_pools_after_them(family, kind, seed, pretend):
    network, images = POOLED[kind](seed + list(FAMILIES).index(family) * (not TINY))
    placements = on_gpu(network, kernel=pretend(family, multiprocessors=0 if TINY else 2))
    precision = "fp16" if family in ("turing", "blackwell") else "fp32"
    with Net(network, placements, precision=precision) as net:
        with closing(net.bind(kind == "pixels")) as bound, bound.borrowed(len(images)) as workspace:
            assert "merged" in workspace.kernels(len(images))
        if TINY:
            expected = reference.scores(network, images)
            np.testing.assert_allclose(net.predict(images), expected, atol=1e-5)
        else:  # this also holds `predict` to the very results of the separate kernels
            assert verify(net, images).mismatch is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_depthwise_products_and_large_global_pools(precision):
    build = cases.Builder(0, (9, 8, 11), "float32", count=1 if TINY else 19)
    build.conv(11, (2, 3), "float", groups=11, padding=(1, 1, 0, 1), pad_value=1)
    gated = build.last
    build.add(layers.Add, inputs=(gated, INPUT)).add(layers.GlobalAvgPool).scale()
    network, images = build.add(layers.Multiply, inputs=(gated, build.last)).done()
    cases.check(network, images, on_gpu(network), precision=precision)
    pools = make_plan(network, on_gpu(network), "gpu:0", precision).launches[2:4]
    assert [(len(x.inputs), x.shape) for x in pools] == [(2, (1, 8, 11)), (1, (1, 1, 11))]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("quantizes", [False, True])
def test_stages_leave_the_halo_that_they_write_into_alone(quantizes, precision):
    build = cases.Builder(0, (3, 3, 4), "float32", "NCHW", 2, PixelScale(-1, 1))
    build.quantize(40, -9).conv(8, kind=(-20, 20)) if quantizes else build.conv(8, kind="float")
    network, images = build.done()
    cases.check(network, images, on_gpu(network, kernel="popcount"), precision=precision)


@slow_to_simulate
@pytest.mark.parametrize("path", ["popcount", *TENSOR_PATHS])
def test_sums_past_16_bits(path, pretend):
    kernel = pretend(path)
    build = cases.Builder(5, (24, 24, 3), count=6).conv(130, (5, 5))
    build.add(layers.Step, np.full(130, -(10**6))).flatten()
    network, images = build.add(layers.Gemm, np.tile([[1], [-1]], (20, 24 * 24 * 130))).done()
    assert reference.scores(network, images).max() == 24 * 24 * 130
    cases.check(network, images, on_gpu(network, kernel=kernel))


@slow_to_simulate
@pytest.mark.parametrize("path", TENSOR_PATHS)
@pytest.mark.parametrize("pool", [(1, 1), (2, 1), (2, 2), (3, 3)])
def test_deep_windows(pool, path, pretend):
    pretend(path)
    build = cases.Builder(6, (9, 7, 2), count=7).conv(600, (1, 1)).step()
    network, images = build.conv(200).maxpool(pool).step().flatten().gemm(70).done()
    cases.check(network, images, on_gpu(network))


@pytest.mark.parametrize("channels", [32, 96, 256] if TINY else [32, 64, 96, 128, 256])
@pytest.mark.parametrize("options", [{}, {"dilation": (1, 2)}])
def test_pairs_of_words_at_every_depth(channels, options, pretend):
    pretend("popcount", multiprocessors=0)
    build = cases.Builder(channels, (2, 3, channels), count=2 if TINY else 17).step()
    network, images = build.conv(9, **options).done()
    cases.check(network, images, on_gpu(network, kernel="popcount"))


@pytest.mark.parametrize("own_bounds", [False, True])
def test_evenly_spaced_levels(own_bounds):
    bounds = 30 * np.arange(-20, 20) + own_bounds * np.arange(11)[:, None]
    build = cases.Builder(0, (3, 3, 2), count=2).conv(11)
    network, images = build.add(layers.Quantize, bounds, bounds[:, 0] % 2, low=-3).done()
    assert network.lowered(network.layers[-1]).guess()
    cases.check(network, images, on_gpu(network, "X" if TINY else "XYZ"))


def test_any_count_through_one_workspace():
    build = cases.Builder(7, (3, 3, 1), count=9).conv(8).step().flatten().gemm(3)
    network, images = build.done()
    expected = reference.scores(network, images)
    with Net(network, on_gpu(network, "XY"), batch=4) as net:
        for count in (9, 1, 4, 0, 3, 6):
            np.testing.assert_array_equal(net.predict(images[:count]), expected[:count])


def test_kept_graphs_follow_addresses_and_counts():
    network, images = cases.Builder(11, (4, 4, 1), count=8).flatten().gemm(4).done()
    expected, gpu = reference.scores(network, images), devices.open_device("gpu:0")
    source, target = gpu.allocate(images.nbytes), gpu.allocate(expected.size * 4)
    source.write(images.ravel())
    net = Net(network, on_gpu(network, "X"))
    with net, closing(net.bind(True, "gpu:0")) as bound, bound.borrowed(2) as workspace:
        for first, to, extra in np.random.default_rng(0).integers(0, (4, 3, 6), (60, 3)).tolist():
            count = 1 + (extra == 0)
            target.write(np.zeros(expected.size * 4, np.uint8))
            ends = source.address + 16 * first, target.address + 16 * to
            workspace.run_on_device(ends, count, 1)
            gpu.synchronize()
            wanted = np.zeros_like(expected)
            wanted[to : to + count] = expected[first : first + count]
            scores = target.read(0, expected.size * 4).view(np.float32).reshape(8, 4)
            np.testing.assert_array_equal(scores, wanted)


@pytest.mark.parametrize("placed", ["gpu", "mixed", "cpu"])
def test_rounded_counts_touch_only_the_callers_images(placed, monkeypatch):
    monkeypatch.setattr("bnn.kernels.cuda.schedules._BUCKETS_TO_DOUBLE", 1)
    monkeypatch.setattr("bnn.kernels.cuda.schedules._REPEATS_WORTH_A_GRAPH", 1)
    monkeypatch.setattr("bnn.kernels.cuda.program._IN_PLACE_BYTES", 100)
    build = cases.Builder(12, (4, 4, 1), count=8).flatten().gemm(8).step().gemm(4)
    (network, images), gpu = build.done(), devices.open_device("gpu:0")
    expected, placements = reference.scores(network, images), on_gpu(network, "X")
    if placed != "gpu":
        placements[2 if placed == "mixed" else 0] = Placement()
    with Net(network, placements) as net, closing(net.bind(True, "gpu:0")) as bound:
        for count in (8, 5, 7, 3, 6, 5, 5, 5):
            np.testing.assert_array_equal(net.predict(images[-count:]), expected[-count:])
            source, target = gpu.allocate(16 * count), gpu.allocate(16 * 8)
            source.write(images[-count:].ravel())
            bound.run_on_device(count, (source.address, target.address), 1)
            gpu.synchronize()
            scores = target.read(0, 16 * 8).view(np.float32).reshape(8, 4)
            np.testing.assert_array_equal(scores[:count], expected[-count:])
            assert not scores[count:].any()


@pytest.mark.parametrize("rate", [0.1] if TINY else [0.001, 0.1, 1])
def test_bits_flip_as_they_do_in_the_reference(rate):
    network, images = fault_case(2 if TINY else 300)
    placements = on_gpu(network, "X", "popcount") if TINY else on_gpu(network)
    with Net(network, placements, batch=128) as net, FaultyNet(net, 0.05, rate) as faulty:
        expected = by_reference(network, images, 0.05, rate, (0, 0))
        np.testing.assert_array_equal(faulty.predict(images[1:], 1), expected[1:])


def test_a_flatten_alone_on_the_gpu():
    network, images = cases.Builder(9, (2, 2, 1)).conv(32).step().flatten().gemm(3).done()
    devices_in_turn = ("cpu", "cpu", "gpu:0", "cpu")
    cases.check(network, images, [Placement(device, "X") for device in devices_in_turn])


def test_parts_of_a_gpu_array_need_no_alignment():
    network, images = cases.Builder(10, (3, 3, 1), count=7).flatten().gemm(5).done()
    gpu = devices.open_device("gpu:0")
    source, target = gpu.allocate(images.nbytes), gpu.allocate(7 * 5 * 4)
    source.write(images.ravel())
    net = Net(network, cases.everywhere(network))
    with net, closing(net.bind(True, "gpu:0")) as bound, bound.borrowed(6) as workspace:
        workspace.run_on_device((source.address + 9, target.address + 20), 6, stream=1)
    scores = target.read(20, 140).view(np.float32).reshape(6, 5)
    np.testing.assert_array_equal(scores, reference.scores(network, images[1:]))


@pytest.mark.skipif(not TINY, reason="needs two GPUs, which the simulator has")
def test_layers_on_two_gpus():
    network, images = cases.Builder(8, (3, 3, 1), count=2).conv(8).step().flatten().gemm(3).done()
    placements = [Placement(f"gpu:{index // 2}", "X") for index in range(4)]
    cases.check(network, images, placements)
