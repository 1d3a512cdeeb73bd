"""A launch as passes: one fills a block, one for each stage transforms it, the last store it."""

from dataclasses import replace

import numpy as np

from bnn import operations
from bnn.kernels.cpu.arguments import PoolArguments, SoftmaxArguments
from bnn.kernels.cpu.dots import plan_dot
from bnn.kernels.cpu.epilogue import access, cast, epilogue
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
from bnn.kernels.launch import Launch
from bnn.packing import ceil_div, round_up


def plan_routine(launch: Launch, target: Target, few_pixels: bool = False) -> RoutinePlan:
    """`few_pixels` asks for a Dot that works on one pixel at a time."""
    match launch.operation:
        case operations.Dot():
            return _dot_routine(launch, launch.operation, target, few_pixels)
        case operations.Pool():
            return _pool_routine(launch, launch.operation)
        case operations.Softmax(log):
            return _softmax_routine(launch, log)
        case operations.Map():
            return map_routine(launch)
    raise NotImplementedError(f"the CPU has no kernel for {launch.operation}")


def _dot_routine(
    launch: Launch, dot: operations.Dot, target: Target, few_pixels: bool
) -> RoutinePlan:
    plan = plan_dot(dot, launch.source, target, few_pixels)
    passes = [plan.reader, *epilogue(launch)]
    routine = plain_routine(plan.name, passes, launch.shape[2], plan.cost)
    return replace(
        routine,
        block_pixels=plan.block_shape[0],
        block_channels=plan.block_shape[1],
        channel_unit=max(LANES, plan.lanes),
        pixel_unit=plan.rows,
        scratch_bytes=plan.scratch_bytes,
    )


def _pool_routine(launch: Launch, pool: operations.Pool) -> RoutinePlan:
    kind = "mean" if pool.mean else "max"
    if kind == "max" and launch.source.layout.element == "bit":
        launch, kind = in_words(launch), "or"
    layout, window = launch.source.layout, pool.window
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
        launch.source.buffer,
        in_bytes(layout, layout.origin) + grid(firsts[0] * row_step, firsts[1] * column_step),
    )
    channels = launch.shape[2]
    cost = PASS_COST * window.taps * ceil_div(channels, LANES)
    return plain_routine("pool", [reader, *epilogue(launch)], channels, cost)


def _softmax_routine(launch: Launch, log: bool) -> RoutinePlan:
    layout = launch.source.layout
    passes = [access("elements.fetch", launch.source), *cast(layout.is_float, True)]
    passes += [PassPlan(("stages.softmax",), SoftmaxArguments(log)), *epilogue(launch)]
    routine = plain_routine("softmax", passes, layout.shape[2], 4 * layout.shape[2])
    width = round_up(routine.channels, LANES)
    pixels = max(1, min(routine.block_pixels, BLOCK_VALUES // width))
    return replace(routine, block_channels=width, block_pixels=pixels, channel_unit=width)
