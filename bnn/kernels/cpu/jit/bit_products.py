"""The inner steps of a Dot on bits.

Each returns a tile of -2 times the number of bits in which a window and the weights differ. The
bias holds the rest of the dot product.
"""

from typing import Any

from bnn.kernels.cpu.arguments import (
    DotArguments,
    Span,
    TileWork,
)
from bnn.kernels.cpu.jit.compiler import inline
from bnn.kernels.cpu.jit.elements import BYTE, WORD
from bnn.kernels.cpu.jit.number_products import add_halves, in_parts
from bnn.kernels.cpu.jit.primitives import (
    Tile,
    convert,
    count_falls,
    entry,
    full,
    last_lane,
    load,
    load_some,
    look_up,
    popcount,
    record,
    shift_lanes,
    store,
    view,
)

TABLE, WORDS = Tile("uint8", 16), Tile("uint32", 16)


def _comparer(sums: Tile, masked: bool) -> Any:
    """A function that gives one word's differing bits. A mask leaves out other groups' channels."""
    size = 4 * sums.lanes * (1 + masked)

    def differing(windows: Any, work: TileWork, word: int) -> Any:
        row = work.weights + word * size
        bits = load(WORD, windows + entry(work.offsets, word)) ^ load(sums, row)
        return bits & load(sums, row + size // 2) if masked else bits

    return inline(differing)


def _word_counts(sums: Tile, masked: bool) -> Any:
    """XOR, count and add."""
    differing = _comparer(sums, masked)

    def products(windows: Any, work: TileWork) -> Any:
        counts = full(sums, 0)
        for word in range(work.start, work.stop):
            counts += popcount(differing(windows, work, word))
        return -2 * counts

    return products


@inline
def write_parities(window: int, dot: DotArguments, end: int) -> None:
    """Copy a window, with each word XORed with all before it. The last is repeated after it."""
    before = full(WORDS, 0)
    for index in range(dot.run_count):
        run = record(Span, dot.runs, index)
        words = load_some(WORDS, window + run.start, (run.stop - run.start) >> 2)
        words ^= shift_lanes(words, 1)
        words ^= shift_lanes(words, 2)
        words ^= shift_lanes(words, 4)
        words ^= shift_lanes(words, 8) ^ before
        store(end, words)
        before, end = last_lane(words), end + run.stop - run.start
    store(end, before)


def _parity_falls(sums: Tile) -> Any:
    """Five instructions for two words, where XOR, count and add take six.

    Down the words, the running parity of the differing bits flips once for each of them. Rises and
    falls alternate, so counting the falls is enough, and two words hold at most one. That parity
    is the window's own XOR the weights' own; both come ready-made, the weights' after a zero row.
    The bias makes up for a walk that starts further down, where the parity is not zero.
    """
    size = 4 * sums.lanes

    def two_words(windows: Any, row: int, falls: Any, parity: Any) -> Any:
        first, second = load(WORD, windows), load(WORD, windows + 4)
        weights = load(sums, row + size), load(sums, row + 2 * size)
        return count_falls(falls, parity, first, weights[0], second, weights[1])

    advance = inline(two_words)

    def products(windows: Any, work: TileWork) -> Any:
        word, row = work.start, work.weights + work.start * size
        falls, parity = full(sums, 0), full(sums, load(sums, row))
        while True:
            falls, parity = advance(windows + 4 * word, row, falls, parity)
            falls, parity = advance(windows + 4 * word + 8, row + 2 * size, falls, parity)
            word, row = word + 4, row + 4 * size
            if word >= work.stop:
                return -2 * (2 * falls + popcount(parity))

    return products


def _byte_counts(sums: Tile, masked: bool) -> Any:
    """XOR, count and add, for processors that count only within bytes. Those widen seldom."""
    octets, differing = Tile("uint8", 4 * sums.lanes, sums.rows), _comparer(sums, masked)

    def part(windows: Any, work: TileWork, start: int, stop: int) -> Any:
        counts = full(octets, 0)
        for word in range(start, stop):
            counts += popcount(view("uint8", differing(windows, work, word)))
        halves = view("uint16", counts)
        return -2 * add_halves((halves & 255) + (halves >> 8))

    return in_parts(part)


def _nibble_tables(sums: Tile) -> Any:
    """A byte of the window picks two tables of counts, and the weights' nibbles index them."""
    octets, size = sums.of("uint8"), sums.lanes

    def part(windows: Any, work: TileWork, start: int, stop: int) -> Any:
        counts = full(octets, 0)
        for byte in range(start, stop):
            octet = load(BYTE, windows + entry(work.offsets, byte))
            tables = work.tables + 32 * convert("int64", octet)
            row = work.weights + 2 * byte * size
            counts += look_up(load(TABLE, tables), load(octets, row))
            counts += look_up(load(TABLE, tables + 16), load(octets, row + size))
        return convert("uint16", counts)

    counts = inline(in_parts(part))
    return lambda windows, work: -2 * convert("int32", counts(windows, work))


INNER_STEPS = {
    "popcount": lambda sums: _word_counts(sums, masked=False),
    "masked popcount": lambda sums: _word_counts(sums, masked=True),
    "byte counts": lambda sums: _byte_counts(sums, masked=False),
    "masked byte counts": lambda sums: _byte_counts(sums, masked=True),
    "parity falls": _parity_falls,
    "nibble tables": _nibble_tables,
}
