"""For each launch, the tensor cores or else the kernel of all GPUs. Nothing here touches a GPU."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from bnn import operations
from bnn.errors import DeviceError
from bnn.kernels.cuda import panels
from bnn.kernels.cuda.attention_specs import AttentionKernel, attention_grid, make_attention
from bnn.kernels.cuda.hardware import MOST_INT8_BITS, Hardware
from bnn.kernels.cuda.tensor_specs import (
    CopyKernel,
    FlipKernel,
    OverlappingPool,
    PoolAfter,
    Spec,
    SquarePool,
    TensorKernel,
    block_threads,
)
from bnn.kernels.gpu import choice
from bnn.kernels.gpu.choice import Grid, ProfileChoice
from bnn.kernels.gpu.specs import WARP
from bnn.kernels.gpu.tables import make_epilogue
from bnn.kernels.launch import Launch
from bnn.kernels.operands import pack_weights, slot_weights

_MOST_NAMED = 4
_SHORTEST_SPLIT_SUM = 16
_SHORTEST_RUNS = {SquarePool: 12, OverlappingPool: 48}  # pairs of steps, for each multiprocessor


class KernelChoice:
    """A `ProfileChoice`, except for attention and for the Dots that the tensor cores take."""

    def __init__(self, launch: Launch, hardware: Hardware, pool_after: PoolAfter = None) -> None:
        self.launch, self._hardware, self._pool_after = launch, hardware, pool_after
        self._plain = ProfileChoice(launch, hardware.multiprocessors, WARP)
        wanted = _wants_tensor_cores(launch, hardware)
        self.uses_tensor_cores = wanted and not _obstacle(launch, hardware)

    def merged(self, launch: Launch, pool_after: PoolAfter) -> "KernelChoice":
        """The choice for this launch joined with a pool. It has only a wide kernel."""
        return KernelChoice(launch, self._hardware, pool_after)

    def is_wide(self, count: int) -> bool:
        if isinstance(self.launch.operation, operations.Attention):
            return False
        if not self.uses_tensor_cores:
            return self._plain.is_wide(count)
        wide = self._wide_tensor_kernel
        blocks = wide.tiles(count) * wide.channel_tiles
        if self._pool_after:  # some pools repeat two steps of each run, so runs must be long
            least = _SHORTEST_RUNS[type(self._pool_after)] * self._hardware.multiprocessors
            return blocks * wide.tiling.warps >= least
        return count >= wide.images_together and 8 * blocks >= self._hardware.multiprocessors

    @cached_property
    def _wide_tensor_kernel(self) -> TensorKernel:
        return self._tensor_kernel(wide=True)

    def _tensor_kernel(self, wide: bool) -> TensorKernel:
        dot, source = self.launch.operation, self.launch.source.layout
        assert isinstance(dot, operations.Dot)
        product = replace(self._plain.product, weight_parts=panels.weight_parts(dot, source))
        given = panels.in_runs(product), self._plain.epilogue, self._hardware
        if self._pool_after:
            return panels.pooling_kernel(*given, self._pool_after)
        if wide:
            return panels.wide_kernel(*given, self.launch.updates_in_place)
        return panels.narrow_kernel(*given)

    def build(self, wide: bool) -> tuple[Spec, np.ndarray]:
        """A kernel's spec, and the tables that it reads."""
        dot, source = self.launch.operation, self.launch.source.layout
        if isinstance(dot, operations.Attention):
            return make_attention(self.launch, self._hardware)
        if not (isinstance(dot, operations.Dot) and self.uses_tensor_cores):
            return self._plain.build(wide)
        spec, (_, tables) = self._tensor_kernel(wide), make_epilogue(self.launch)
        weights = pack_weights(slot_weights(dot, source), source)
        offset = tables.add(panels.make_panels(spec, weights, self._plain.bias))
        return replace(spec, panels=offset), tables.contents()

    def grid(self, spec: Spec, count: int, resident_blocks: int) -> Grid:
        """`resident_blocks` is how many blocks of this kernel a multiprocessor runs at once."""
        assert not isinstance(spec, CopyKernel | FlipKernel)
        if isinstance(spec, AttentionKernel):
            return attention_grid(spec, count, self._hardware.multiprocessors)
        if not isinstance(spec, TensorKernel):
            return self._plain.grid(spec, count)
        # Blocks stay, and take tile after tile, so that each fetches its weights once.
        room = resident_blocks * self._hardware.multiprocessors
        workers = min(spec.tiles(count), max(1, room // spec.channel_tiles))
        return Grid((spec.channel_tiles, workers, 1), (block_threads(spec), 1, 1))


def kernel_name(spec: Spec) -> str:
    assert not isinstance(spec, CopyKernel | FlipKernel)
    if isinstance(spec, AttentionKernel):
        return "tensor" if spec.engine else "popcount"
    return "tensor" if isinstance(spec, TensorKernel) else choice.kernel_name(spec)


def tensor_core_notices(launches: Iterable[Launch], hardware: Hardware) -> list[str]:
    """A sentence for each cause that keeps layers off the tensor cores."""
    kept_off: dict[str, dict[str, None]] = {}
    for launch in launches:
        if _wants_tensor_cores(launch, hardware) and (cause := _obstacle(launch, hardware)):
            kept_off.setdefault(cause, {})[launch.layers[0]] = None
    found = []
    for cause, names in kept_off.items():
        listed = ", ".join(islice(names, _MOST_NAMED))
        listed += f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        found.append(f"The tensor cores don't run {listed}, as {cause}.")
    return found


def _wants_tensor_cores(launch: Launch, hardware: Hardware) -> bool:
    placement = launch.placement
    if placement.kernel == "tensor" and not hardware.family:
        major, minor = hardware.capability
        raise DeviceError(
            f"kernel 'tensor' needs compute capability 7.5 or later, and {placement.device} has "
            f"{major}.{minor}; use 'auto' or 'popcount'"
        )
    wanted = placement.profile == "XYZ" and placement.kernel != "popcount"
    return wanted and isinstance(launch.operation, operations.Dot)


def _obstacle(launch: Launch, hardware: Hardware) -> str | None:
    """What keeps a Dot off the tensor cores."""
    dot, layout = launch.operation, launch.source.layout
    assert isinstance(dot, operations.Dot)
    if not hardware.family:
        return "the card is older than Turing"
    if dot.groups > 1:
        return "they have no kernel for groups"
    if layout.element == "float32" and not hardware.has_fast_tf32:
        return "this card's are too slow for float32 (precision fp16 uses them)"
    if dot.weights[0].size < _SHORTEST_SPLIT_SUM and panels.weight_parts(dot, layout) > 1:
        return f"they would be less exact on float32 sums of under {_SHORTEST_SPLIT_SUM} terms"
    if layout.element not in panels.TENSOR_ELEMENTS:
        return "the inputs span more than 8 bits"
    is_int8 = hardware.engine(layout.element, wide=False) == "int8"
    if is_int8 and dot.window.taps * layout.slots >= MOST_INT8_BITS:
        return f"a window has {MOST_INT8_BITS:,} bits or more"
    return None
