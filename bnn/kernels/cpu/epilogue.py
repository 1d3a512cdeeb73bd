"""The passes that follow an operation's: one for each stage, then those that store the results."""

from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from bnn import operations
from bnn.expressions import Expression, other_input, tabulated
from bnn.kernels.cpu import arguments
from bnn.kernels.cpu.passes import PassPlan, RoutinePlan, channel_row, pixel_places
from bnn.kernels.cpu.records import BLOCK_VALUES, LANES, MAX_BLOCK_PIXELS
from bnn.kernels.launch import Launch, Tensor
from bnn.packing import ceil_div, pack_bits, round_up

PASS_COST = 1.0  # nanoseconds for a row of lanes
_LOOK_UP_COST = 64  # looking up a row's bounds takes as long as comparing with this many


def access(kernel: str, tensor: Tensor, dtype: str) -> PassPlan:
    """The pass that fetches or puts a tensor, for a block of `dtype`."""
    layout, given = tensor.layout, arguments.AccessArguments(tensor.layout.offset)
    return PassPlan((kernel, layout.element, dtype), given, tensor.buffer, pixel_places(layout))


def routine(
    name: str, launch: Launch, first: list[PassPlan], pixel_cost: float = 0, **changes: Any
) -> RoutinePlan:
    """The passes that come `first`, then the epilogue. `changes` replace the usual blocking."""
    passes, channels = [*first, *_epilogue(launch)], launch.shape[2]
    assert first[0].places is not None
    positions, width = len(first[0].places), min(round_up(channels, LANES), BLOCK_VALUES // 4)
    cost = positions * (pixel_cost + PASS_COST * len(passes) * ceil_div(channels, LANES))
    work = cost, launch.placement.profile, positions, 1, channels, LANES
    block_shape = min(MAX_BLOCK_PIXELS, BLOCK_VALUES // width), width
    return replace(RoutinePlan(*work, name, passes, block_shape, 0), **changes)


def _epilogue(launch: Launch) -> list[PassPlan]:
    passes, dtype = [], "float32" if launch.yields_floats else "int32"
    for stage in launch.stages:
        match stage:
            case operations.Elementwise(expression):
                passes.append(_expression_pass(launch, expression, dtype))
                dtype = "float32"
            case operations.Levels():
                passes.append(_levels_pass(stage, dtype))
                dtype = "int32"
            case _:
                assert_never(stage)
    if bits := launch.bits:
        threshold = launch.comparison(dtype == "float32")
        compared = "float32" if threshold.bound.dtype.kind == "f" else dtype
        bounds, flips = channel_row(threshold.bound, compared), pack_bits(threshold.flip)
        kernel = ("elements.put_bits", compared, dtype)
        given = arguments.ThresholdArguments(bounds, flips)
        passes.append(PassPlan(kernel, given, bits.buffer, pixel_places(bits.layout)))
    if launch.value:
        passes.append(access("elements.put", launch.value, dtype))
    return passes


def _expression_pass(launch: Launch, formula: Expression, dtype: str) -> PassPlan:
    expression, rows = tabulated(formula, launch.shape[2])
    kernel, table = ("stages.elementwise", expression, len(rows), dtype), channel_row(rows)
    given = arguments.ExpressionArguments(table, 4 * table.shape[1], 0)
    if not (index := other_input(expression)):
        return PassPlan((*kernel, "", False), given)
    buffer, layout = launch.inputs[index].buffer, launch.inputs[index].layout
    given = given._replace(offset=layout.offset)
    places = np.broadcast_to(pixel_places(layout).reshape(layout.shape[:2]), launch.shape[:2])
    repeats = layout.shape[2] < launch.shape[2]
    return PassPlan((*kernel, layout.element, repeats), given, buffer, places.ravel())


def _levels_pass(stage: operations.Levels, dtype: str) -> PassPlan:
    count = stage.bounds.shape[1]
    name, columns, bounds = "stages.levels", stage.bounds, np.zeros(0)
    if guess := stage.guess():
        doubt = _doubt(stage, *guess)
        looked_up = min(1, 2 * LANES * doubt.clip(0).mean())  # the share of rows of lanes
        if looked_up * _LOOK_UP_COST < count:
            name, columns, bounds = "stages.even_levels", np.c_[*guess, doubt], stage.bounds
    rows = channel_row(np.c_[stage.sign, columns].T)
    given = arguments.LevelsArguments(rows, rows[0].nbytes, bounds, count, stage.low)
    return PassPlan((name, dtype), given)


def _doubt(stage: operations.Levels, origin: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """How near a whole number each channel's estimate can be wrong: below 0 if it never is."""
    levels = np.arange(1, stage.bounds.shape[1] + 1, dtype=np.float32)
    at, below = ((y - origin[:, None]) * slope[:, None] + 1.5 for y in stage.edges())
    return np.asarray(np.maximum(levels - at, below - levels).max(axis=1))
