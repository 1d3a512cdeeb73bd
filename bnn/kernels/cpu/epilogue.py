"""A launch's epilogue as passes: one for each stage, then those that store its results."""

from typing import assert_never

import numpy as np

from bnn import operations
from bnn.expressions import Expression, other_input, tabulated
from bnn.kernels.cpu.arguments import (
    AccessArguments,
    EvenLevelsArguments,
    ExpressionArguments,
    LevelsArguments,
    ThresholdArguments,
)
from bnn.kernels.cpu.passes import PassPlan, channel_row, pixel_places
from bnn.kernels.launch import Launch, Tensor
from bnn.packing import pack_bits

_FEW_LEVELS = 64  # comparing with this many bounds costs no more than a guess


def access(kernel: str, tensor: Tensor) -> PassPlan:
    layout = tensor.layout
    arguments = AccessArguments(layout.offset)
    return PassPlan((kernel, layout.element), arguments, tensor.buffer, pixel_places(layout))


def _dtype(is_float: bool) -> str:
    return "float32" if is_float else "int32"


def cast(is_float: bool, to_float: bool) -> list[PassPlan]:
    kernel = ("stages.cast", _dtype(is_float), _dtype(to_float))
    return [] if is_float == to_float else [PassPlan(kernel)]


def epilogue(launch: Launch) -> list[PassPlan]:
    """The passes after those that leave the operation's numbers in the block."""
    passes, is_float = [], launch.yields_floats
    for stage in launch.stages:
        match stage:
            case operations.Elementwise(expression):
                passes.append(_expression_pass(launch, expression, is_float))
            case operations.Levels():
                passes += [*cast(is_float, True), _levels_pass(stage)]
            case _:
                assert_never(stage)
        is_float = not isinstance(stage, operations.Levels)
    if launch.bits:
        threshold = launch.comparison(is_float)
        to_float = is_float or threshold.bound.dtype.kind == "f"
        passes += cast(is_float, to_float)
        is_float = to_float
        bounds = channel_row(threshold.bound, _dtype(is_float))
        arguments = ThresholdArguments(bounds, pack_bits(threshold.flip))
        kernel = ("elements.put_bits", _dtype(is_float))
        passes.append(
            PassPlan(kernel, arguments, launch.bits.buffer, pixel_places(launch.bits.layout))
        )
    if launch.value:
        passes += [
            *cast(is_float, launch.value.layout.is_float),
            access("elements.put", launch.value),
        ]
    return passes


def _expression_pass(launch: Launch, given: Expression, is_float: bool) -> PassPlan:
    expression, rows = tabulated(given, launch.shape[2])
    kernel = ("stages.elementwise", expression, len(rows), _dtype(is_float))
    table = channel_row(rows)
    arguments = ExpressionArguments(table, 4 * table.shape[1], 0)
    if not (index := other_input(expression)):
        return PassPlan((*kernel, ""), arguments)
    buffer, layout = launch.inputs[index].buffer, launch.inputs[index].layout
    arguments = arguments._replace(offset=layout.offset)
    return PassPlan((*kernel, layout.element), arguments, buffer, pixel_places(layout))


def _levels_pass(stage: operations.Levels) -> PassPlan:
    bounds, count = stage.bounds.astype(np.float32), stage.bounds.shape[1]
    if count > _FEW_LEVELS:
        # The kernel looks at the bounds `guess` and `guess + 1`. Guesses rise with x, so they are
        # all good if those on either side of each bound are.
        with np.errstate(all="ignore"):
            slope = (count - 1) / (bounds[:, -1:] - bounds[:, :1])
            origin = bounds[:, :1] + 0.5 / slope
            at, below = ((x - origin) * slope for x in (bounds, np.nextafter(bounds, -np.inf)))
        numbers = np.arange(count)
        if ((at >= numbers - 1) & (below < numbers + 1) & np.isfinite(slope)).all():
            rows = np.c_[stage.sign, origin, slope, bounds].astype(np.float32)
            even = EvenLevelsArguments(rows, rows[0].nbytes, count, stage.low)
            return PassPlan(("stages.even_levels",), even)
    rows = channel_row(bounds.T)
    arguments = LevelsArguments(channel_row(stage.sign), rows, rows[0].nbytes, count, stage.low)
    return PassPlan(("stages.levels",), arguments)
