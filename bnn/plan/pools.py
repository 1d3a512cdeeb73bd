"""A pool over a whole large image, in two launches, so that more threads share its sums."""

from dataclasses import replace

from bnn import operations as ops
from bnn.kernels.devices import backend
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.values import Window

_MOST_TAPS_AT_ONCE = 64


def by_columns(launch: Launch) -> tuple[Launch, Launch] | None:
    """One launch that pools each column, and one that pools their results.

    Integers are left whole, as a mean of means would round them twice.
    """
    pool, layout = launch.operation, launch.source.layout
    height, width, channels = layout.shape
    if not (isinstance(pool, ops.Pool) and backend(launch.placement.device).splits_pools):
        return None
    is_whole = pool.window.size == (height, width) and not any(pool.window.padding)
    is_large = min(height, width) > 1 and height * width > _MOST_TAPS_AT_ONCE
    if not (is_whole and is_large and layout.is_float):
        return None
    columns = Tensor.new(launch.placement.device, Layout.dense((1, width, channels), "float32"))
    down, across = (
        replace(launch, operation=ops.Pool(Window(size, is_global=True), pool.mean))
        for size in ((height, 1), (1, width))
    )
    return replace(down, value=columns), across.reading(columns)
