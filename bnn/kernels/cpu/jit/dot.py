"""The pass that fills a block with a convolution's sums.

A tile has a row for each of a few windows and a lane for each of a few output channels. Each word
of a window is broadcast along its row, and meets a row of weights. Only that inner step depends on
the element and the processor.
"""

from typing import Any

from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.elements import BYTE, WORD, cell
from bnn.kernels.cpu.jit.primitives import (
    Tile,
    add_byte_products,
    byte_pair_products,
    convert,
    entry,
    full,
    load,
    look_up,
    maximum,
    multiply_add,
    popcount,
    row_numbers,
    store,
    ternary_logic,
    view,
    where,
)
from bnn.kernels.cpu.records import Block, DotArguments
from bnn.kernels.cpu.targets import Target

ADDRESS, NIBBLE_TABLE = Tile("int64"), Tile("uint8", 16)
XOR = 0b10010110
# The carry of p + x + y, given p ^ x, then p, then p ^ x ^ y: p where x agrees with it, else y.
CARRY = 0b01011100


def dot(target: Target, arithmetic: str, rows: int, lanes: int) -> Kernel:
    sums = Tile("float32" if arithmetic.startswith("float") else "int32", lanes, rows)
    column = Tile("int64", 1, rows)
    add_window = inline(_ARITHMETIC[arithmetic](sums))

    def kernel(dot: DotArguments, block: Block) -> None:
        for lane in range(0, block.channels, lanes):
            group = (block.channel + lane) // lanes
            weights = dot.weights + group * dot.weight_bytes
            offsets = dot.offsets + group * dot.words * 8
            biases = dot.biases + 4 * (block.channel + lane)
            for first in range(0, block.pixels, rows):
                # Rows past the block's end repeat its last pixel, and so read nothing new.
                pixels = first + row_numbers(column)
                pixels = where(pixels < block.pixels, pixels, block.pixels - 1)
                corners = block.data + load(ADDRESS, block.places + 8 * pixels)
                classes = dot.bias_offsets + 8 * dot.members * (block.position + pixels)
                cells = cell(block, first, lane) + block.row * row_numbers(column)
                for member in range(dot.members):
                    windows = corners + entry(dot.member_offsets, member)
                    bias = biases + load(ADDRESS, classes + 8 * member)
                    total = add_window(bias, windows, offsets, weights, dot)
                    if member:
                        total = maximum(total, load(sums, cells))
                    store(cells, total)

    return kernel


# For bits, a window's sum is its bias less twice the number of bits that differ from the weights.


def _parity_chain(sums: Tile) -> Any:
    """Count only the carries out of a running parity: five instructions for two words, not six."""
    size = 4 * sums.lanes

    def add_window(bias: Any, windows: Any, offsets: int, weights: int, dot: DotArguments) -> Any:
        carries, parity = full(sums, 0), full(sums, 0)
        if dot.words & 1:
            parity = load(WORD, windows + entry(offsets, 0)) ^ load(sums, weights)
        for word in range(dot.words & 1, dot.words, 2):
            row = weights + word * size
            first = load(WORD, windows + entry(offsets, word))
            second = load(WORD, windows + entry(offsets, word + 1))
            middle = ternary_logic(XOR, parity, first, load(sums, row))
            after = ternary_logic(XOR, middle, second, load(sums, row + size))
            carries += popcount(ternary_logic(CARRY, middle, parity, after))
            parity = after
        return load(sums, bias) - 2 * (2 * carries + popcount(parity))

    return add_window


def _nibble_tables(sums: Tile) -> Any:
    """A byte of the window picks two tables of differences, and the weights' nibbles index them."""
    octets, size = sums.of("uint8"), sums.lanes

    def add_window(bias: Any, windows: Any, offsets: int, weights: int, dot: DotArguments) -> Any:
        differing = full(sums, 0)
        for start in range(0, dot.words, dot.words_at_once):
            counts = full(octets, 0)
            for word in range(start, min(start + dot.words_at_once, dot.words)):
                for byte in range(4):
                    octet = load(BYTE, windows + (entry(offsets, word) + byte))
                    tables = dot.tables + 32 * convert("int64", octet)
                    row = weights + (8 * word + 2 * byte) * size
                    counts += look_up(load(NIBBLE_TABLE, tables), load(octets, row))
                    counts += look_up(load(NIBBLE_TABLE, tables + 16), load(octets, row + size))
            differing += convert("int32", counts)
        return load(sums, bias) - 2 * differing

    return add_window


