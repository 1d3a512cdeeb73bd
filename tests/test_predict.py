"""The Python interface, on the CPU."""

import gc
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import cases
import numpy as np
import pytest

import bnn
from bnn import layers, reference
from bnn.config import Config
from bnn.kernels import devices
from bnn.scheduler.net import Net
from bnn.verification import first_mismatch


@pytest.fixture(scope="module")
def case():
    build = cases.Builder(1, (6, 5, 3), count=70).conv(32).maxpool().step().flatten().gemm(10)
    network, images = build.done()
    return network, images, reference.scores(network, images)


@pytest.fixture(scope="module")
def net(case):
    with bnn.load(case[0], device="cpu", batch=16) as loaded:
        yield loaded


def read_only(images):
    images = images.copy()
    images.flags.writeable = False
    return images


@pytest.mark.parametrize(
    "form",
    [
        read_only,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda images: images.repeat(2, axis=2)[:, :, ::2],
        lambda images: images[::-1].copy()[::-1],
        lambda images: images.astype(np.float64),
        lambda images: images.astype(">i4"),
    ],
)
def test_any_form_of_the_same_pixels(case, net, form):
    np.testing.assert_array_equal(net.predict(form(case[1])), case[2])


def test_torch_tensors(case, net):
    torch = pytest.importorskip("torch")
    pixels = torch.from_numpy(case[1])
    for tensor in (pixels, pixels.float().requires_grad_()):
        np.testing.assert_array_equal(net.predict(tensor), case[2])


def test_no_images_and_one(case, net):
    assert net.predict(case[1][:0]).shape == net.predict([]).shape == (0, 10)
    np.testing.assert_array_equal(net.predict(case[1][3]), case[2][3:4])


def test_a_lone_channel_needs_no_axis():
    network, images = cases.Builder(2, (4, 5, 1)).flatten().gemm(3).done()
    with bnn.load(network, device="cpu") as net:
        np.testing.assert_array_equal(net.predict(images[..., 0]), net.predict(images))
        assert net.predict(images[0, ..., 0]).shape == (1, 3)


def test_each_result_is_new_unless_out_is_given(case, net):
    _, images, expected = case
    first, out = net.predict(images[:4]), np.empty((4, 10), np.float32)
    assert net.predict(images[4:8], out=out) is out
    np.testing.assert_array_equal(np.vstack([first, out]), expected[:8])
    for wrong in (out[:3], out.astype(float), read_only(out), np.empty((10, 4), "f").T, [0]):
        with pytest.raises(bnn.DataError, match="out must be"):
            net.predict(images[:4], out=wrong)


@pytest.mark.parametrize(
    ("mangle", "fix"),
    [
        (lambda images: images / 255, r"images \* 255"),
        (lambda images: np.where(images > 250, np.nan, images), "NaN"),
        (lambda images: images - 128.0, "before any normalising"),
        (lambda images: images.astype(int) + 1, "pixels 0..255"),
        (lambda images: images * 0.999, "fractions"),
        (lambda images: images > 128, "not bool"),
        (lambda images: np.ma.masked_less(images, 9), "masked"),
        (lambda images: images.transpose(0, 3, 1, 2), "channels last"),
        (lambda images: images.reshape(len(images), -1), "reshape"),
        (lambda images: images[:, 1:], "resize them to 6x5x3"),
        (lambda images: [images[0], images[1, 1:]], "one array"),
        (lambda images: "picture.png", "not a path"),
    ],
)
def test_what_would_be_mangled_is_refused_with_its_mend(case, net, mangle, fix):
    with pytest.raises(bnn.DataError, match=fix):
        net.predict(mangle(case[1]))


def test_a_float_model_takes_bytes_for_the_same_values(case):
    network, images, expected = case
    floats = replace(network, input=replace(network.input, dtype="float32"))
    with bnn.load(floats, device="cpu") as net:
        for given in (images, images.astype(np.float32), images.astype(float)):
            np.testing.assert_array_equal(net.predict(given), expected)


def test_threads(case, net):
    _, images, expected = case

    def call(count):
        return np.array_equal(net.predict(images[-count:]), expected[-count:])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, [*range(1, 71)] * 4))


def test_a_net_survives_pickling_into_another_process(case, net):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(net.predict, case[1]).result(), case[2])


def test_a_closed_net_says_so(case):
    with bnn.load(case[0], device="cpu") as net:
        pass
    net.close()
    for use in (net.predict, net.time_layers, lambda _: net.batch_limit):
        with pytest.raises(bnn.BnnError, match="closed"):
            use(case[1])


def test_verifying_no_images_proves_nothing(case, net):
    with pytest.raises(bnn.DataError, match="at least one image"):
        bnn.verify(net, case[1][:0])


def test_calls_and_loads_do_not_grow_memory(case, net):
    network, images, _ = case

    def churn(calls, loads):
        for count in np.random.default_rng(0).integers(1, 71, calls):
            net.predict(images[:count])
        for _ in range(loads):
            with bnn.load(network, device="cpu") as other:
                other.predict(images)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        # One of Python's own tables may double in one round; a leak would show in both.
        sizes = [churn(500, 10), churn(5_000, 50), churn(5_000, 50)]
        assert np.diff(sizes).min() < 50_000
    finally:
        tracemalloc.stop()


