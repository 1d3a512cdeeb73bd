"""The pass that fills a block with the maximum or the mean of each window."""

import operator

import numpy as np

from bnn.kernels.cpu.arguments import PoolArguments, PoolWindow
from bnn.kernels.cpu.jit.compiler import Kernel
from bnn.kernels.cpu.jit.elements import cell, held_as, place, reader
from bnn.kernels.cpu.jit.primitives import Tile, convert, full, maximum, record, store
from bnn.kernels.cpu.records import LANES, CacheBlock
from bnn.kernels.cpu.targets import Target


def pool(target: Target, element: str, kind: str) -> Kernel:
    """`kind` is "mean", "max", or "or": the maximum of bits, a word at a time."""
    read, is_mean = reader(element), kind == "mean"
    # A float32 sum would lose digits over a large image.
    dtype = "float64" if is_mean else held_as(element)
    totals = Tile(dtype, LANES)
    combine = {"mean": operator.add, "max": maximum, "or": operator.or_}[kind]
    start = 0 if kind != "max" else -np.inf if element == "float32" else np.iinfo(np.int32).min

    def kernel(pool: PoolArguments, block: CacheBlock) -> None:
        for pixel in range(block.pixels):
            window = record(PoolWindow, pool.windows, block.position + pixel)
            corner = place(block, pixel)
            for lane in range(0, block.channels, LANES):
                channel, count = block.channel + lane, block.channels - lane
                total = full(totals, start)
                for row in range(window.rows):
                    for column in range(window.columns):
                        tap = corner + row * pool.row_step + column * pool.column_step
                        numbers = read(tap, channel, count, pool.offset)
                        total = combine(total, convert(dtype, numbers))
                if is_mean:
                    store(cell(block, pixel, lane), convert("float32", total / window.divisor))
                else:
                    store(cell(block, pixel, lane), total)

    return kernel
