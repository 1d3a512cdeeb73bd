"""For each launch, the kernel and the grid that suit a batch size. Nothing here touches a GPU."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bnn import operations
from bnn.kernels.gpu import specs
from bnn.kernels.gpu.specs import BLOCK_THREADS, OCTET, WARP, Spec
from bnn.kernels.gpu.tables import (
    Tables,
    make_epilogue,
    make_gathering,
    make_product,
    make_stage,
    twice_the_ones,
)
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.kernels.operands import own_slot_weights, pack_weights
from bnn.packing import WORD_BITS, ceil_div, pack_bits, pad_axis, round_up

Triple = tuple[int, int, int]
_MOST_BLOCKS = 65535  # along a grid's second and third axes
_MOST_IMAGE_LANES = 64  # along a block's third axis
_FEWEST_WIDE_IMAGES = 16
_BUSY_THREADS = 1024  # for each multiprocessor
_FEWEST_SHARERS = 2  # two octets of halves are the 32 bytes that memory moves at once
_MOST_HELD_OCTETS = 8
_DIRECT_NAMES = {"bit": "popcount", "uint8": "dp4a", "int32": "integer"}


@dataclass(frozen=True)
class Grid:
    """`tile` is each block's windows, octets and images."""

    blocks: Triple
    threads: Triple
    tile: Triple = (0, 0, 0)


class BlockLimits(NamedTuple):
    """The most threads that a block may have: in all, and along each of its axes."""

    threads: int
    axes: Triple


_USUAL_LIMITS = BlockLimits(BLOCK_THREADS, (BLOCK_THREADS,) * 3)


class ProfileChoice:
    """A launch has a narrow kernel, for latency, and a wide one, for batches that fill the GPU.

    Up to a `warp` of neighbouring threads can exchange numbers.
    """

    def __init__(self, launch: Launch, multiprocessors: int, warp: int = 1) -> None:
        self.launch, self._multiprocessors, self._warp = launch, multiprocessors, warp
        self.epilogue, tables = make_epilogue(launch)
        if isinstance(launch.operation, operations.Dot):
            self.product, self.bias = make_product(launch, tables)

    def is_wide(self, count: int) -> bool:
        height, width, channels = self.epilogue.shape
        if self.launch.placement.profile != "XYZ" or isinstance(
            self.launch.operation, operations.Softmax | operations.LayerNorm
        ):
            return False
        if self.launch.updates_in_place:  # a wide kernel computes some of a ragged batch twice
            return False
        octets = count * height * width * ceil_div(channels, OCTET)
        threads = octets // _images_together(self.launch)
        return count >= _FEWEST_WIDE_IMAGES and threads >= 2 * self._multiprocessors * BLOCK_THREADS

    def build(self, wide: bool) -> tuple[Spec, np.ndarray]:
        """A kernel's spec, and the tables that it reads."""
        epilogue, tables = make_epilogue(self.launch)
        operation, source = self.launch.operation, self.launch.source.layout
        spec: Spec
        if isinstance(operation, operations.Softmax | operations.LayerNorm):
            spec = _in_teams(specs.NormKernel(source, operation, epilogue), self._warp)
        else:
            together = _images_together(self.launch) if wide else 1
            spec = specs.ProfileKernel(self._computation(tables), epilogue, together)
        return spec, tables.contents()

    def _computation(self, tables: Tables) -> specs.Computation:
        source = self.launch.source.layout
        match operation := self.launch.operation:
            case operations.Dot():
                return self._direct_dot(operation, tables)
            case operations.MatMul():
                return specs.Multiplying(source, operation)
            case operations.Lookup(table):
                return specs.Embedding(source, tables.add(pad_axis(table, 1, OCTET)), len(table))
            case operations.Pool():
                stages = tuple(make_stage(stage, tables) for stage in self.launch.source_stages)
                return specs.Pooling(source, operation, stages)
            case operations.Map():
                return _mapping(self.launch)
            case operations.Gather():
                return make_gathering(operation, source, tables)
            case operations.Interpolate(rows, columns):
                return specs.Interpolation(source, tables.add(rows), tables.add(columns))
            case operations.ChannelPool(mean):
                return specs.ChannelPooling(source, mean)
        raise NotImplementedError(f"the GPU has no kernel for {operation}")

    def _direct_dot(self, dot: operations.Dot, tables: Tables) -> specs.DirectDot:
        source, depth, starts = self.launch.source.layout, self.product.walk.depth, None
        if _is_depthwise(self.launch):
            taps = dot.weights.reshape(dot.groups, -1).T.astype(source.element)
            offsets = tables.add(tables.rows(taps, np.float32)), tables.add(self.bias)
            pixel = Layout((1, 1, dot.groups), source.element, source.slots)
            return specs.DirectDot(self.product, *offsets, depth, starts, pixel)
        slots, first_words = own_slot_weights(dot, source, OCTET)
        if dot.groups > 1:
            depth = slots.shape[1] * depth // self.product.walk.words
            starts = tables.add(tables.rows(first_words, np.int32))
        words, bias = pack_weights(slots, source), self.bias
        if source.element == "bit":
            # The kernel counts differences: dot(stored, weights) = positive weights - differences.
            bias = bias + twice_the_ones(words, tables.padded)
            if dot.groups > 1:
                words = np.stack([words, pack_bits(slots != 0)[..., 0]], axis=2)
            else:
                # A tap of an odd depth is paired up with its neighbours, where they adjoin.
                depth = self.product.walk.run if depth % 2 else depth
                pairs = pad_axis(words.reshape(len(words), -1, depth), 2, 2).reshape(-1, 2)
                pairs[:, 1] ^= pairs[:, 0]
                words = pairs.reshape(len(words), -1)
                bias += twice_the_ones(words[:, 1::2], tables.padded)
        words = words.reshape(len(words), -1).T
        weights = tables.add(tables.rows(words, np.uint32))
        return specs.DirectDot(self.product, weights, tables.add(bias), depth, starts)

    def grid(self, spec: Spec, count: int, limits: BlockLimits = _USUAL_LIMITS) -> Grid:
        height, width, channels = self.epilogue.shape
        extent = (height * width, ceil_div(channels, OCTET), count)
        if isinstance(spec, specs.NormKernel) and self.launch.placement.profile == "XYZ":
            return _norm_grid(spec, extent, limits, self._multiprocessors)
        return _profile_grid(spec, self.launch.placement.profile, extent, limits)


