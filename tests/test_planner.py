"""Plans are pure data, so all of this holds without a GPU."""

import itertools
from dataclasses import replace

import cases
import numpy as np
import pytest

from bnn import Input, Network, layers
from bnn.errors import ConfigError
from bnn.kernels import devices
from bnn.kernels.arena import lay_out_arena
from bnn.network import PixelScale
from bnn.operations import Copy, Dot, Map
from bnn.packing import pack_bits, unpack_bits
from bnn.plan.planner import make_plan
from bnn.plan.segments import segments
from bnn.profiles import Placement
from bnn.scheduler.faults import FaultyNet
from bnn.scheduler.net import Net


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
    assert len(set(lay_out_arena(segment, 64)[0].values())) == 5


@pytest.mark.parametrize("case", cases.CASES.values())
@pytest.mark.parametrize("seed", range(6))
def test_buffers_share_memory_only_when_dead_and_never_spoil_zeros(case, seed):
    network, _ = case(seed)
    for segment in segments(make_plan(network, cases.mixed(network, seed))):
        offsets, size = lay_out_arena(segment, 64)
        uses = {b: [t for t, x in enumerate(segment.launches) if b in x.buffers] for b in offsets}
        for a, b in itertools.permutations(offsets, 2):
            assert offsets[a] + a.layout.image_bytes <= size
            if offsets[a] <= offsets[b] < offsets[a] + a.layout.image_bytes:
                assert uses[a][-1] < uses[b][0] or uses[b][-1] < uses[a][0]
                if any(x.layout.stored_shape != x.layout.shape for x in (a, b)):
                    assert (offsets[a], a.layout) == (offsets[b], b.layout)


@pytest.mark.parametrize("case", [cases.branching_case, cases.dense_case, cases.joining_case])
@pytest.mark.parametrize("seed", range(6))
def test_the_plan_is_the_same_however_the_layers_are_listed(case, seed):
    network, _ = case(seed)
    rng, listed, waiting = np.random.default_rng(seed), [], list(network.layers)
    while waiting:
        known = {"input", *(layer.name for layer in listed)}
        ready = [layer for layer in waiting if known.issuperset(layer.inputs)]
        listed.append(ready[rng.integers(len(ready))])
        waiting.remove(listed[-1])
    plans = [
        make_plan(replace(network, layers=x), cases.everywhere(network))
        for x in (network.layers, listed)
    ]
    assert outline(plans[0]) == outline(plans[1])


def test_a_launch_takes_as_many_inputs_as_its_device_allows():
    chain = [layers.Relu(), *[layers.Add(inputs=(f"L{k}", "input")) for k in range(1, 6)]]
    plan = make_plan(Network(Input((4,)), chain), placed(("cpu", 6)))
    assert [len(launch.inputs) for launch in plan.launches] == [4, 3]


def test_a_layer_that_lowers_to_nothing_known_is_never_the_identity():
    class Unfinished(layers.Layer):
        def output(self, sources):
            return sources[0]

    class Unknown(Unfinished):
        def lower(self, source):
            return "something new"

    with pytest.raises(TypeError, match="lower"):
        Unfinished()
    with pytest.raises(AssertionError, match="something new"):
        make_plan(Network(Input((4,)), [Unknown()]), placed(("cpu", 1)))


def test_an_operation_that_a_device_lacks_is_refused_by_name(network, monkeypatch):
    monkeypatch.setattr(devices.backend("gpu"), "operations", (Copy,))
    with pytest.raises(ConfigError, match=r"gpu can't run layer L1 \(conv\)"):
        make_plan(network, placed(("gpu:0", 10)))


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


def test_a_dense_block_copies_nothing():
    assert channels_joined(dense_block(), placed(("cpu", 11))) == []
    assert channels_joined(dense_block(), [Placement(fuse=False)] * 11) == [8, 8, 16, 8, 24, 8]


def test_layers_write_into_a_concat_unless_ragged_or_elsewhere():
    network, _ = cases.side_by_side(0, (16, 8, 3, 8, 5, 24))
    count = len(network.layers)
    assert channels_joined(network, placed(("cpu", count))) == [3, 8, 5]
    elsewhere = placed(("cpu", count - 2), ("gpu:0", 2))
    assert channels_joined(network, elsewhere) == [16, 8, 3, 8, 5, 24]


def test_a_concat_that_another_device_reads_has_a_buffer_of_its_own():
    placements = placed(("cpu", 4), ("gpu:0", 2), ("cpu", 5))
    assert channels_joined(dense_block(), placements) == [16, 8]


