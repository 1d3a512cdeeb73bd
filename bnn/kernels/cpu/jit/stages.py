"""The passes that transform a block in place: one for each stage, and softmax."""

import math
import operator
from typing import Any

from bnn.expressions import Expression, as_function
from bnn.kernels.cpu.arguments import ExpressionArguments, LevelsArguments, SoftmaxArguments
from bnn.kernels.cpu.jit import functions
from bnn.kernels.cpu.jit import primitives as simd
from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.elements import FLOAT, FLOATS, INTEGERS, cell, number_reader, place, reader
from bnn.kernels.cpu.jit.primitives import Tile, convert, full, load, store, view, where
from bnn.kernels.cpu.records import LANES, CacheBlock
from bnn.kernels.cpu.targets import Target

_PRIMITIVES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": simd.maximum,
    "minimum": simd.minimum,
    "prelu": inline(lambda x, slope: where(x > 0, x, x * slope)),
    "bit": inline(lambda x, k: convert("float32", convert("int32", x) >> convert("int32", k) & 1)),
    "sqrt": simd.sqrt,
    "round": simd.round_even,
    "exp": functions.exp,
    "log": functions.log,
    "tanh": functions.tanh,
    "erf": functions.erf,
}


def elementwise(
    target: Target, formula: Expression, rows: int, dtype: str, other: str, repeats: bool
) -> Kernel:
    """It takes a block of `dtype`, `rows` constants, and perhaps an input of element `other`.

    That input `repeats` if it has one channel for all of the block's.
    """
    read_one = number_reader(other or "float32")
    evaluate, read = inline(as_function(formula, _PRIMITIVES)), reader(other or "float32")
    held, column, has_other = Tile(dtype, LANES), Tile("int64", 1, max(rows, 1)), bool(other)

    def kernel(stage: ExpressionArguments, block: CacheBlock) -> None:
        for lane in range(0, block.channels, LANES):
            channel, count = block.channel + lane, block.channels - lane
            starts = stage.rows + 4 * channel + stage.row_bytes * simd.row_numbers(column)
            constants = load(FLOATS, starts) if rows else full(FLOATS, 0)
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                x = y = convert("float32", load(held, address))
                if repeats:
                    one = read_one(place(block, pixel), 0, stage.offset)
                    y = full(FLOATS, convert("float32", one))
                elif has_other:
                    y = convert("float32", read(place(block, pixel), channel, count, stage.offset))
                store(address, evaluate(x, y, constants, 0))

    return kernel


def levels(target: Target, dtype: str) -> Kernel:
    """Count the bounds that each number passes. A row of signs comes before the rows of bounds."""
    held = Tile(dtype, LANES)

    def kernel(stage: LevelsArguments, block: CacheBlock) -> None:
        for lane in range(0, block.channels, LANES):
            signs = stage.rows + 4 * (block.channel + lane)
            sign, bounds = load(FLOATS, signs), signs + stage.row_bytes
            for pixel in range(block.pixels):
                x = convert("float32", load(held, cell(block, pixel, lane))) * sign
                level = full(INTEGERS, stage.low)
                for row in range(stage.bound_count):
                    level += convert("int32", x >= load(FLOATS, bounds + row * stage.row_bytes))
                store(cell(block, pixel, lane), level)

    return kernel


@inline
def _clamped(x: Any, low: float, high: float) -> Any:
    """NaN becomes `low`."""
    x = where(x > low, x, low)
    return where(x < high, x, high)


def even_levels(target: Target, dtype: str) -> Kernel:
    """The same for evenly spaced bounds, where the level is the whole part of an estimate.

    The rows are the signs, the guess's origins and slopes, and the estimate's doubts. Bounds are
    looked up only where an estimate lies within its doubt of a whole number.
    """
    held, number, four = Tile(dtype, LANES), Tile(dtype), Tile("int64", 1, 4)

    @inline
    def look_up(stage: LevelsArguments, channel: int, address: int) -> None:
        line = load(FLOAT, stage.rows + 4 * channel + stage.row_bytes * simd.row_numbers(four))
        y = convert("float32", load(number, address)) * line[0]
        guess = convert("int32", _clamped((y - line[1]) * line[2], 0, stage.bound_count - 2))
        bound = stage.bounds + 4 * (channel * stage.bound_count + convert("int64", guess))
        passed = convert("int32", y >= load(FLOAT, bound))
        store(address, stage.low + guess + passed + convert("int32", y >= load(FLOAT, bound + 4)))

    def kernel(stage: LevelsArguments, block: CacheBlock) -> None:
        for lane in range(0, block.channels, LANES):
            channel = block.channel + lane
            line = load(FLOATS, stage.rows + 4 * channel + stage.row_bytes * simd.row_numbers(four))
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                y = convert("float32", load(held, address)) * line[0]
                estimate = _clamped((y - line[1]) * line[2] + 1.5, 0.5, stage.bound_count + 0.5)
                level = convert("int32", estimate)
                fraction = estimate - convert("float32", level)
                distance = where(fraction < 1 - fraction, fraction, 1 - fraction)
                if simd.scalar(view("uint32", line[3] >= distance)):
                    for each in range(min(LANES, block.channels - lane)):
                        look_up(stage, channel + each, address + 4 * each)
                else:
                    store(address, level + stage.low)

    return kernel


def softmax(target: Target) -> Kernel:
    """The block holds all of a pixel's channels."""

    def kernel(stage: SoftmaxArguments, block: CacheBlock) -> None:
        for pixel in range(block.pixels):
            cells = range(cell(block, pixel, 0), cell(block, pixel, block.channels), 4)
            largest, total = -math.inf, 0.0
            for address in cells:
                largest = max(largest, simd.scalar(load(FLOAT, address)))
            for address in cells:
                power = math.exp(simd.scalar(load(FLOAT, address)) - largest)
                total += power
                if not stage.log:
                    store(address, full(FLOAT, power))
            log_total, share = math.log(total), 1 / total
            for address in cells:
                x = simd.scalar(load(FLOAT, address))
                store(address, full(FLOAT, x - largest - log_total if stage.log else x * share))

    return kernel
