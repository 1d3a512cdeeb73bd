"""The layout that a value is stored in, and the layout that a Dot reads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bnn.kernels.devices import backend
from bnn.kernels.layout import Element, Layout
from bnn.operations import Dot, Lowered
from bnn.values import MAX_ELEMENTS, NO_MARGINS, Value

_LARGEST_HALF = int(np.finfo(np.float16).max)


def stored_layout(value: Value, floats: Element) -> Layout:
    """The narrowest dense layout that provably holds the value."""
    if value.kind == "bits":
        return Layout.dense(value.shape, "bit")
    if value.kind == "float":
        return Layout.dense(value.shape, floats)
    if value.high - value.low <= 255:
        return Layout.dense(value.shape, "uint8", offset=value.low)
    return Layout.dense(value.shape, "int16" if value.magnitude < 1 << 15 else "int32")


def float_element(values: Sequence[Value], floats: Element) -> Element:
    """The floats that these values are turned into: 16 bits can't hold every integer sum."""
    return floats if max(value.magnitude for value in values) <= _LARGEST_HALF else "float32"


def flat_view(layout: Layout) -> Layout | None:
    """The same bytes as one row, if flattening them moves nothing."""
    height, width, channels = layout.shape
    gapless = layout.slots == channels or height * width == 1
    if not gapless or layout != Layout.dense(layout.shape, layout.element, layout.offset):
        return None
    return Layout.dense((1, 1, height * width * channels), layout.element, layout.offset)


def with_halo_for(layout: Layout, readers: Sequence[Lowered]) -> Layout:
    """Give bits the halo that the convolutions which read them need, so that none repacks."""
    if layout.element != "bit":
        return layout
    paddings = [each.window.padding for each in readers if isinstance(each, Dot)]
    top, left, bottom, right = map(max, zip(NO_MARGINS, *paddings, strict=True))
    padded = replace(layout, halo=(top, left, bottom, right))
    # Each reader's padding is within the limit, but their union may not be; they then repack.
    return padded if padded.image_bytes <= 4 * MAX_ELEMENTS else layout


def operand_layout(dot: Dot, value: Value, held: Layout, device: str, precision: str) -> Layout:
    """The layout for a Dot's source: `held` itself if that will do."""
    floats = float_element([value], backend(device).floats[precision])
    wanted = backend(device).operand_layout(dot, value, floats)
    covered = all(have >= need for have, need in zip(held.halo, wanted.halo, strict=True))
    return held if covered and replace(held, halo=wanted.halo) == wanted else wanted
