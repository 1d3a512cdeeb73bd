"""The specs of the kernels that only CUDA has: for the tensor cores, copies and bit flips."""

from dataclasses import dataclass

from bnn.kernels.cuda.attention_specs import AttentionKernel
from bnn.kernels.cuda.hardware import Engine
from bnn.kernels.gpu import specs
from bnn.kernels.gpu.specs import BLOCK_THREADS, OCTET, WARP, Epilogue, Product
from bnn.packing import ceil_div
from bnn.values import Pair

STRIP = 7  # overlapping pools that a warp has side by side


@dataclass(frozen=True)
class Tiling:
    """How the tensor cores share a Dot. A warp takes 8 * `rows` windows by `width` channels.

    The depth is `chunks` of `k_slices` instructions of eight words; a chunk is loaded at once, by
    `vector` words. `splits` warps share one tile's chunks. `staged` weights are in shared memory.
    With `by_image`, a thread's rows are one window of several images, which share their tables.
    `paired` sums, of which only the signs matter, are finished two to a register.
    A kernel that `prefetches` draws its windows into the L2 cache two tiles ahead, and one that
    `loads_ahead` loads a chunk while it multiplies the one before. The assembler leaves registers
    for so many `blocks` on a multiprocessor, or chooses for itself.
    """

    engine: Engine
    width: int
    warps: int
    vector: int
    k_slices: int
    chunks: int
    splits: int = 1
    rows: int = 4
    staged: bool = True
    by_image: bool = False
    paired: bool = False
    prefetches: bool = False
    loads_ahead: bool = False
    blocks: int = 0


@dataclass(frozen=True)
class SquarePool:
    """Of 2x2 values side by side. `is_half` if they are first rounded to 16 bits."""

    mean: bool
    is_half: bool


@dataclass(frozen=True)
class OverlappingPool:
    """The largest of 3x3 sums, at a stride of 2, over this many `windows` of the product."""

    windows: Pair
    padding: Pair  # above and to the left
    is_float: bool
    is_half: bool


PoolAfter = SquarePool | OverlappingPool | None


@dataclass(frozen=True)
class TensorKernel:
    """Each tile of channels has a panel in the tables: its weights, then its border terms.

    With a `pool_after`, the epilogue's shape is that pool's: see `courses`.
    """

    product: Product
    tiling: Tiling
    epilogue: Epilogue
    pool_after: PoolAfter = None
    panels: int = 0

    @property
    def columns(self) -> int:
        """Bits multiplied by AND get columns of ones too, which count the input's set bits."""
        ones = {"wgmma": 16, "mma": 8, "int8": 8, "turing": 0}[self.tiling.engine]
        return self.tiling.width + ones * (self.product.element == "bit")

    @property
    def multiplies_by_xor(self) -> bool:
        return self.tiling.engine == "turing" and self.product.element == "bit"

    @property
    def chunk_words(self) -> int:
        """The most words of a row that a thread loads for one chunk."""
        vector = self.tiling.vector
        return min(2 * self.tiling.k_slices, ceil_div(self.product.walk.words, 4 * vector) * vector)

    @property
    def sum_count(self) -> int:
        """A thread's accumulators."""
        return self.tiling.rows * self.columns // 4

    @property
    def row_registers(self) -> int:
        """The registers in which a thread finishes its quarter of a row."""
        return self.tiling.width // (8 if self.tiling.paired else 4)

    @property
    def slice_pairs(self) -> tuple[tuple[int, int], ...]:
        """For each of a chunk's instructions, its slice of the rows and its slice of the weights.

        A float32 row is its low parts and then its high ones, and its weights are the other way
        round. The products of high parts come last, so that fewer roundings fall on a large sum.
        """
        count = self.tiling.k_slices
        terms = [(0, 0)]
        if self.product.element == "float32":
            terms += [(1, part) for part in reversed(range(self.product.weight_parts))]
        return tuple((a * count + k, b * count + k) for a, b in terms for k in range(count))

    @property
    def chunk_bytes(self) -> int:
        return self.product.weight_parts * self.tiling.k_slices * self.columns * 32

    @property
    def weight_bytes(self) -> int:
        return self.tiling.chunks * self.chunk_bytes

    @property
    def class_bytes(self) -> int:
        """The extra 64 bytes put neighbouring classes in different banks."""
        return 16 * self.row_registers + 64

    @property
    def panel_bytes(self) -> int:
        return self.weight_bytes + self.product.classes * self.class_bytes

    @property
    def shared_bytes(self) -> int:
        partial_sums = (self.tiling.splits - 1) * WARP * self.sum_count * 4
        return self.panel_bytes * self.tiling.staged + partial_sums

    @property
    def members(self) -> int:
        """How many of a thread's rows belong to one pool."""
        taps = self.product.pool[0] * self.product.pool[1]
        return taps if taps <= 2 else self.tiling.rows

    @property
    def turns(self) -> int:
        """How often a thread fills its rows before it has seen a whole pool."""
        return ceil_div(self.product.pool[0] * self.product.pool[1], self.members)

    @property
    def places(self) -> int:
        return self.tiling.rows // self.members

    @property
    def images_together(self) -> int:
        return self.places if self.tiling.by_image else 1

    @property
    def warp_windows(self) -> int:
        return 8 * self.places // self.images_together

    @property
    def block_windows(self) -> int:
        return self.tiling.warps // self.tiling.splits * self.warp_windows

    @property
    def strips(self) -> int:
        return ceil_div(self.epilogue.shape[1], STRIP)

    @property
    def image_squares(self) -> int:
        """The squares of 2x2 windows that a kernel with a `pool_after` computes of each image."""
        height, width, _ = self.epilogue.shape
        if isinstance(self.pool_after, OverlappingPool):
            return (height + 1) * (STRIP + 1) * self.strips
        return height * width

    def tiles(self, images: int) -> int:
        """How many blocks' worth of rows there are."""
        height, width, _ = self.epilogue.shape
        if self.pool_after:
            return ceil_div(images * self.image_squares, 8 * self.tiling.warps)
        return ceil_div(ceil_div(images, self.images_together) * height * width, self.block_windows)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.epilogue.shape[2], self.tiling.width)

    @property
    def octet_step(self) -> int:
        """From a thread's octet to its next. Bits lie together; values interleave, to coalesce."""
        return 4 * OCTET if self.epilogue.value or self.epilogue.others else OCTET


@dataclass(frozen=True)
class CopyKernel:
    """Its `images` argument counts bytes."""


@dataclass(frozen=True)
class FlipKernel:
    """Its first arguments are the fields of `Flips`."""


Spec = specs.Spec | TensorKernel | AttentionKernel | CopyKernel | FlipKernel


def block_threads(spec: Spec) -> int:
    """The most threads in a block."""
    return WARP * spec.tiling.warps if isinstance(spec, TensorKernel) else BLOCK_THREADS


def shared_bytes(spec: Spec) -> int:
    return spec.shared_bytes if isinstance(spec, TensorKernel | AttentionKernel) else 0


def entry_name(spec: Spec) -> str:
    if isinstance(spec, TensorKernel):
        return f"bnn_{spec.tiling.engine}_{spec.product.element}"
    return specs.entry_name(spec)
