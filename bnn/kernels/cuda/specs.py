"""Kernels as plain data. A spec holds all that its code depends on, so it is also its cache key.

Weights and other parameters are no part of it: they lie in one block of `tables`, and a spec gives
their offsets in bytes. The batch size and the profile arrive as arguments.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from bnn.kernels.layout import Element, Layout
from bnn.kernels.operands import Walk
from bnn.kernels.steps import Pool
from bnn.packing import ceil_div
from bnn.values import Pair, Shape

OCTET = 8  # a thread handles channels eight at a time, which makes a byte of bits
WARP = 32
BLOCK_THREADS = 256
ADDRESS_COUNT = 5  # the first arguments, which have 64 bits; the others have 32


class Arguments(NamedTuple):
    """What every kernel is launched with: addresses, the images, and the size of a block's tile."""

    source: int = 0
    value: int = 0
    bits: int = 0
    addend: int = 0
    tables: int = 0
    images: int = 0
    tile_windows: int = 0
    tile_octets: int = 0
    tile_images: int = 0


@dataclass(frozen=True)
class StageSpec:
    """`table` has `rows` rows of float32 parameters, one for each channel."""

    kind: Literal["affine", "residual", "leak", "levels", "plane"]
    table: int = 0
    rows: int = 0
    low: int = 0
    plane: int = 0


@dataclass(frozen=True)
class Ending:
    """What becomes of an operation's numbers. With no `bounds`, a bit is its number's sign."""

    shape: Shape
    is_float: bool
    row_bytes: int
    stages: tuple[StageSpec, ...]
    addend: Layout | None
    value: Layout | None
    bits: Layout | None
    bounds: int | None
    masks: int


@dataclass(frozen=True)
class Edges:
    """Along one axis, windows `first` to `last` share a border class; each other has its own."""

    first: int
    last: int
    classes: int


@dataclass(frozen=True)
class Product:
    """The geometry of a Dot."""

    element: Element
    walk: Walk
    pool: Pair
    rows: Edges
    columns: Edges

    @property
    def classes(self) -> int:
        return self.rows.classes * self.columns.classes


@dataclass(frozen=True)
class DirectDot:
    """A grouped Dot reads `depth` words of each tap, from its octet's entry in `starts`."""

    product: Product
    weights: int
    bias: int
    depth: int
    starts: int | None


@dataclass(frozen=True)
class Pooling:
    source: Layout
    pool: Pool


@dataclass(frozen=True)
class Mapping:
    """With a `shift`, the target's pixels each span several of the source, that far to the left."""

    source: Layout
    flattens: bool = False
    shift: int | None = None


@dataclass(frozen=True)
class ProfileKernel:
    """One kernel for all seven profiles. A thread computes `together` images at once."""

    operation: DirectDot | Pooling | Mapping
    ending: Ending
    together: int


@dataclass(frozen=True)
class SoftmaxKernel:
    source: Layout
    log: bool
    ending: Ending


@dataclass(frozen=True)
class Tiling:
    """How the tensor cores share a Dot. A warp takes 32 rows by `width` channels.

    The depth is `steps` instructions of eight words, in `chunks` that are loaded at once, by
    `vector` words. `splits` warps share one tile's chunks. `staged` weights are in shared memory.
    With `by_image`, a thread's rows are one window of four images, which share all their tables.
    """

    engine: Literal["mma", "wgmma"]
    width: int
    warps: int
    splits: int
    vector: int
    steps: int
    chunks: int
    staged: bool
    by_image: bool = False
    x: int = 0


@dataclass(frozen=True)
class TensorKernel:
    """Each tile of channels has a panel in the tables: its weights, then its border terms."""

    product: Product
    tiling: Tiling
    ending: Ending
    panels: int = 0

    ROWS = 4  # of the 32 rows of a warp, each thread has four

    @property
    def columns(self) -> int:
        """Bits get columns of ones too, which count the input's set bits."""
        ones = 16 if self.tiling.engine == "wgmma" else 8
        return self.tiling.width + ones * (self.product.element == "bit")

    @property
    def weight_bytes(self) -> int:
        return self.tiling.chunks * self.tiling.steps * self.columns * 32

    @property
    def class_bytes(self) -> int:
        """The extra 64 bytes put neighbouring classes in different banks."""
        return 4 * self.tiling.width + 64

    @property
    def panel_bytes(self) -> int:
        return self.weight_bytes + self.product.classes * self.class_bytes

    @property
    def shared_bytes(self) -> int:
        partial_sums = (self.tiling.splits - 1) * WARP * self.columns * 4
        return self.panel_bytes * self.tiling.staged + partial_sums

    @property
    def members(self) -> int:
        """How many of a thread's rows belong to one pool."""
        taps = self.product.pool[0] * self.product.pool[1]
        return taps if taps <= 2 else self.ROWS

    @property
    def thread_windows(self) -> int:
        return 1 if self.tiling.by_image else self.ROWS // self.members

    @property
    def block_windows(self) -> int:
        return self.tiling.warps // self.tiling.splits * 8 * self.thread_windows

    def tiles(self, images: int) -> int:
        """How many blocks' worth of rows there are."""
        height, width, _ = self.ending.shape
        sets = ceil_div(images, self.ROWS) if self.tiling.by_image else images
        return ceil_div(sets * height * width, self.block_windows)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.ending.shape[2], self.tiling.width)

    @property
    def octet_step(self) -> int:
        """From a thread's octet to its next. Bits lie together; values interleave, to coalesce."""
        return 4 * OCTET if self.ending.value or self.ending.addend else OCTET


@dataclass(frozen=True)
class CopyKernel:
    """Its `images` argument counts bytes."""


Spec = ProfileKernel | SoftmaxKernel | TensorKernel | CopyKernel


def block_threads(spec: Spec) -> int:
    """The most threads in a block."""
    return WARP * spec.tiling.warps if isinstance(spec, TensorKernel) else BLOCK_THREADS


def shared_bytes(spec: Spec) -> int:
    return spec.shared_bytes if isinstance(spec, TensorKernel) else 0


def entry_name(spec: Spec) -> str:
    """The kernel's name, as profilers show it."""
    if isinstance(spec, TensorKernel):
        return f"bnn_{spec.tiling.engine}_{spec.product.element}"
    kind = type(spec.operation if isinstance(spec, ProfileKernel) else spec)
    return f"bnn_{kind.__name__.removesuffix('Kernel').lower()}"
