"""Blocks suit wide pixels of numbers, so bits are seen as words, and narrow pixels as rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from bnn import operations
from bnn.expressions import with_leaves
from bnn.kernels.cpu.records import LANES
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.packing import ceil_div


def seen(tensor: Tensor, **changes: Any) -> Tensor:
    return Tensor(tensor.buffer, replace(tensor.layout, **changes))


def is_dense(layout: Layout) -> bool:
    """Whether elements follow one another in NHWC order."""
    return layout.stored_shape == layout.shape and not layout.planar


def in_words(launch: Launch) -> Launch:
    """A launch from bits to bits, which takes each word as one number."""
    assert launch.bits
    return replace(launch.reading(_words(launch.source)), value=_words(launch.bits), bits=None)


def _words(tensor: Tensor) -> Tensor:
    bits = tensor.layout
    shape = (*bits.shape[:2], ceil_div(bits.shape[2], LANES))
    first = bits.first_slot // LANES
    return seen(tensor, shape=shape, element="int32", slots=bits.pixel_words, first_slot=first)


def in_rows(launch: Launch) -> Launch | None:
    """A launch whose epilogue takes each row of narrow pixels as one pixel, if layouts allow."""
    _, width, channels = launch.shape
    layouts = [tensor.layout for tensor in (*launch.writes, *launch.inputs[1:])]
    if channels >= LANES or not all(is_dense(x) and x.shape == launch.shape for x in layouts):
        return None
    value, *others = map(as_rows, (*launch.writes, *launch.inputs[1:]))
    stages = tuple(repeated(stage, width) for stage in launch.stages)
    return replace(launch, inputs=(launch.source, *others), value=value, stages=stages)


def as_rows(dense: Tensor) -> Tensor:
    height, width, channels = dense.layout.shape
    return seen(dense, shape=(height, 1, width * channels), slots=width * channels)


def repeated(stage: operations.Stage, times: int) -> operations.Stage:
    """The stage for `times` pixels side by side."""

    def repeat(leaf: Any) -> Any:
        return np.concatenate([leaf] * times) if isinstance(leaf, np.ndarray) else leaf

    if isinstance(stage, operations.Elementwise):
        return operations.Elementwise(with_leaves(stage.expression, repeat))
    return replace(stage, bounds=repeat(stage.bounds), sign=repeat(stage.sign))
