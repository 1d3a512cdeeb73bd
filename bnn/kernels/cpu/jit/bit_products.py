"""The inner steps of a Dot on bits.

Each returns a tile of -2 times the number of bits in which a window and the weights differ. The
bias holds the rest of the dot product.
"""

from typing import Any

from bnn.kernels.cpu.jit.elements import BYTE, WORD
from bnn.kernels.cpu.jit.number_products import add_halves
from bnn.kernels.cpu.jit.primitives import (
    Tile,
    convert,
    entry,
    full,
    load,
    look_up,
    popcount,
    view,
)
from bnn.kernels.cpu.records import TileWork

TABLE = Tile("uint8", 16)


def _word_counts(sums: Tile, masked: bool) -> Any:
    """XOR, count and add. A mask leaves out the channels of other groups."""
    size = 4 * sums.lanes * (1 + masked)

    def products(windows: Any, work: TileWork) -> Any:
        counts = full(sums, 0)
        for word in range(work.start, work.stop):
            row = work.weights + word * size
            differing = load(WORD, windows + entry(work.offsets, word)) ^ load(sums, row)
            if masked:
                differing &= load(sums, row + size // 2)
            counts += popcount(differing)
        return -2 * counts

    return products


def _byte_counts(sums: Tile, masked: bool) -> Any:
    """The same for processors that count only within bytes, which are then widened seldom."""
    octets, size = Tile("uint8", 4 * sums.lanes, sums.rows), 4 * sums.lanes * (1 + masked)

    def products(windows: Any, work: TileWork) -> Any:
        total = full(sums, 0)
        for start in range(work.start, work.stop, 31):
            counts = full(octets, 0)
            for word in range(start, min(start + 31, work.stop)):
                row = work.weights + word * size
                differing = load(WORD, windows + entry(work.offsets, word)) ^ load(sums, row)
                if masked:
                    differing &= load(sums, row + size // 2)
                counts += popcount(view("uint8", differing))
            halves = view("uint16", counts)
            total += add_halves((halves & 255) + (halves >> 8))
        return -2 * total

    return products


def _nibble_tables(sums: Tile) -> Any:
    """A byte of the window picks two tables of counts, and the weights' nibbles index them."""
    octets, size = sums.of("uint8"), sums.lanes

    def products(windows: Any, work: TileWork) -> Any:
        total = full(sums, 0)
        for start in range(work.start, work.stop, 31):
            counts = full(octets, 0)
            for byte in range(start, min(start + 31, work.stop)):
                tables = work.tables + 32 * convert(
                    "int64", load(BYTE, windows + entry(work.offsets, byte))
                )
                row = work.weights + 2 * byte * size
                counts += look_up(load(TABLE, tables), load(octets, row))
                counts += look_up(load(TABLE, tables + 16), load(octets, row + size))
            total += convert("int32", counts)
        return -2 * total

    return products


INNER_STEPS = {
    "popcount": lambda sums: _word_counts(sums, masked=False),
    "masked popcount": lambda sums: _word_counts(sums, masked=True),
    "byte counts": lambda sums: _byte_counts(sums, masked=False),
    "masked byte counts": lambda sums: _byte_counts(sums, masked=True),
    "nibble tables": _nibble_tables,
}
