"""The pass that fills a block with a convolution's sums.

A tile has a row for each of a few windows and a lane for each of a few output channels. Each word
of a window is broadcast along its row, and meets a row of weights. Only that microkernel depends on
the element and the processor: `bit_products` and `number_products` have the choices.
"""

import numpy as np

from bnn.kernels.cpu.arguments import DotArguments, Span, TileWork
from bnn.kernels.cpu.jit import bit_products, number_products
from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.copies import COPIES
from bnn.kernels.cpu.jit.elements import cell
from bnn.kernels.cpu.jit.primitives import (
    Tile,
    convert,
    entry,
    full,
    load,
    maximum,
    record,
    row_numbers,
    store,
    where,
)
from bnn.kernels.cpu.records import Block
from bnn.kernels.cpu.targets import Target

ADDRESS = Tile("int64")
_MICROKERNELS = bit_products.MICROKERNELS | number_products.MICROKERNELS


def dot(target: Target, arithmetic: str, rows: int, lanes: int, borders: bool) -> Kernel:
    """Without `borders`, every window has the same bias and reads all its words."""
    held = "float32" if arithmetic.startswith("float") else "int32"
    # Narrow sums stay so through a pool, unless each window has a bias of its own.
    sums = Tile("int16" if arithmetic == "pixel tables" else held, lanes, rows)
    wide, column = sums.of(held), Tile("int64", 1, rows)
    pooled = wide if borders else sums
    lowest = -np.inf if held == "float32" else np.iinfo(pooled.dtype).min
    in_registers = pooled.itemsize * lanes * rows <= 16 * target.register_bytes
    products = inline(_MICROKERNELS[arithmetic](sums))
    write_copy, growth = COPIES.get(arithmetic, (None, 1))

    def kernel(dot: DotArguments, block: Block) -> None:
        data = block.data
        if write_copy is not None:
            write_copy(dot, block)
            data = block.scratch - growth * entry(block.places, 0)
        for lane in range(0, block.channels, lanes):
            group = (block.channel + lane) // lanes
            weights = dot.weights + group * dot.weight_bytes
            offsets = dot.offsets + group * dot.words * 8
            biases = dot.biases + 4 * (block.channel + lane)
            for first in range(0, block.pixels, rows):
                # Rows past the block's end repeat its last pixel, and so read nothing new.
                pixels = first + row_numbers(column)
                pixels = where(pixels < block.pixels, pixels, block.pixels - 1)
                corners = data + growth * load(ADDRESS, block.places + 8 * pixels)
                cells = cell(block, first, lane) + block.row * row_numbers(column)
                largest = full(pooled, lowest)
                for member in range(dot.members):
                    index = member * dot.member_stride + block.position + first
                    start, stop = record(Span, dot.spans, index) if borders else Span(0, dot.words)
                    work = TileWork(start, stop, offsets, weights, dot.words_at_once, dot.tables)
                    total = products(corners + entry(dot.member_offsets, member), work)
                    if borders:
                        classes = dot.bias_offsets + 8 * (index + row_numbers(column))
                        value = convert(held, total) + load(wide, biases + load(ADDRESS, classes))
                    elif in_registers:
                        value = total
                    else:
                        value = convert(held, total) + load(wide, biases)
                    if in_registers:
                        largest = maximum(largest, value)
                    elif member:
                        store(cells, maximum(load(wide, cells), value))
                    else:
                        store(cells, value)
                if in_registers:
                    result = convert(held, largest)
                    store(cells, result if borders else result + load(wide, biases))

    return kernel
