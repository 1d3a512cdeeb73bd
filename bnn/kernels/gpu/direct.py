"""Dot products on the ordinary cores, a word at a time: popcount for bits, else multiply-add."""

import math

from bnn.kernels.gpu.elements import load_octet, load_quad, reader
from bnn.kernels.gpu.primitives import (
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
    majority,
    popcount,
    registers,
    unrolled,
)
from bnn.kernels.gpu.specs import OCTET, Arguments, DirectDot, Epilogue
from bnn.kernels.gpu.windows import class_finder, window_finder
from bnn.packing import ceil_div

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
        (_depthwise_adder if spec.depthwise else _adder)(spec, epilogue, together),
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
    """Walk over a window, loading a few words of each image at a time."""
    walk, depth, starts_table = spec.product.walk, spec.depth, spec.starts or 0
    rows, row_step, column_step = walk.rows, walk.row_step, walk.column_step
    columns = 1 if depth > walk.depth else walk.columns
    is_grouped, image_bytes, weights_table = spec.starts is not None, 4 * walk.image, spec.weights
    vector = 1 if is_grouped else math.gcd(walk.depth, 4)
    # A lone image leaves registers free, and many loads in flight hide each other's waits.
    run = math.gcd(depth // vector, _LOADS_IN_FLIGHT) if together == 1 else 1
    run = max(run, 2) if spec.in_pairs and vector == 1 else run
    held, in_pairs, size = vector * run, spec.in_pairs, together * OCTET
    load, word_count, parts = loader(4 * vector), together * held, ceil_div(depth, held)
    along_row = unrolled if columns * depth <= _LONGEST_UNROLLED_ROW else range
    saves_carries = in_pairs and held % 4 == 0
    add_words = (
        _pair_adder(epilogue, together, held, saves_carries)
        if in_pairs
        else _word_adder(spec, epilogue, together, held)
    )
    is_ragged, leftover_count = depth % held != 0, together + size

    @device_function
    def add_window(call: Arguments, totals: Registers, window: int, channel: int) -> None:
        words, leftovers = registers(word_count, int32), registers(leftover_count, int32)
        for at in unrolled(leftover_count):
            leftovers[at] = 0
        if is_grouped:
            _load_word(words, 0, call.tables + starts_table + 4 * channel)
            window += 4 * words[0]
        table = call.tables + weights_table + 4 * channel
        for row in range(rows):
            start = advance(call.source, window + 4 * row * row_step)
            for column in along_row(columns):
                for part in along_row(parts):
                    address = start + 4 * (column * column_step + part * held)
                    for each in unrolled(together * run):
                        further = each // run * image_bytes + each % run * 4 * vector
                        if is_ragged and int32(part * held + each % run) == depth:
                            words[each] = 0
                        else:
                            load(words, each * vector, address + further)
                    table = add_words(totals, leftovers, words, table)
        if in_pairs:
            for at in unrolled(size):
                if saves_carries:
                    totals[at] = 2 * totals[at] + popcount(leftovers[together + at])
                totals[at] = 2 * totals[at] + leftovers[at // OCTET]

    return add_window


def _depthwise_adder(spec: DirectDot, epilogue: Epilogue, together: int) -> DeviceFunction:
    """The weights are a row of channels for each tap."""
    assert spec.depthwise
    walk, read, row_bytes = spec.product.walk, reader(spec.depthwise), epilogue.row_bytes
    rows, columns, row_step, column_step = walk.rows, walk.columns, walk.row_step, walk.column_step
    image_bytes, weights_table = 4 * walk.image, spec.weights
    along_row = unrolled if columns <= _LOADS_IN_FLIGHT else range

    @device_function
    def add_window(call: Arguments, totals: Registers, window: int, channel: int) -> None:
        seen, weights = registers(OCTET, float32), registers(OCTET, float32)
        table = call.tables + weights_table + 4 * channel
        for row in range(rows):
            for column in along_row(columns):
                load_octet(weights, table)
                table += row_bytes
                tap = advance(call.source, window + 4 * row * row_step) + 4 * column * column_step
                for at in unrolled(together * OCTET):
                    index = at % OCTET
                    if index == 0:
                        read(seen, 0, tap + at // OCTET * image_bytes, 0, 0, 0, channel)
                    totals[at] = fused_multiply_add(seen[index], weights[index], totals[at])

    return add_window


def _word_adder(spec: DirectDot, epilogue: Epilogue, together: int, held: int) -> DeviceFunction:
    """The weights are a row of channels for each word; grouped bits add a row of masks."""
    arithmetic, row_bytes = _ARITHMETIC[spec.product.element], epilogue.row_bytes
    is_masked = spec.product.element == "bit"

    @device_function
    def add_words(totals: Registers, leftovers: Registers, words: Registers, table: int) -> int:
        weights, masks = registers(OCTET, int32), registers(OCTET, int32)
        for word in unrolled(held):
            load_octet(weights, table)
            table += row_bytes
            if is_masked:
                load_octet(masks, table)
                table += row_bytes
            for at in unrolled(together * OCTET):
                seen, index = words[at // OCTET * held + word], at % OCTET
                totals[at] = arithmetic(totals[at], seen, weights[index], masks[index])
        return table

    return add_words


def _pair_adder(
    epilogue: Epilogue, together: int, held: int, saves_carries: bool
) -> DeviceFunction:
    """Counting bits is a GPU's slowest instruction here, so this counts once for two words or four.

    With A = a1 ^ a2 and W = w1 ^ w2, the bits in which two words differ from their weights number

        2 * popcount(majority(a1 ^ w1, W, ~A)) + popcount(A) - popcount(W)

    as `cpu.jit.bit_products` derives. The weights are a row of w1 and a row of W, and the bias has
    the count of W. The first `leftovers` add up each image's count of A. With `saves_carries`, a
    full adder joins two majorities with a leftover of their channel, and only its carry is counted.
    """
    row_bytes, pairs = epilogue.row_bytes, 2 if saves_carries else 1
    weight_count = 2 * pairs * OCTET

    @device_function
    def add_pairs(totals: Registers, leftovers: Registers, words: Registers, table: int) -> int:
        weights, found = registers(weight_count, int32), registers(2, int32)
        for group in unrolled(held // (2 * pairs)):
            for quad in unrolled(4 * pairs):
                load_quad(weights, 4 * quad, table + quad // 2 * row_bytes + quad % 2 * 16)
            table += 2 * pairs * row_bytes
            for at in unrolled(together * OCTET):
                place, index = at // OCTET, at % OCTET
                for pair in unrolled(pairs):
                    word, row = place * held + 2 * (group * pairs + pair), 2 * pair * OCTET + index
                    parity = words[word] ^ words[word + 1]
                    if index == 0:
                        leftovers[place] += popcount(parity)
                    found[pair] = majority(
                        words[word] ^ weights[row], weights[row + OCTET], ~parity
                    )
                if saves_carries:
                    leftover = leftovers[together + at]
                    totals[at] += popcount(majority(leftover, found[0], found[1]))
                    leftovers[together + at] = leftover ^ found[0] ^ found[1]
                else:
                    totals[at] += popcount(found[0])
        return table

    return add_pairs
