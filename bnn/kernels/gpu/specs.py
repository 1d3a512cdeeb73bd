"""Kernels as plain data. A spec holds all that its code depends on, so it is also its cache key.

Weights and other parameters are no part of it: they lie in one block of `tables`, and a spec gives
their offsets in bytes. The batch size and the profile arrive as arguments.
"""

from dataclasses import dataclass
from typing import NamedTuple

from bnn.expressions import Expression
from bnn.kernels.layout import Element, Layout
from bnn.kernels.operands import Walk
from bnn.operations import LayerNorm, MatMul, Pool, Softmax
from bnn.values import Pair, Shape

OCTET = 8  # a thread handles channels eight at a time, which makes a byte of bits
WARP = 32
BLOCK_THREADS = 256
OTHER_INPUTS = 3  # besides the source
ADDRESS_COUNT = 4 + OTHER_INPUTS  # the first arguments, which have 64 bits; the others have 32


class Arguments(NamedTuple):
    """What every kernel is launched with: addresses, the images, and the size of a block's tile."""

    source: int = 0
    value: int = 0
    bits: int = 0
    input_1: int = 0
    input_2: int = 0
    input_3: int = 0
    tables: int = 0
    images: int = 0
    tile_windows: int = 0
    tile_octets: int = 0
    tile_images: int = 0


@dataclass(frozen=True)
class ExpressionStage:
    """`table` has `rows` rows of float32 constants, one for each channel."""

    expression: Expression
    table: int
    rows: int


@dataclass(frozen=True)
class LevelsStage:
    """The table's first row is each channel's sign, and the others are its bounds."""

    low: int
    table: int
    rows: int


@dataclass(frozen=True)
class EvenLevelsStage:
    """The table's rows are signs, origins and slopes. A channel's `bounds` lie together."""

    low: int
    table: int
    bounds: int
    count: int
    channel_bytes: int  # 0 where all channels have the same bounds


Stage = ExpressionStage | LevelsStage | EvenLevelsStage


@dataclass(frozen=True)
class Epilogue:
    """What becomes of an operation's numbers. With no `bounds`, a bit is its number's sign."""

    shape: Shape
    is_float: bool
    row_bytes: int
    stages: tuple[Stage, ...]
    others: tuple[Layout, ...]  # the inputs after the source
    value: Layout | None
    bits: Layout | None
    bounds: int | None
    masks: int
    # Each channel's `Threshold.span`; then a row of the same, below that of the next octet.
    spans: int | None = None


class Fragment(NamedTuple):
    """The numbers that a thread finishes at once: its octets lie `octet_step` channels apart."""

    places: int
    octets: int = 1
    octet_step: int = OCTET
    paired: bool = False

    @property
    def run(self) -> int:
        """How many octets of bits one store takes."""
        return self.octets if self.octet_step == OCTET else 1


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
    short_signs: bool  # only each sum's sign is wanted, and the sums fit 16 bits
    weight_parts: int = 1  # 2 for float32 weights that TF32 can't hold

    @property
    def classes(self) -> int:
        return self.rows.classes * self.columns.classes


@dataclass(frozen=True)
class DirectDot:
    """A grouped Dot reads `depth` words of each tap, from its octet's entry in `starts`.

    Bits without groups are counted in pairs of words, and `depth` may then be a whole row of taps.
    """

    product: Product
    weights: int
    bias: int
    depth: int
    starts: int | None
    depthwise: Layout | None = None  # a pixel of floats, if each channel reads only its own

    @property
    def in_pairs(self) -> bool:
        return self.product.element == "bit" and self.starts is None


@dataclass(frozen=True)
class Pooling:
    source: Layout
    pool: Pool
    source_stages: tuple[Stage, ...] = ()


@dataclass(frozen=True)
class Mapping:
    """With a `shift`, the target's pixels each span several of the source, that far to the left."""

    source: Layout
    flattens: bool = False
    shift: int | None = None


@dataclass(frozen=True)
class Gathering:
    """Tables of offsets into an image, seen as the `flat` layout. One read takes `run` channels."""

    flat: Layout
    rows: int
    columns: int
    channels: int
    run: int
    fill: float


@dataclass(frozen=True)
class Interpolation:
    source: Layout
    rows: int
    columns: int


@dataclass(frozen=True)
class ChannelPooling:
    source: Layout
    mean: bool


@dataclass(frozen=True)
class Multiplying:
    """The second input is the first of the epilogue's `others`."""

    source: Layout
    product: MatMul


@dataclass(frozen=True)
class Embedding:
    """The table's rows are filled up to whole octets."""

    source: Layout
    table: int
    rows: int


_Moving = Mapping | Gathering | Embedding | Interpolation
Computation = DirectDot | Multiplying | Pooling | ChannelPooling | _Moving


@dataclass(frozen=True)
class ProfileKernel:
    """One kernel for all seven profiles. A thread computes `together` images at once."""

    operation: Computation
    epilogue: Epilogue
    together: int


@dataclass(frozen=True)
class NormKernel:
    """A layer norm or a softmax. A `team` of neighbouring threads measures each group together.

    Each of them then finishes `octets` at once, which lie a team apart.
    """

    source: Layout
    norm: LayerNorm | Softmax
    epilogue: Epilogue
    team: int = 1
    octets: int = 1

    @property
    def groups(self) -> int:
        return self.norm.groups if isinstance(self.norm, Softmax) else 1

    @property
    def width(self) -> int:
        """A group's channels."""
        return self.source.shape[2] // self.groups

    @property
    def holds_pixel(self) -> bool:
        """Whether a team's octets are just those of a pixel, which is then read only once."""
        return self.groups == 1 and self.team * self.octets * OCTET == self.width


Spec = ProfileKernel | NormKernel


def entry_name(spec: object) -> str:
    """The kernel's name, as profilers show it."""
    kind = type(spec.operation if isinstance(spec, ProfileKernel) else spec)
    return f"bnn_{kind.__name__.removesuffix('Kernel').lower()}"