def operands(launch: Launch) -> tuple[Tensor | None, ...]:
    """In the order of `Arguments`."""
    others = (*launch.inputs[1:], *[None] * specs.OTHER_INPUTS)[: specs.OTHER_INPUTS]
    return launch.source, launch.value, launch.bits, *others


def kernel_name(spec: Spec) -> str:
    """The arithmetic, as the timing table names it."""
    if isinstance(spec, specs.ProfileKernel) and isinstance(spec.operation, specs.DirectDot):
        return _DIRECT_NAMES.get(spec.operation.product.element, "float")
    if isinstance(spec, specs.ProfileKernel) and isinstance(spec.operation, specs.Multiplying):
        return _DIRECT_NAMES.get(spec.epilogue.others[0].element, "float")
    return "plain"


def _is_depthwise(launch: Launch) -> bool:
    dot, source = launch.operation, launch.source.layout
    if not (isinstance(dot, operations.Dot) and source.is_float):
        return False
    return 1 < dot.groups == len(dot.weights) == source.shape[2]


def _images_together(launch: Launch) -> int:
    """A thread's share in a wide kernel. Floats multiply so fast that weights must be used more."""
    has_taps = isinstance(launch.operation, operations.Dot) and launch.operation.window.taps > 1
    if _is_depthwise(launch):
        return 2  # it has few weights to share, and waits on memory
    return 8 if has_taps and launch.source.layout.is_float else 4


def _mapping(launch: Launch) -> specs.Mapping:
    source, target = launch.source.layout, launch.writes[0].layout
    if target.span > 1:
        return specs.Mapping(source, shift=target.halo[1])
    return specs.Mapping(source, flattens=source.shape != target.shape)


