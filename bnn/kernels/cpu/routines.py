"""A step as passes: one fills a block, one for each stage transforms it, and the last store it."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn.kernels import steps
from bnn.kernels.cpu.dots import plan_dot
from bnn.kernels.cpu.passes import (
    MAX_BLOCK_PIXELS,
    PassPlan,
    RoutinePlan,
    channel_row,
    grid,
    in_bytes,
    pixel_places,
    wrapped,
)
from bnn.kernels.cpu.records import LANES, Operands, PoolArguments
from bnn.kernels.cpu.targets import Target
from bnn.kernels.layout import Layout
from bnn.kernels.steps import Step, Tensor
from bnn.packing import ceil_div, pack_bits, round_up
from bnn.values import NO_MARGINS

BLOCK_VALUES = 3072  # 12 KiB, which leaves most of the L1 cache to weights
_PASS_COST = 1.0  # nanoseconds for a row of lanes
_GATHER_COST = 0.6  # nanoseconds for an element


def plan_routine(step: Step, target: Target, few_pixels: bool = False) -> RoutinePlan:
    """`few_pixels` asks for a Dot that works on one pixel at a time."""
    match step.operation:
        case steps.Dot():
            return _dot_routine(step, step.operation, target, few_pixels)
        case steps.Pool():
            return _pool_routine(step, step.operation)
        case steps.Softmax(log):
            return _softmax_routine(step, log)
    return _map_routine(step)


def _routine(
    name: str, passes: list[PassPlan], channels: int, pixel_cost: float = 0
) -> RoutinePlan:
    assert passes[0].places is not None
    positions = len(passes[0].places)
    width = min(round_up(channels, LANES), BLOCK_VALUES // 4)
    cost = positions * (pixel_cost + _PASS_COST * len(passes) * ceil_div(channels, LANES))
    pixels = min(MAX_BLOCK_PIXELS, BLOCK_VALUES // width)
    return RoutinePlan(name, passes, positions, channels, pixels, width, cost)


def _dot_routine(step: Step, dot: steps.Dot, target: Target, few_pixels: bool) -> RoutinePlan:
    plan = plan_dot(dot, step.source, target, few_pixels)
    passes = [plan.reader, *_finish(step, step.source.layout.is_float)]
    routine = _routine(plan.name, passes, step.shape[2], plan.cost)
    unit = max(LANES, plan.lanes)
    width = min(round_up(routine.channels, unit), max(128, unit))
    return replace(
        routine,
        block_channels=width,
        block_pixels=BLOCK_VALUES // width // plan.rows * plan.rows,
        channel_unit=unit,
        pixel_unit=plan.rows,
        scratch_bytes=plan.scratch_bytes,
    )


def _pool_routine(step: Step, pool: steps.Pool) -> RoutinePlan:
    kind = "mean" if pool.mean else "max"
    if kind == "max" and step.source.layout.element == "bit":
        step, kind = _in_words(step), "or"
    layout, window = step.source.layout, pool.window
    firsts, counts = [], []
    for axis, positions in enumerate(window.positions(layout.shape)):
        starts = np.arange(positions) * window.stride[axis] - window.padding[axis]
        firsts.append(starts.clip(0))
        counts.append((starts + window.size[axis]).clip(0, layout.shape[axis]) - firsts[-1])
    rows, columns = (count.ravel() for count in np.meshgrid(*counts, indexing="ij"))
    divisors = np.full_like(rows, window.taps) if pool.count_padding else rows * columns
    row_step, column_step = (in_bytes(layout, stride) for stride in layout.strides[1:3])
    windows: Any = wrapped(np.stack([rows, columns, divisors], axis=1))
    reader = PassPlan(
        ("pools.pool", layout.element, kind),
        PoolArguments(windows, row_step, column_step, layout.offset),
        step.source.buffer,
        in_bytes(layout, layout.origin) + grid(firsts[0] * row_step, firsts[1] * column_step),
    )
    channels = step.shape[2]
    cost = _PASS_COST * window.taps * ceil_div(channels, LANES)
    return _routine("pool", [reader, *_finish(step, pool.mean or layout.is_float)], channels, cost)


def _softmax_routine(step: Step, log: bool) -> RoutinePlan:
    layout = step.source.layout
    passes = [_access("elements.fetch", step.source), *_cast(layout.is_float, True)]
    passes += [PassPlan(("stages.softmax",), Operands(number=log)), *_finish(step, True)]
    routine = _routine("softmax", passes, layout.shape[2], 10 * layout.shape[2])
    width = round_up(routine.channels, LANES)
    pixels = max(1, min(routine.block_pixels, BLOCK_VALUES // width))
    return replace(routine, block_channels=width, block_pixels=pixels, channel_unit=width)


def _map_routine(step: Step) -> RoutinePlan:
    source, result = step.source.layout, step.writes[0].layout
    flattens = source.shape != result.shape
    if flattens and step.bits and source.shape[2] % LANES:
        return _gathering(step, *_as_one_pixel(source))
    if flattens:
        step = _rewritten(step, lambda flat: _unflattened(flat, source), writes_only=True)
    if step.bits and source.element == "bit" and not (step.stages or step.threshold or step.value):
        step = _in_words(step)
    elif _suits_whole_rows(step):
        return _row_routine(step)
    elif source.planar:
        distances = np.arange(source.shape[2]) * source.strides[3]
        return _gathering(step, pixel_places(source), distances)
    passes = [_access("elements.fetch", step.source), *_finish(step, source.is_float)]
    return _routine("map", passes, step.shape[2])


def _suits_whole_rows(step: Step) -> bool:
    """Whether pixels are so narrow that a row of them should stand for one wide pixel."""
    result = step.writes[0].layout
    shares_pixels = result.slots >= result.shape[2] + 4 or step.writes[0].buffer.layout != result
    return not (step.bits or step.addend or shares_pixels) and result.slots < LANES // 2


def _row_routine(step: Step) -> RoutinePlan:
    """A Map whose channels are the slots of a whole row, in the halo's columns too."""
    assert step.value
    source, result = step.source.layout, step.value.layout
    height, width, channels = result.shape
    _, stored_width, slots = result.stored_shape
    neighbour, channel = np.divmod(np.arange(slots), channels)
    column = np.add.outer(np.arange(stored_width) - result.halo[1], neighbour)
    used = (column >= 0) & (column < width) & (neighbour < result.span)
    distances = np.where(used, column * source.strides[2] + channel * source.strides[3], -1).ravel()
    rows = replace(
        result,
        shape=(height, 1, len(distances)),
        slots=len(distances),
        halo=(result.halo[0], 0, result.halo[2], 0),
    )
    stages = tuple(_repeated(stage, width) for stage in step.stages)
    step = replace(step, value=Tensor(step.value.buffer, rows), stages=stages)
    return _gathering(step, pixel_places(source)[::width], distances)


