"""Tiling a Dot for the tensor cores, and ordering its weights to match."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from bnn.kernels.cuda.hardware import Hardware
from bnn.kernels.cuda.specs import OCTET, Ending, Product, TensorKernel, Tiling
from bnn.kernels.operands import Walk
from bnn.packing import ceil_div, pad_axis, round_up

TENSOR_ELEMENTS = ("bit", "uint8", "float16")
_WIDTHS = (128, 64, 32)
_LONGEST_CHUNK = 9  # steps whose words a thread's registers hold at once


def wide_kernel(product: Product, ending: Ending, hardware: Hardware) -> TensorKernel:
    """For throughput: the widest tile that the channels fill and whose weights can be staged."""
    channels = ending.shape[2]
    widths = [
        width for width in _WIDTHS if round_up(channels, width) <= 1.34 * round_up(channels, 32)
    ]
    if ending.stages or ending.value:
        # These wait on memory, so they want more warps, and registers for what they load.
        widths = [width for width in widths if width <= 64]
    engine: Literal["mma", "wgmma"] = "wgmma" if hardware.has_wgmma else "mma"
    depth = _depth(product.walk, 1)
    by_image = product.pool == (1, 1)
    tilings = [Tiling(engine, width, 8, 1, *depth, True, by_image) for width in widths]
    tilings.append(Tiling("mma", widths[0], 8, 1, *depth, False, by_image))
    return next(_fitting(product, ending, tilings, hardware))


def narrow_kernel(product: Product, ending: Ending, hardware: Hardware) -> TensorKernel:
    """For latency: small tiles, and a long depth split among a block's warps."""
    steps = ceil_div(product.walk.words, 8)
    splits = 1 if steps <= 6 else 4 if steps <= 4 * _LONGEST_CHUNK else 8
    staged = Tiling("mma", 32, max(4, splits), splits, *_depth(product.walk, splits), staged=True)
    return next(_fitting(product, ending, [staged, replace(staged, staged=False)], hardware))


def _fitting(
    product: Product, ending: Ending, tilings: list[Tiling], hardware: Hardware
) -> Iterator[TensorKernel]:
    kernels = (TensorKernel(product, tiling, ending) for tiling in tilings)
    return (k for k in kernels if not k.tiling.staged or k.shared_bytes <= hardware.shared_bytes)


def _depth(walk: Walk, splits: int) -> tuple[int, int, int]:
    """The vector size, steps and chunks that waste the fewest steps, with the fewest loads."""
    options = []
    for vector in (size for size in (4, 2, 1) if walk.depth % size == 0):
        needed = ceil_div(ceil_div(walk.words, 4 * vector) * vector, 2)
        for steps in range(math.ceil(vector / 2), _LONGEST_CHUNK + 1, math.ceil(vector / 2)):
            chunks = round_up(ceil_div(needed, steps), splits)
            # Each chunk waits for its loads, at about the cost of a step and a half.
            options.append((chunks * (steps + 1.5 + steps / vector / 8), vector, steps, chunks))
    return min(options)[1:]


def column_channels(kernel: TensorKernel) -> np.ndarray:
    """The channel of a tile that each column computes.

    Thread q of a quad gets columns 2q and 2q + 1 of every eight, which should make whole octets.
    """
    width = kernel.tiling.width
    block, quad, odd = np.unravel_index(np.arange(width), (width // 8, 4, 2))
    octet, index = np.divmod(2 * block + odd, OCTET)
    thread_channels = width // 4 if kernel.octet_step == OCTET else OCTET
    return np.asarray(quad * thread_channels + octet * kernel.octet_step + index)


def make_panels(kernel: TensorKernel, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """One row of words for each tile, from weights [out, words] and bias [classes, channels]."""
    tiling, tiles = kernel.tiling, kernel.channel_tiles
    order = column_channels(kernel)
    columns = pad_axis(weights, 0, tiling.width).reshape(tiles, tiling.width, -1)[:, order]
    ones = np.full((tiles, kernel.columns - tiling.width, weights.shape[1]), 0xFFFFFFFF, np.uint32)
    steps = tiling.steps * tiling.chunks
    columns = pad_axis(np.concatenate([columns, ones], axis=1), 2, 8 * steps)
    # A quad's threads take vectors in turn, and each feeds two of its words to a step.
    by_thread = columns.reshape(tiles, kernel.columns, -1, 4, tiling.vector).swapaxes(2, 3)
    fragments = by_thread.reshape(tiles, kernel.columns // 8, 8, 4, steps, 2)
    axes = (0, 4, 1, 5, 2, 3) if tiling.engine == "wgmma" else (0, 4, 1, 2, 3, 5)

    # Border terms lie so that a quad's threads read neighbouring vectors of four.
    terms = (
        bias[:, : tiles * tiling.width].reshape(len(bias), tiles, -1)[..., order].view(np.uint32)
    )
    terms = terms.reshape(len(bias), tiles, -1, 2, 4, 2).transpose(1, 0, 2, 4, 3, 5)
    terms = pad_axis(terms.reshape(tiles, len(bias), -1), 2, kernel.class_bytes // 4)
    return np.hstack([fragments.transpose(axes).reshape(tiles, -1), terms.reshape(tiles, -1)])
