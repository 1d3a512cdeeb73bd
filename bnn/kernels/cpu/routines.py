"""A step as passes: one fills a block, one for each stage transforms it, and the last store it."""

from dataclasses import replace

import numpy as np

from bnn.kernels import steps
from bnn.kernels.cpu.arguments import PoolArguments, SoftmaxArguments
from bnn.kernels.cpu.dots import plan_dot
from bnn.kernels.cpu.finishing import access, cast, finish
from bnn.kernels.cpu.maps import in_words, map_routine
from bnn.kernels.cpu.passes import (
    BLOCK_VALUES,
    PASS_COST,
    PassPlan,
    RoutinePlan,
    grid,
    in_bytes,
    plain_routine,
    wrapped,
)
from bnn.kernels.cpu.records import LANES
from bnn.kernels.cpu.targets import Target
from bnn.kernels.steps import Step
from bnn.packing import ceil_div, round_up


def plan_routine(step: Step, target: Target, few_pixels: bool = False) -> RoutinePlan:
    """`few_pixels` asks for a Dot that works on one pixel at a time."""
    match step.operation:
        case steps.Dot():
            return _dot_routine(step, step.operation, target, few_pixels)
        case steps.Pool():
            return _pool_routine(step, step.operation)
        case steps.Softmax(log):
            return _softmax_routine(step, log)
    return map_routine(step)


def _dot_routine(step: Step, dot: steps.Dot, target: Target, few_pixels: bool) -> RoutinePlan:
    plan = plan_dot(dot, step.source, target, few_pixels)
    passes = [plan.reader, *finish(step)]
    routine = plain_routine(plan.name, passes, step.shape[2], plan.cost)
    return replace(
        routine,
        block_pixels=plan.block[0],
        block_channels=plan.block[1],
        channel_unit=max(LANES, plan.lanes),
        pixel_unit=plan.rows,
        scratch_bytes=plan.scratch_bytes,
    )


def _pool_routine(step: Step, pool: steps.Pool) -> RoutinePlan:
    kind = "mean" if pool.mean else "max"
    if kind == "max" and step.source.layout.element == "bit":
        step, kind = in_words(step), "or"
    layout, window = step.source.layout, pool.window
    firsts, counts = [], []
    for axis, positions in enumerate(window.positions(layout.shape)):
        starts = np.arange(positions) * window.stride[axis] - window.padding[axis]
        firsts.append(starts.clip(0))
        counts.append((starts + window.size[axis]).clip(0, layout.shape[axis]) - firsts[-1])
    rows, columns = (count.ravel() for count in np.meshgrid(*counts, indexing="ij"))
    divisors = np.full_like(rows, window.taps) if pool.count_padding else rows * columns
    row_step, column_step = (in_bytes(layout, stride) for stride in layout.strides[1:3])
    windows = wrapped(np.stack([rows, columns, divisors], axis=1))
    reader = PassPlan(
        ("pools.pool", layout.element, kind),
        PoolArguments(windows, row_step, column_step, layout.offset),
        step.source.buffer,
        in_bytes(layout, layout.origin) + grid(firsts[0] * row_step, firsts[1] * column_step),
    )
    channels = step.shape[2]
    cost = PASS_COST * window.taps * ceil_div(channels, LANES)
    return plain_routine("pool", [reader, *finish(step)], channels, cost)


def _softmax_routine(step: Step, log: bool) -> RoutinePlan:
    layout = step.source.layout
    passes = [access("elements.fetch", step.source), *cast(layout.is_float, True)]
    passes += [PassPlan(("stages.softmax",), SoftmaxArguments(log)), *finish(step)]
    routine = plain_routine("softmax", passes, layout.shape[2], 4 * layout.shape[2])
    width = round_up(routine.channels, LANES)
    pixels = max(1, min(routine.block_pixels, BLOCK_VALUES // width))
    return replace(routine, block_channels=width, block_pixels=pixels, channel_unit=width)