def _repeated(stage: steps.Stage, times: int) -> steps.Stage:
    """The stage for `times` pixels side by side."""
    arrays = {name: v for name, v in vars(stage).items() if isinstance(v, np.ndarray)}
    changes: Any = {name: np.concatenate([array] * times) for name, array in arrays.items()}
    return replace(stage, **changes)


def _as_one_pixel(source: Layout) -> tuple[np.ndarray, np.ndarray]:
    height, width, channels = source.shape
    _, row, pixel, channel = source.strides
    pixels = grid(row * np.arange(height), pixel * np.arange(width))
    return pixel_places(source)[:1], grid(pixels, channel * np.arange(channels))


def _gathering(step: Step, places: np.ndarray, distances: Any) -> RoutinePlan:
    source = step.source.layout
    operands = Operands(distances, number=step.writes[0].layout.offset, offset=source.offset)
    reader = PassPlan(("elements.gather", source.element), operands, step.source.buffer, places)
    passes = [reader, *_finish(step, source.is_float)]
    return _routine("gather", passes, len(distances), _GATHER_COST * len(distances))


def _unflattened(flat: Layout, source: Layout) -> Layout:
    """A flat layout, seen with the source's pixels."""
    slots = source.shape[2]
    return replace(flat, shape=source.shape, slots=slots, halo=NO_MARGINS, first_slot=flat.origin)


