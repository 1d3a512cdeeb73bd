"""Dot products on the ordinary cores, a word at a time: popcount for bits, else multiply-add."""

import math

from bnn.kernels.cuda.elements import load_octet
from bnn.kernels.cuda.ptx import (
    DeviceFunction,
    Registers,
    advance,
    as_float,
    device_function,
    divide,
    dot_bytes,
    float32,
    fused_multiply_add,
    high_half,
    int32,
    loader,
    low_half,
    popcount,
    registers,
    unrolled,
)
from bnn.kernels.cuda.specs import OCTET, Arguments, DirectDot, Epilogue
from bnn.kernels.cuda.windows import class_finder, window_finder

_load_word = loader(4)
_LOADS_IN_FLIGHT = 8
_LONGEST_UNROLLED_ROW = 24  # words


@device_function
def _count_differences(total: int, word: int, weights: int, mask: int) -> int:
    return int32(total + popcount((word ^ weights) & mask))


@device_function
def _multiply_bytes(total: int, word: int, weights: int, mask: int) -> int:
    return dot_bytes(word, weights, total)


@device_function
def _multiply_integers(total: int, word: int, weights: int, mask: int) -> int:
    return int32(total + word * weights)


@device_function
def _multiply_halves(total: float, word: int, weights: int, mask: int) -> float:
    total = fused_multiply_add(low_half(word), low_half(weights), total)
    return fused_multiply_add(high_half(word), high_half(weights), total)


@device_function
def _multiply_floats(total: float, word: int, weights: int, mask: int) -> float:
    return fused_multiply_add(as_float(word), as_float(weights), total)


_ARITHMETIC = {
    "bit": _count_differences,
    "uint8": _multiply_bytes,
    "int32": _multiply_integers,
    "float16": _multiply_halves,
    "float32": _multiply_floats,
}


def dot(spec: DirectDot, epilogue: Epilogue, together: int) -> DeviceFunction:
    """An octet's pooled sums, for one window of neighbouring images."""
    product = spec.product
    find, classify, add_window = (
        window_finder(product),
        class_finder(product),
        _adder(spec, epilogue, together),
    )
    pool_rows, pool_columns = product.pool
    kind, size = float32 if epilogue.is_float else int32, together * OCTET
    unit = -2 if product.element == "bit" else 1
    bias_table, row_bytes = spec.bias, epilogue.row_bytes

    @device_function
    def compute(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        totals, bias = registers(size, kind), registers(OCTET, kind)
        for member in range(pool_rows * pool_columns):
            row, column = divide(member, pool_columns)
            y, x = places[0, 1] * pool_rows + row, places[0, 2] * pool_columns + column
            for at in unrolled(size):
                totals[at] = 0
            add_window(call, totals, find(places[0, 0], y, x), channel)
            load_octet(
                bias, advance(call.tables, classify(y, x) * row_bytes + 4 * channel) + bias_table
            )
            for at in unrolled(size):
                total = kind(kind(unit) * totals[at] + bias[at % OCTET])
                numbers[at] = max(numbers[at], total) if member else total

    return compute


def _adder(spec: DirectDot, epilogue: Epilogue, together: int) -> DeviceFunction:
    """The weights are a row of channels for each word; grouped bits add a row of masks."""
    walk, arithmetic = spec.product.walk, _ARITHMETIC[spec.product.element]
    rows, columns, row_step, column_step = walk.rows, walk.columns, walk.row_step, walk.column_step
    depth, weights_table, starts_table = spec.depth, spec.weights, spec.starts or 0
    is_grouped, image_bytes, row_bytes = spec.starts is not None, 4 * walk.image, epilogue.row_bytes
    is_masked = is_grouped and spec.product.element == "bit"
    vector = 1 if is_grouped else math.gcd(depth, 4)
    # A lone image leaves registers free, and many loads in flight hide each other's waits.
    run = math.gcd(depth // vector, _LOADS_IN_FLIGHT) if together == 1 else 1
    load, word_count = loader(4 * vector), together * vector * run
    along_row = unrolled if columns * depth <= _LONGEST_UNROLLED_ROW else range

    @device_function
    def add_window(call: Arguments, totals: Registers, window: int, channel: int) -> None:
        words = registers(word_count, int32)
        weights, masks = registers(OCTET, int32), registers(OCTET, int32)
        if is_grouped:
            _load_word(words, 0, call.tables + starts_table + 4 * channel)
            window += 4 * words[0]
        table = call.tables + weights_table + 4 * channel
        for row in range(rows):
            start = advance(call.source, window + 4 * row * row_step)
            for column in along_row(columns):
                for part in along_row(depth // (vector * run)):
                    address = start + 4 * (column * column_step + part * vector * run)
                    for each in unrolled(together * run):
                        further = each // run * image_bytes + each % run * 4 * vector
                        load(words, each * vector, address + further)
                    for word in unrolled(vector * run):
                        load_octet(weights, table)
                        table += row_bytes
                        if is_masked:
                            load_octet(masks, table)
                            table += row_bytes
                        for at in unrolled(together * OCTET):
                            seen, index = words[at // OCTET * vector * run + word], at % OCTET
                            mask = masks[index] if is_masked else int32(-1)
                            totals[at] = arithmetic(totals[at], seen, weights[index], mask)

    return add_window
