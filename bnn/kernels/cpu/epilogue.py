"""What follows a launch's first pass: its stages, and the passes that store its results."""

import numpy as np

from bnn import operations
from bnn.kernels.cpu.arguments import (
    AccessArguments,
    AffineArguments,
    EvenLevelsArguments,
    LeakArguments,
    LevelsArguments,
    PlaneArguments,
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


def finish(launch: Launch) -> list[PassPlan]:
    """The passes after those that leave the operation's numbers in the block."""
    passes, is_float = [], launch.yields_floats
    for stage in launch.stages:
        if not isinstance(stage, operations.Affine):
            passes += cast(is_float, not isinstance(stage, operations.Plane))
        passes.append(_stage_pass(launch, stage, is_float))
        is_float = not isinstance(stage, operations.Levels | operations.Plane)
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


def _stage_pass(launch: Launch, stage: operations.Stage, is_float: bool) -> PassPlan:
    match stage:
        case operations.Affine(scale, shift):
            arguments = AffineArguments(channel_row(scale), channel_row(shift))
            return PassPlan(("stages.affine", _dtype(is_float)), arguments)
        case operations.Leak(slope):
            return PassPlan(("stages.leak",), LeakArguments(channel_row(slope)))
        case operations.Quotient(divisor):
            return PassPlan(("stages.quotient",), LeakArguments(channel_row(divisor)))
        case operations.Levels():
            return _levels_pass(stage)
        case operations.Plane(index, low):
            return PassPlan(("stages.plane",), PlaneArguments(index, low))
    assert launch.addend
    return access("stages.residual", launch.addend)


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