def outline_on(device, build, **options):
    network, _ = build.done()
    return outline(make_plan(network, cases.everywhere(network, device), device, **options))


def floats(channels=32):
    return cases.Builder(0, (4, 4, channels), "float32")


def test_a_gpu_pool_does_the_stages_ahead_of_it():
    build = floats().scale().prelu().maxpool()
    assert outline_on("gpu:0", build) == ["L1 L2 L3"]
    assert outline_on("cpu", build) == ["L1 L2", "L3"]


def test_a_layer_writes_the_halo_of_a_float_convolution():
    build = floats().conv(8, (1, 1), "float").conv(8, kind="float")
    assert outline_on("cpu", build) == ["L1", "L2"]


def test_a_gpu_scales_pixels_into_the_first_halo():
    build = cases.Builder(0, (3, 4, 4), "float32", "NCHW", pixels=PixelScale(0, 1))
    build.conv(8, kind="float")
    assert outline_on("gpu:0", build, takes_bytes=True) == ["repack", "L1"]
    assert outline_on("cpu", build, takes_bytes=True) == ["repack", "repack", "L1"]


def test_an_add_scales_its_other_input_as_it_reads_it():
    build = floats().scale().add(layers.Relu, inputs=("input",))
    assert outline_on("cpu", build.add(layers.Add, inputs=("L1", "L2"))) == ["L1 L2 L3"]


def two_halves(width):
    build = floats().step().conv(width).scale().conv(width, source="L1").scale()
    return build.add(layers.Concat, inputs=("L3", "L5")).prelu().step().conv(8)


def test_the_writers_of_a_concat_do_the_layers_after_it_if_they_fill_their_words():
    assert outline_on("cpu", two_halves(32)) == ["L1", "L2 L3 L7 L8", "L4 L5 L7 L8", "L9"]
    assert outline_on("cpu", two_halves(40)) == ["L1", "L2 L3", "L4 L5", "L7 L8", "L9"]


def test_bits_that_may_flip_come_from_one_launch():
    network, images = two_halves(32).done()
    net = Net(network, cases.everywhere(network))
    with net, FaultyNet(net, activations=1.0, layers=["L8"]) as faulty:
        assert not np.array_equal(faulty.predict(images), net.predict(images))


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_slice_is_updated_in_place_unless_it_is_read_later(is_read_later):
    build = floats().conv(64, (1, 1), "float").step()
    kept, changed = (cases.channel_range(build, "L1", *ends) for ends in ((0, 32), (32, 64)))
    build.conv(32, source="L2").add(layers.Add, inputs=(changed, build.last))
    build.add(layers.Concat, inputs=(kept, build.last)).add(layers.ChannelMax)
    if is_read_later:
        build.add(layers.Add, inputs=(build.last, "L1"))
    network, images = build.done()
    plan = make_plan(network, placements := cases.everywhere(network))
    moves = [step.layers for step in plan.launches if step.operation == Map() and not step.stages]
    assert moves == [(kept,)] * is_read_later
    assert ("L1" in plan.results) == is_read_later
    cases.check(network, images, placements)


@pytest.mark.parametrize("seed", cases.seeds(14))
def test_removing_maps_changes_no_result(seed):
    network, images = cases.passing_case(seed)
    placements = cases.everywhere(network) if seed % 4 else cases.mixed(network, seed, ["cpu"])
    cases.check(network, images, placements)
    apart = [replace(each, fuse=False) for each in placements]
    with Net(network, placements) as fused, Net(network, apart) as unfused:
        np.testing.assert_array_equal(fused.predict(images), unfused.predict(images))


def test_a_pool_never_overwrites_what_its_windows_read():
    build, pool = cases.Builder(0, (4, 4, 2)), {"stride": (1, 1), "padding": (1, 1, 1, 1)}
    trunk = build.conv(64, (1, 1)).scale().last
    kept, changed = (cases.channel_range(build, trunk, first, first + 32) for first in (0, 32))
    peaks, bits = build.maxpool((3, 3), **pool).last, build.step().last
    build.add(layers.Subtract, inputs=(peaks, changed)).maxpool((3, 3), **pool)
    build.add(layers.Concat, inputs=(kept, build.last)).maxpool((3, 3), **pool).conv(32)
    network, _ = build.add(layers.Add, inputs=(build.last, bits)).done()
    launches = make_plan(network, cases.everywhere(network, "gpu:0")).launches
    assert [x.updates_in_place for x in launches if x.source_stages] == [False]
