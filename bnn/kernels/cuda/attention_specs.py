"""The attention kernel as plain data: its spec, its tables and its grid."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bnn.expressions import Expression, Operand, Row, with_leaves
from bnn.kernels.cuda.hardware import Engine, Hardware
from bnn.kernels.gpu.choice import Grid
from bnn.kernels.gpu.specs import BLOCK_THREADS, WARP, Epilogue
from bnn.kernels.gpu.tables import make_epilogue
from bnn.kernels.launch import Launch
from bnn.kernels.layout import Layout
from bnn.operations import Attention, MatMul
from bnn.packing import ceil_div, pad_axis

SLICE = 128  # the bits of depth that one instruction takes: a word from each thread of a quad
TILE = 32  # the columns that a warp multiplies at once: an octet for each thread of a quad
TILE_BYTES = SLICE * TILE // 8
WARP_ROWS = 16
_LARGEST_EXPONENT = 64  # 2**x is then far from overflow, and x is good to 17 bits after the point
_SCHEDULERS = 4  # of a multiprocessor


class Bias(NamedTuple):
    """A constant that differs within a head. Its table is [pixels or 1, heads, tiles of keys]."""

    constant: int
    table: int
    pixel_bytes: int


@dataclass(frozen=True)
class AttentionKernel:
    """The keys and the values are the first two of the epilogue's `others`.

    For each head, `table` has the highest logit that fails, a word to flip the bits by, and then
    `constants` for the `logit`. With no `logit`, the one constant is the exponent of 2 that each
    counted bit adds to a softmax's term.
    """

    queries: Layout
    scores: MatMul
    mixing: MatMul
    logit: Expression | None
    softmax: bool
    table: int
    constants: int
    biases: tuple[Bias, ...]
    epilogue: Epilogue
    engine: Engine | None  # None without tensor cores

    @property
    def rows(self) -> int:
        """The queries of one head of one window."""
        return math.prod(self.queries.shape[:2]) // self.scores.batches

    @property
    def width(self) -> int:
        """A head's channels in the result."""
        return self.epilogue.shape[2] // self.mixing.groups

    @property
    def depth_slices(self) -> int:
        return ceil_div(self.scores.depth, SLICE)

    @property
    def key_slices(self) -> int:
        return ceil_div(self.mixing.depth, SLICE)

    @property
    def key_bytes(self) -> int:
        """Shared memory holds tiles of keys [tile, depth slice], then of values [slice, tile]."""
        return self.key_slices * SLICE // TILE * self.depth_slices * TILE_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.key_bytes + self.key_slices * ceil_div(self.width, TILE) * TILE_BYTES


def make_attention(launch: Launch, hardware: Hardware) -> tuple[AttentionKernel, np.ndarray]:
    """The kernel's spec, and the tables that it reads."""
    attention, (epilogue, tables) = launch.operation, make_epilogue(launch)
    assert isinstance(attention, Attention)
    heads, keys = attention.scores.groups, attention.mixing.depth
    constants: list[np.ndarray] = []
    biases: list[Bias] = []

    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return leaf
        each = np.broadcast_to(leaf, (len(leaf), heads * keys)).reshape(-1, heads, keys)
        if (each != each[:1, :, :1]).any():
            padded = pad_axis(each.astype(np.float32), 2, TILE)
            biases.append(
                Bias(len(constants), tables.add(padded), padded[0].nbytes * (len(each) > 1))
            )
        constants.append(each[0, :, 0])
        return Row(len(constants) - 1)

    logit: Expression | None = with_leaves(attention.logit, numbered)
    with np.errstate(over="ignore"):
        failing = np.nextafter(attention.bound, np.float32(-np.inf))
    if attention.softmax:
        failing, (slope, shift) = np.log(attention.bound), _line(logit, constants)
        # A softmax ignores what all its terms share, and small ones need no peak taken off.
        exponents = np.broadcast_to(slope * attention.scores.bit_terms[0] / math.log(2), heads)
        largest = np.abs(exponents) * attention.scores.depth + np.abs(shift)
        if not biases and (largest <= _LARGEST_EXPONENT).all():
            logit, constants = None, [exponents]
    rows = np.vstack([failing, *constants], dtype=np.float32).view(np.int32)
    spec = AttentionKernel(
        launch.source.layout,
        attention.scores,
        attention.mixing,
        logit,
        attention.softmax,
        tables.add(np.insert(rows, 1, -attention.flip.astype(np.int32), axis=0).T),
        len(constants),
        tuple(biases),
        epilogue,
        hardware.engine("bit", wide=False) if hardware.family else None,
    )
    return spec, tables.contents()


def _line(term: Any, constants: list[np.ndarray]) -> tuple[Any, Any]:
    """The slope and the shift of a term that only scales and shifts X, or else NaN."""
    match term:
        case Operand(0):
            return 1.0, 0.0
        case ("multiply" | "add" as name, inner, Row(index)):
            (slope, shift), constant = _line(inner, constants), constants[index].astype(float)
            is_sum = name == "add"
            return (slope, shift + constant) if is_sum else (slope * constant, shift * constant)
    return math.nan, math.nan


def attention_grid(spec: AttentionKernel, count: int, multiprocessors: int) -> Grid:
    """A block takes some rows of one head. All its warps fetch, but not all need to have rows."""
    heads, warps = spec.scores.batches * spec.scores.groups, ceil_div(spec.rows, WARP_ROWS)
    blocks = ceil_div(warps, _SCHEDULERS)
    if count * heads * blocks > multiprocessors:
        blocks = ceil_div(warps, BLOCK_THREADS // WARP)
    tile_rows = WARP_ROWS * ceil_div(warps, blocks)
    fetchers = WARP * spec.key_slices * SLICE // TILE
    threads = min(BLOCK_THREADS, max(fetchers, WARP * tile_rows // WARP_ROWS))
    return Grid((heads * blocks, count, 1), (threads, 1, 1), (tile_rows, 0, 0))
