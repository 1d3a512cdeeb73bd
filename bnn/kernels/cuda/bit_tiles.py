"""Products of two computed matrices of bits, by one warp: 16 rows by a tile of 32 columns.

Lane 4g + q holds word q of a slice of rows g and g + 8, and gets octet q of their sums. A tile
lies in shared memory as four words for each lane, which `tile_column` explains.
"""

from bnn.kernels.cuda.hardware import Engine
from bnn.kernels.cuda.ptx import (
    device_function,
    divide,
    exchanger,
    int32,
    loader,
    mma,
    popcount,
    registers,
    thread_index,
    turing_mma,
    unrolled,
)
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.specs import OCTET, WARP
from bnn.operations import MatMul

TILE_SUMS = 2 * OCTET  # of one thread
_exchange, _load_words = exchanger(WARP), loader(16, shared=True)


@device_function
def own_lane() -> int:
    return divide(thread_index()[0], WARP)[1]


@device_function
def tile_column(lane: int, word: int) -> int:
    """The column to which one of a lane's four words belongs. It is word q of that column."""
    return (lane & 24) + 2 * word + (lane >> 2 & 1)


@device_function
def tile_offset(column: int, quad: int) -> int:
    """The other way round: the byte at which a column's word `quad` lies."""
    return 16 * ((column & 24) + 4 * (column & 1) + quad) + 2 * (column & 6)


@device_function
def sum_index(each: int) -> int:
    """Where a tile's sums hold number `each` of [2 rows, 8 columns]."""
    return 2 * (each & 6) + 2 * (each >> 3) + (each & 1)


@device_function
def transposed(word: int) -> int:
    """Bit j of lane i's word becomes bit i of lane j's."""
    low = 0xFFFF
    for turn in unrolled(5):
        distance = 16 >> turn
        other = _exchange(word, distance)
        if own_lane() & distance:
            word = int32(word & ~low | other >> distance & low)
        else:
            word = int32(word & low | other << distance & ~low)
        low ^= low << (distance >> 1)
    return word


def tile_multiplier(
    product: MatMul, engine: Engine | None
) -> tuple[DeviceFunction, DeviceFunction]:
    """`multiply(sums, at, upper, lower, tile)` adds the count of `MatMul.bit_terms` to sums[at:].

    `count_ones(ones, upper, lower)` adds the rows' own set bits to ones[0] and ones[2], if those
    matter. Bits beyond the depth must be clear, in the rows and in the tile.
    """
    add_counts = _bit_mma(engine)
    by_and, needs_ones = product.unsigned[0], product.bit_terms[1] != 0

    @device_function
    def multiply(sums: Registers, at: int, upper: int, lower: int, tile: int) -> None:
        words = registers(4, int32)
        _load_words(words, 0, tile + 16 * own_lane())
        for each in unrolled(4):
            if by_and:
                add_counts(sums, at + 4 * each, upper, lower, 0, 0, words[each], 0)
            else:  # a ^ b is a & ~b, or ~a & b
                word = words[each]
                add_counts(sums, at + 4 * each, upper, lower, ~upper, ~lower, ~word, word)

    @device_function
    def count_ones(ones: Registers, upper: int, lower: int) -> None:
        if needs_ones:
            add_counts(ones, 0, upper, lower, 0, 0, -1, 0)

    return multiply, count_ones


def _bit_mma(engine: Engine | None) -> DeviceFunction:
    """`mma("bit")`, or what does the same on cards that lack it."""
    if engine in (None, "mma"):
        return mma("bit") if engine else _by_popcounts
    multiply = (turing_mma if engine == "turing" else mma)("unsigned")

    @device_function
    def by_bytes(
        sums: Registers, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int
    ) -> None:
        for bit in unrolled(OCTET):
            c0, c1, c2, c3 = _bytes(a0, bit), _bytes(a1, bit), _bytes(a2, bit), _bytes(a3, bit)
            multiply(sums, at, c0, c1, c2, c3, _bytes(b0, bit), _bytes(b1, bit))

    return by_bytes


@device_function
def _bytes(word: int, bit: int) -> int:
    return int32(word) >> bit & 0x01010101


@device_function
def _by_popcounts(
    sums: Registers, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int
) -> None:
    lane = own_lane()
    for turn in unrolled(4):
        upper, lower = _exchange(a0, turn), _exchange(a1, turn)
        later_upper, later_lower = _exchange(a2, turn), _exchange(a3, turn)
        for odd in unrolled(2):
            distance = lane ^ 8 * (lane & 3) + 4 * odd + (lane & 3 ^ turn)
            word, later = _exchange(b0, distance), _exchange(b1, distance)
            sums[at + odd] += popcount(upper & word) + popcount(later_upper & later)
            sums[at + 2 + odd] += popcount(lower & word) + popcount(later_lower & later)