def _in_teams(spec: specs.NormKernel, warp: int) -> specs.NormKernel:
    """The largest team that shares a pixel evenly and at once, or else one that covers a group."""
    octets = ceil_div(spec.width, OCTET)
    team = math.gcd(octets, warp)
    is_even = spec.groups == 1 and spec.width % OCTET == 0 and team * OCTET >= WORD_BITS
    if is_even and octets <= team * _MOST_HELD_OCTETS:
        return replace(spec, team=team, octets=octets // team)
    return replace(spec, team=min(warp, 1 << (octets - 1).bit_length()))


def _profile_grid(spec: Spec, profile: str, extent: Triple, limits: BlockLimits) -> Grid:
    """A profile's axes are spread over the blocks; a block's threads share the others."""
    windows, octets, images = extent
    together = spec.together if isinstance(spec, specs.ProfileKernel) else 1
    has_weights = isinstance(spec, specs.ProfileKernel) and isinstance(
        spec.operation, specs.DirectDot
    )
    word = WORD_BITS // OCTET
    tile_windows = 1 if "Y" in profile else windows
    tile_octets = min(word, octets) if "Z" in profile else octets
    tile_images = 1 if "X" in profile else images
    if profile == "XYZ":
        # A Dot's threads share weights across windows; other operations want whole pixels.
        tile_octets = min(word if has_weights else WARP, octets)
        room = max(1, limits.threads // tile_octets)
        tile_windows = ceil_div(windows, ceil_div(windows, room))
        tile_images = together * min(room // tile_windows, _MOST_IMAGE_LANES)
        if has_weights and together == 1:
            tile_images = max(1, tile_images // 8)  # few images are better spread over the GPU
    octet_lanes = tile_octets
    if isinstance(spec, specs.NormKernel):  # every team reads all of a group
        tile_octets, octet_lanes = octets, spec.team if spec.team > 1 else min(WARP, octets)
    return _tiled((tile_windows, tile_octets, tile_images), octet_lanes, together, extent, limits)


def _norm_grid(
    spec: specs.NormKernel, extent: Triple, limits: BlockLimits, multiprocessors: int
) -> Grid:
    """Each team reads all of its group, so only as many share a pixel as fill the GPU."""
    windows, octets, images = extent
    sharers = max(_FEWEST_SHARERS, multiprocessors * _BUSY_THREADS // (windows * images))
    tiles = min(spec.groups, max(1, sharers // max(spec.team, _FEWEST_SHARERS)))
    tile_octets = min(octets, round_up(ceil_div(octets, tiles), WORD_BITS // OCTET))
    lanes = spec.team if spec.team > 1 else min(sharers // tiles, WARP, tile_octets)
    room = max(1, limits.threads // lanes)
    tile_windows = ceil_div(windows, ceil_div(windows, room))
    tile = tile_windows, tile_octets, min(room // tile_windows, _MOST_IMAGE_LANES)
    return _tiled(tile, lanes, 1, extent, limits)


def _tiled(
    tile: Triple, octet_lanes: int, together: int, extent: Triple, limits: BlockLimits
) -> Grid:
    """The blocks for such tiles. `octet_lanes` of their threads share a pixel, if they may."""
    (tile_windows, tile_octets, tile_images), (windows, octets, images) = tile, extent
    word = WORD_BITS // OCTET
    tile_octets = max(tile_octets, round_up(ceil_div(octets, _MOST_BLOCKS), min(word, octets)))

    octet_lanes = min(octet_lanes, limits.threads, limits.axes[0])
    window_lanes = min(tile_windows, limits.threads // octet_lanes, limits.axes[1])
    room = min(limits.threads // (octet_lanes * window_lanes), limits.axes[2], _MOST_IMAGE_LANES)
    image_lanes = min(ceil_div(min(tile_images, images), together), room)
    blocks = (
        ceil_div(windows, tile_windows),
        ceil_div(octets, tile_octets),
        ceil_div(images, tile_images),
    )
    return Grid(
        blocks, (octet_lanes, window_lanes, image_lanes), (tile_windows, tile_octets, tile_images)
    )