def _rewritten(step: Step, change: Any, writes_only: bool = False) -> Step:
    names = ("value", "bits") if writes_only else ("source", "value", "bits")
    tensors = {name: getattr(step, name) for name in names if getattr(step, name)}
    changes: Any = {name: Tensor(t.buffer, change(t.layout)) for name, t in tensors.items()}
    return replace(step, **changes)


def _in_words(step: Step) -> Step:
    """A step from bits to bits, which takes each word as one number."""

    def words(bits: Layout) -> Layout:
        shape = (*bits.shape[:2], ceil_div(bits.shape[2], LANES))
        first = bits.first_slot // LANES
        return replace(bits, shape=shape, element="int32", slots=bits.pixel_words, first_slot=first)

    step = _rewritten(step, words)
    return replace(step, value=step.bits, bits=None)


def _access(kernel: str, tensor: Tensor) -> PassPlan:
    layout = tensor.layout
    operands = Operands(offset=layout.offset)
    return PassPlan((kernel, layout.element), operands, tensor.buffer, pixel_places(layout))


def _dtype(is_float: bool) -> str:
    return "float32" if is_float else "int32"


def _cast(is_float: bool, to_float: bool) -> list[PassPlan]:
    kernel = ("stages.cast", _dtype(is_float), _dtype(to_float))
    return [] if is_float == to_float else [PassPlan(kernel)]


def _finish(step: Step, is_float: bool) -> list[PassPlan]:
    """The passes after the first, which has left floats or integers in the block."""
    passes = []
    for stage in step.stages:
        if not isinstance(stage, steps.Affine):
            passes += _cast(is_float, not isinstance(stage, steps.Plane))
        passes.append(_stage_pass(step, stage, is_float))
        is_float = not isinstance(stage, steps.Levels | steps.Plane)
    if step.bits:
        channels = step.shape[2]
        positive = np.nextafter(np.float32(0), np.float32(1)) if is_float else 1
        threshold = step.threshold or steps.Threshold(
            np.full(channels, positive), np.zeros(channels)
        )
        to_float = is_float or threshold.bound.dtype.kind == "f"
        passes += _cast(is_float, to_float)
        is_float = to_float
        flips: Any = pack_bits(threshold.flip)
        operands = Operands(channel_row(threshold.bound, _dtype(is_float)), flips)
        kernel = ("elements.put_bits", _dtype(is_float))
        passes.append(PassPlan(kernel, operands, step.bits.buffer, pixel_places(step.bits.layout)))
    if step.value:
        passes += [
            *_cast(is_float, step.value.layout.is_float),
            _access("elements.put", step.value),
        ]
    return passes


def _stage_pass(step: Step, stage: steps.Stage, is_float: bool) -> PassPlan:
    match stage:
        case steps.Affine(scale, shift):
            operands = Operands(channel_row(scale), channel_row(shift))
            return PassPlan(("stages.affine", _dtype(is_float)), operands)
        case steps.Leak(slope):
            return PassPlan(("stages.leak",), Operands(channel_row(slope)))
        case steps.Levels(bounds, sign, low):
            rows = channel_row(bounds.T)
            operands = Operands(channel_row(sign), rows, rows[0].nbytes, len(rows), low)
            return PassPlan(("stages.levels",), operands)
        case steps.Plane(index, low):
            return PassPlan(("stages.plane",), Operands(number=index, offset=low))
    assert step.addend
    return _access("stages.residual", step.addend)
