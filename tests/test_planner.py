"""Plans are pure data, so all of this holds without a GPU."""

from dataclasses import replace

import cases
import numpy as np
import pytest

from bnn import Input, Network, layers
from bnn.kernels.device import share_buffers
from bnn.operations import Copy, Dot
from bnn.packing import pack_bits, unpack_bits
from bnn.plan.planner import make_plan
from bnn.plan.segments import segments
from bnn.profiles import Placement


@pytest.fixture(scope="module")
def network():
    build = cases.Builder(0, (8, 8, 1)).conv(64).maxpool().step().conv(64).step().maxpool()
    return build.flatten().gemm(32).step().gemm(10).done()[0]


def outline(plan):
    return [
        f"{step.source.buffer.device}>{step.writes[0].buffer.device}"
        if isinstance(step.operation, Copy)
        else " ".join(step.layers) or "repack"
        for step in plan.launches
    ]


def placed(*runs):
    return [Placement(*how.split()) for how, count in runs for _ in range(count)]


def test_neighbours_fuse_and_flatten_is_free(network):
    assert outline(make_plan(network, placed(("gpu:0", 10)))) == [
        *("cpu>gpu:0", "repack", "L1 L2 L3", "L4 L5 L6 L7", "L8 L9", "L10", "gpu:0>cpu")
    ]


def test_gpu_images_are_never_copied(network):
    plan = make_plan(network, placed(("gpu:0", 10)), home="gpu:0")
    assert not any(isinstance(step.operation, Copy) for step in plan.launches)


def test_another_profile_or_fuse_false_keeps_a_layer_apart(network):
    placements = placed(("cpu XYZ", 2), ("cpu X", 8))
    placements[8] = replace(placements[8], fuse=False)
    assert outline(make_plan(network, placements)) == [
        *("repack", "L1 L2", "L3", "L4 L5 L6 L7", "L8", "L9", "L10")
    ]


def test_layers_on_different_gpus_get_copies_between_them(network):
    plan = make_plan(network, placed(("gpu:0", 3), ("gpu:1", 7)))
    assert outline(plan)[2:6] == ["L1 L2 L3", "gpu:0>cpu", "cpu>gpu:1", "L4 L5 L6 L7"]
    assert [segment.device for segment in segments(plan)] == ["gpu:0", "gpu:1"]


def test_a_flat_view_of_the_input_takes_no_step():
    network, _ = cases.Builder(0, (6, 6, 1)).flatten().gemm(10).done()
    assert outline(make_plan(network, placed(("cpu", 2)))) == ["L2"]


@pytest.mark.parametrize(("channels", "element"), [(1, "int16"), (14, "int16"), (15, "int32")])
def test_sums_take_the_narrowest_type_that_holds_them(channels, element):
    network, _ = cases.Builder(0, (4, 4, channels)).conv(8).step().done()
    plan = make_plan(network, [Placement(fuse=False)] * 2)
    assert plan.results["L1"].layout.element == element


def test_a_residual_block_is_one_step_and_buffers_are_reused():
    build = cases.Builder(0, (4, 4, 3)).conv(32, kind="float")
    for _ in range(6):
        trunk = build.last
        build.step().conv(32).scale().add(layers.Add, inputs=(build.last, trunk)).prelu()
    network, _ = build.done()
    plan = make_plan(network, placed(("cpu", len(network.layers))))
    assert outline(plan)[1:3] == ["L1 L2", "L3 L4 L5 L6 L7"]
    (segment,) = segments(plan)
    assert len(set(share_buffers(segment.launches, segment.boundary).values())) == 5


@pytest.mark.parametrize("width", [1, 31, 32, 33, 63, 64, 65])
def test_packing(width):
    signs = np.random.default_rng(width).choice([-1, 1], (3, width))
    words = pack_bits(signs)
    numbers = [sum(int(word) << 32 * at for at, word in enumerate(row)) for row in words]
    assert numbers == [sum(1 << at for at in range(width) if row[at] > 0) for row in signs]
    np.testing.assert_array_equal(unpack_bits(words, width), signs)


def test_integer_sums_past_float16_stay_in_float32():
    chain = [layers.Gemm(np.ones((2, 300))), layers.Gemm(np.full((2, 2), 1e-3))]
    plan = make_plan(Network(Input((300,)), chain), placed(("gpu:0", 2)), precision="fp16")
    assert not any(t.layout.element == "float16" for step in plan.launches for t in step.writes)


def test_the_union_of_halos_stays_within_32_bit_offsets():
    ones, far = np.ones((1, 1, 1, 1024)), 4096
    tall = layers.Conv(ones, (far, 1), (far, 0, far, 0), name="tall", inputs=("L1",))
    wide = layers.Conv(ones, (1, far), (0, far, 0, far), name="wide", inputs=("L1",))
    chain = [layers.Step(np.zeros(1024, int)), tall, layers.Flatten(name="flat"), wide]
    chain += [layers.Flatten(), layers.Add(inputs=("flat", "L5"))]
    plan = make_plan(Network(Input((1, 1, 1024)), chain), placed(("gpu:0", 6)))
    assert max(t.layout.image_bytes for step in plan.launches for t in step.writes) < 1 << 21


def test_a_long_run_of_stages_is_cut():
    network = Network(Input((4,)), [layers.Relu()] * 40)
    assert max(len(step.stages) for step in make_plan(network, placed(("cpu", 40))).launches) == 12


@pytest.mark.parametrize(
    ("levels", "weights", "elements"),
    [(3, (-1, 1), ["bit"] * 4), (15, "binary", ["bit"] * 4), (15, (-7, 7), ["uint8"])],
)
def test_few_bits_run_as_planes_and_more_as_bytes(levels, weights, elements):
    network, _ = cases.Builder(0, (64,)).quantize(levels).gemm(8, weights).done()
    steps = make_plan(network, placed(("cpu", 2))).launches
    assert [s.source.layout.element for s in steps if isinstance(s.operation, Dot)] == elements


def dense_block():
    build = cases.Builder(0, (4, 4, 3)).conv(8, kind="float")
    for _ in range(3):
        trunk = build.last
        build.step().conv(8).add(layers.Concat, inputs=(trunk, build.last))
    return build.step().done()[0]


def channels_joined(network, placements):
    concats = {(layer.name,) for layer in network.layers if layer.type == "concat"}
    steps = make_plan(network, placements).launches
    return [step.shape[2] for step in steps if step.layers in concats]


def test_a_dense_block_copies_each_channel_once():
    assert channels_joined(dense_block(), placed(("cpu", 11))) == [8, 8, 8, 8]
    assert channels_joined(dense_block(), [Placement(fuse=False)] * 11) == [8, 8, 16, 8, 24, 8]


def test_layers_write_into_a_concat_unless_ragged_shared_or_elsewhere():
    network, _ = cases.side_by_side(0, (16, 8, 3, 8, 5, 24))
    count = len(network.layers)
    assert channels_joined(network, placed(("cpu", count))) == [16, 3, 8, 5]
    elsewhere = placed(("cpu", count - 2), ("gpu:0", 2))
    assert channels_joined(network, elsewhere) == [16, 8, 3, 8, 5, 24]


def test_a_concat_that_another_device_reads_has_a_buffer_of_its_own():
    placements = placed(("cpu", 4), ("gpu:0", 2), ("cpu", 5))
    assert channels_joined(dense_block(), placements) == [8, 8, 16, 8, 8]