def _byte_counts(sums: Tile, masked: bool) -> Any:
    """Count in bytes, as any processor can. A mask leaves out the channels of other groups."""
    octets, size = Tile("uint8", 4 * sums.lanes, sums.rows), 4 * sums.lanes * (1 + masked)

    def add_window(bias: Any, windows: Any, offsets: int, weights: int, dot: DotArguments) -> Any:
        total = load(sums, bias)
        for start in range(0, dot.words, dot.words_at_once):
            counts = full(octets, 0)
            for word in range(start, min(start + dot.words_at_once, dot.words)):
                row = weights + word * size
                differing = load(WORD, windows + entry(offsets, word)) ^ load(sums, row)
                if masked:
                    differing &= load(sums, row + size // 2)
                counts += popcount(view("uint8", differing))
            halves = view("uint16", counts)
            total -= 2 * _add_halves((halves & 255) + (halves >> 8))
        return total

    return add_window


@inline
def _add_halves(halves: Any) -> Any:
    """Each word's two int16 halves, added up."""
    words = view("int32", halves)
    return (words << 16 >> 16) + (words >> 16)


@inline
def _portable_pair_products(unsigned: Any, signed: Any) -> Any:
    a, b = view("int16", unsigned), view("int16", signed)
    return (a & 255) * (b << 8 >> 8) + (a >> 8 & 255) * (b >> 8)


def _byte_pairs(sums: Tile, pair_products: Any) -> Any:
    """Multiply bytes two at a time, and add up in 16 bits for as long as that is safe."""
    halves, size = Tile("int16", 2 * sums.lanes, sums.rows), 4 * sums.lanes

    def add_window(bias: Any, windows: Any, offsets: int, weights: int, dot: DotArguments) -> Any:
        total = load(sums, bias)
        for start in range(0, dot.words, dot.words_at_once):
            pairs = full(halves, 0)
            for word in range(start, min(start + dot.words_at_once, dot.words)):
                pixels = full(sums, load(WORD, windows + entry(offsets, word)))
                pairs += pair_products(pixels, load(sums, weights + word * size))
            total += _add_halves(pairs)
        return total

    return add_window


@inline
def _add_byte_products(pixels: Any, weights: Any, total: Any) -> Any:
    return add_byte_products(total, pixels, weights)


def _products(sums: Tile, accumulate: Any, depthwise: bool = False) -> Any:
    """One instruction for each word. In a depthwise layer, each lane reads its own channel."""
    inputs, size = sums if depthwise else Tile(sums.dtype), 4 * sums.lanes

    def add_window(bias: Any, windows: Any, offsets: int, weights: int, dot: DotArguments) -> Any:
        total = load(sums, bias)
        for word in range(dot.words):
            row = load(sums, weights + word * size)
            total = accumulate(load(inputs, windows + entry(offsets, word)), row, total)
        return total

    return add_window


_ARITHMETIC = {
    "parity": _parity_chain,
    "nibbles": _nibble_tables,
    "popcount": lambda sums: _byte_counts(sums, masked=False),
    "masked": lambda sums: _byte_counts(sums, masked=True),
    "vnni": lambda sums: _products(sums, _add_byte_products),
    "byte pairs": lambda sums: _byte_pairs(sums, byte_pair_products),
    "bytes": lambda sums: _byte_pairs(sums, _portable_pair_products),
    "int32": lambda sums: _products(sums, multiply_add),
    "float": lambda sums: _products(sums, multiply_add),
    "float depthwise": lambda sums: _products(sums, multiply_add, depthwise=True),
}