def test_fused_layers_name_the_layer_that_carries_their_time(case, net):
    timings = net.time_layers(case[1])
    assert timings.batch == 16
    assert [layer.fused_into for layer in timings] == [None, "L1", "L1", "L1", None]
    assert all((layer.ms is None) == bool(layer.fused_into) for layer in timings)
    assert all(layer.ms_alone > 0 for layer in timings)


@pytest.fixture
def gpu_config(case, monkeypatch):
    monkeypatch.setattr(devices, "gpu_problem", lambda device="gpu": "the cause")
    return Config(case[0], tuple(cases.everywhere(case[0], "gpu:0", kernel="tensor")))


def test_without_a_gpu_its_layers_run_on_the_cpu_with_one_notice(case, gpu_config, caplog):
    with bnn.load(gpu_config) as net:
        np.testing.assert_array_equal(net.predict(case[1]), case[2])
        assert {layer.device for layer in net.time_layers(case[1])} == {"cpu"}
    assert caplog.messages == ["No usable GPU, so its layers run on the CPU: the cause."]


@pytest.mark.parametrize("device", ["gpu", "gpu:77"])
def test_a_gpu_that_was_asked_for_is_refused_by_name(gpu_config, device):
    with pytest.raises(bnn.DeviceError, match=f"can't use {device}: the cause"):
        bnn.load(gpu_config, device=device)


def test_verify_names_the_first_layer_and_element_that_differ(case, monkeypatch):
    network, images, _ = case
    evaluate = reference.evaluate

    def faulty(layer, inputs):
        result = evaluate(layer, inputs)
        if layer.name in ("L2", "L5"):
            result[(9, 2, 1, 7) if layer.name == "L2" else 0] += 1
        return result

    monkeypatch.setattr(reference, "evaluate", faulty)
    with Net(network, cases.everywhere(network), batch=4 * 16) as net:
        mismatch = bnn.verify(net, images).mismatch
    assert str(mismatch).startswith(
        "layer L2 (maxpool), unfused, differs at image 9, row 2, column 1, channel 7"
    )


@pytest.mark.parametrize(("distance", "allowed"), [(1e-6, True), (1e-3, False)])
def test_a_bit_may_differ_only_within_the_tolerance_of_its_threshold(distance, allowed):
    chain = [layers.Gemm(np.float32([[0.5]])), layers.Step(np.float32([0.5 + distance]))]
    network = bnn.Network(bnn.Input((1,), "float32"), chain)
    found = {"input": np.ones((1, 1, 1, 1), np.float32), "L2": np.ones((1, 1, 1, 1), int)}
    assert (first_mismatch(network, found) is None) == allowed


def test_a_kernel_asked_for_on_the_cpu_gets_a_notice(caplog):
    bnn.load("fashion_cpu", kernel="popcount").close()
    assert "kernel has no effect" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_integers_are_pixels_where_a_model_records_their_scale(seed):
    network, images = cases.scaled_case(seed, count=9)
    scale, axis = network.input.pixels, 1 if network.input.layout == "NCHW" else 2
    floats = images.reshape(9, *((3, -1) if axis == 1 else (-1, 3))).astype(np.float32)
    if scale.high != 255:
        floats = floats / 255 * (scale.high - scale.low) + scale.low
    mean, std = (
        np.float32(each).reshape(-1, *[1] * (2 - axis)) for each in (scale.mean, scale.std)
    )
    floats = ((floats - mean) / std).reshape(images.shape)
    with bnn.load(network, device="cpu") as net:
        for given in (images, images.tolist(), images.astype(np.int16)):
            np.testing.assert_array_equal(net.predict(given), net.predict(floats))
    unchanged = bnn.Network(network.input, [layers.Flatten()])
    with bnn.load(unchanged, device="cpu") as net:
        assert net.predict(images).tobytes() == net.predict(floats).tobytes()


@pytest.mark.parametrize(
    ("high", "given", "cause"),
    [
        (1, [0.0, 200.0], "floats from 0 to 200, but the model takes 0 to 1"),
        (1, [-1.0, 1.0], "floats from -1 to 1"),
        (255, [0.25, 1.0], "the model takes 0 to 255"),
        (1, [0, 1], "just 0 and 1"),
        (1, [-1, 1], "or as floats"),
    ],
)
def test_values_on_another_scale_than_the_recorded_one_are_refused(high, given, cause):
    taken = bnn.Input((2,), "float32", pixels=bnn.PixelScale(0, high))
    net = bnn.load(bnn.Network(taken, [layers.Relu()]), "cpu")
    with pytest.raises(bnn.DataError, match=cause):
        net.predict(np.array([given]))


def test_a_host_array_that_offers_only_dlpack(case, net):
    images = case[1]
    given = SimpleNamespace(__dlpack__=images.__dlpack__, __dlpack_device__=lambda: (1, 0))
    np.testing.assert_array_equal(net.predict(given), case[2])


@pytest.mark.parametrize("count", [3, 100, 5000])
@pytest.mark.parametrize("stray", [np.nan, -np.inf])
def test_an_array_of_any_size_is_checked_whole(stray, count):
    network, _ = cases.Builder(0, (1024,), "float32").step().gemm(2).done()
    images = np.ones((count, 1024), np.float32)
    images[-2, 7] = stray
    with bnn.load(network, "cpu") as net, pytest.raises(bnn.DataError, match="NaN or infinity"):
        net.predict(images)
