"""The window of an ONNX Conv or pool, with `auto_pad` and `ceil_mode` spelled out as padding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from bnn.errors import ModelError
from bnn.onnx.graph import Node
from bnn.packing import ceil_div
from bnn.values import Pair, Window


def window(node: Node, kernel: Sequence[int], sizes: Sequence[int]) -> Window:
    """The window over an input of these spatial sizes. A line counts as a picture one row high."""
    if len(sizes) not in (1, 2) or len(kernel) != len(sizes):
        raise ModelError(f"only 1-D and 2-D windows are supported, not {len(kernel)}-D")
    stride, dilation = (pair(node.get(name, ()), 1) for name in ("strides", "dilations"))
    plain = Window(pair(kernel, 1), stride, dilation=dilation)
    pads, mode = node.get("pads", ()), node.get("auto_pad", "NOTSET")
    before, after = pair(pads[: len(sizes)], 0), pair(pads[len(sizes) :], 0)
    if mode.startswith("SAME"):
        totals = [
            max(0, (ceil_div(size, stride[axis]) - 1) * stride[axis] + plain.reach(axis) - size)
            for axis, size in enumerate(pair(sizes, 1))
        ]
        less, more = pair([t // 2 for t in totals], 0), pair([t - t // 2 for t in totals], 0)
        before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    return replace(plain, padding=(*before, *after))


def with_overhang(node: Node, window: Window, sizes: Sequence[int]) -> Window:
    """Pad the bottom and the right for the last, partial windows that `ceil_mode` keeps."""
    if not node.get("ceil_mode"):
        return window
    after = []
    for axis, size in enumerate(pair(sizes, 1)):
        stride, end = window.stride[axis], size + window.padding[axis]
        last = ceil_div(end + window.padding[axis + 2] - window.reach(axis), stride) * stride
        if last >= end:  # a window may not start in the padding
            last -= stride
        after.append(max(window.padding[axis + 2], last + window.reach(axis) - end))
    return replace(window, padding=(*window.padding[:2], *pair(after, 0)))


def transposed(
    node: Node, kernel: Sequence[int], sizes: Sequence[int]
) -> tuple[Window, Pair, Pair]:
    """A ConvTranspose's window, and the start and the size of what it keeps of the full result."""
    mode, wanted = node.get("auto_pad", "NOTSET"), node.get("output_shape", ())[-len(sizes) :]
    plain = window(replace(node, attributes={**node.attributes, "auto_pad": ""}), kernel, sizes)
    stride, inputs = np.array(plain.stride), np.array(pair(sizes, 1))
    full = stride * (inputs - 1) + [plain.reach(0), plain.reach(1)]
    full += pair(node.get("output_padding", ()), 0)
    start, kept = np.array(plain.padding[:2]), full - plain.padding[:2] - plain.padding[2:]
    if wanted or mode.startswith("SAME"):
        kept = np.array(pair(wanted, 1)) if wanted else np.minimum(inputs * stride, full)
        start = ((full - kept).clip(0) + (mode != "SAME_UPPER")) // 2
    if kept.min() < 1:
        raise ModelError("its pads leave none of its result")
    return plain, pair(start, 0), pair(kept, 0)


def mirrored(node: Node) -> Node:
    """The node for an input whose rows and columns are exchanged."""
    attributes = dict(node.attributes)
    for name in {"kernel_shape", "strides", "dilations", "pads"} & attributes.keys():
        attributes[name] = [attributes[name][place ^ 1] for place in range(len(attributes[name]))]
    return replace(node, attributes=attributes)


def pair(numbers: Iterable[int], default: int) -> Pair:
    *_, down, across = default, default, *numbers
    return int(down), int(across)
