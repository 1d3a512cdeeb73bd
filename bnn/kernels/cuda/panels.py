"""Tiling a Dot for the tensor cores, and ordering its weights to match."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnn.kernels.cuda.hardware import Engine, Hardware
from bnn.kernels.cuda.tensor_specs import OverlappingPool, PoolAfter, TensorKernel, Tiling
from bnn.kernels.gpu.specs import OCTET, Epilogue, Product
from bnn.kernels.gpu.tables import twice_the_ones
from bnn.kernels.layout import Layout
from bnn.operations import Dot
from bnn.packing import ceil_div, pad_axis, round_up
from bnn.values import Pair

TENSOR_ELEMENTS = ("bit", "uint8", "float16", "float32")
_WIDTHS = (128, 64, 32)
_LONGEST_CHUNK = 9  # k_slices whose words a thread's registers hold at once
_LONGEST_OF_SEVERAL = 6
_LONGEST_INT8_CHUNK = 5  # its slices take eight times the instructions, and the time
_LONGEST_FLOAT32_CHUNK = 4  # the error grows with it: see `engines`
_DEEP_WORDS, _SHORT_FLOAT32_WORDS = 128, 16
_USUAL_BLOCKS = 3  # of four warps, on a multiprocessor
_LARGEST_TF32 = np.uint32(0x7F7FE000).view(np.float32)


def wide_kernel(
    product: Product, epilogue: Epilogue, hardware: Hardware, in_place: bool
) -> TensorKernel:
    """For throughput: the widest tile that the channels fill and whose weights can be staged."""
    channels, engine = epilogue.shape[2], hardware.engine(product.element, wide=True)
    only_bits = not (epilogue.stages or epilogue.value)
    is_pooled, is_bits = product.pool != (1, 1), product.element == "bit"
    widest = 128
    if product.element == "float32":
        # It holds two parts of each word, and past one chunk two sets of sums.
        is_short = hardware.family == "hopper" and product.walk.words <= _SHORT_FLOAT32_WORDS
        widest = 32 if is_pooled and not is_short else 64
    elif not only_bits or engine == "int8":
        widest = 64  # these need registers for the values that they load, or the bytes they unpack
    elif hardware.family == "blackwell" and product.walk.words <= _DEEP_WORDS:
        widest = 64  # its assembler spills wider tiles, which pay only on deep windows
    filled = 1.34 * round_up(channels, 32)
    widths = [w for w in _WIDTHS if w <= widest and round_up(channels, w) <= filled]
    if engine == "mma" and product.element == "uint8" and widths[0] == 128:
        widths.remove(32)  # reading the rows four times costs more than unstaged weights do
    rows, warps = _block_shape(product, epilogue, hardware, widths[0])
    longest = _LONGEST_OF_SEVERAL if engine == "wgmma" and not is_pooled else _LONGEST_CHUNK
    # On short windows, finding the addresses takes longer than the wait that it saves.
    is_long = product.walk.rows > 1 and product.walk.words > (40 if is_bits else 8)
    tilings = [
        Tiling(
            engine,
            width,
            warps,
            *_depth(product, engine, 1, longest),
            rows=rows,
            by_image=not (is_pooled or in_place),  # it computes some of a ragged batch twice
            prefetches=is_long and only_bits,
            # A pool of pixels' sums is cheaper still: it takes their maximum first.
            paired=product.short_signs and width > 32 and (is_bits or not is_pooled),
        )
        for width in widths
    ]
    tilings.append(
        replace(tilings[0], engine=hardware.engine(product.element, wide=False), staged=False)
    )
    kernel = next(_fitting(product, epilogue, tilings, hardware))
    return _for_hopper(kernel, hardware) if kernel.tiling.engine == "wgmma" else kernel


def _for_hopper(kernel: TensorKernel, hardware: Hardware) -> TensorKernel:
    """Keep enough warps and loads in flight. Each rule won a race on an H100."""
    tiling, epilogue, product = kernel.tiling, kernel.epilogue, kernel.product
    only_bits, is_pooled = not (epilogue.stages or epilogue.value), product.pool != (1, 1)
    if is_pooled:
        return kernel
    if tiling.chunks > 1:
        tiling = replace(tiling, loads_ahead=not only_bits)
    elif only_bits and tiling.width == 32 and tiling.k_slices <= 4:
        tiling = replace(tiling, rows=4)
    if tiling.warps == 4 and _USUAL_BLOCKS * kernel.shared_bytes > hardware.shared_bytes:
        tiling = replace(tiling, warps=4 * _USUAL_BLOCKS)  # one block, with one copy of the weights
    elif tiling.warps == 4 and epilogue.value and epilogue.value.element == "float16":
        tiling = replace(tiling, blocks=_USUAL_BLOCKS)
    return replace(kernel, tiling=tiling)


def pooling_kernel(
    product: Product, epilogue: Epilogue, hardware: Hardware, pool: PoolAfter
) -> TensorKernel:
    """The wide kernel for a stored value, which adds in the same order, with a pair of rows."""
    stored = replace(epilogue, value=epilogue.value or epilogue.bits)
    tiling = wide_kernel(replace(product, short_signs=False), stored, hardware, True).tiling
    tiling = replace(tiling, rows=2, warps=min(tiling.warps, 12))  # it carries numbers in registers
    if tiling.engine == "wgmma" and tiling.warps == 4:
        is_stem = isinstance(pool, OverlappingPool)
        tiling = replace(tiling, blocks=_USUAL_BLOCKS + is_stem, loads_ahead=False)
    return TensorKernel(product, tiling, epilogue, pool)


def in_runs(product: Product) -> Product:
    """Floats of few channels load faster if a row of taps counts as one, filled up to vectors."""
    walk = product.walk
    vector = math.gcd(4, walk.image, walk.down, walk.across, walk.start, walk.row_step)
    is_float = product.element.startswith("float")
    if not (is_float and walk.run > walk.depth and vector > math.gcd(4, walk.depth)):
        return product
    return replace(product, walk=replace(walk, columns=1, depth=round_up(walk.run, vector)))


def _block_shape(product: Product, epilogue: Epilogue, hardware: Hardware, width: int) -> Pair:
    """A thread's rows, and a block's warps: as many as the registers allow, to hide their waits."""
    element, words = product.element, product.walk.words
    only_bits, is_pooled = not (epilogue.stages or epilogue.value), product.pool != (1, 1)
    if hardware.family == "hopper":
        if not is_pooled:
            return 2, 16 if only_bits or element == "float32" else 4
        if only_bits and width <= 64 and element == "bit":
            return 4, 12
        if only_bits and width <= 64 and element == "uint8" and words <= 8:
            return 4, 16
        if element == "float32" and words <= _SHORT_FLOAT32_WORDS:
            return 4, 12
    elif not is_pooled:
        if element == "float32":
            return 2, 8
        if hardware.family == "blackwell" and epilogue.shape[:2] == (1, 1):
            return 2, 4  # a gemm has few rows, and small blocks spread over more multiprocessors
        if element == "uint8" and not only_bits and words > _DEEP_WORDS:
            return 4, 12
    return 4, 8


def narrow_kernel(product: Product, epilogue: Epilogue, hardware: Hardware) -> TensorKernel:
    """For latency: small tiles, and a long depth split among a block's warps."""
    k_slices = ceil_div(product.walk.words, 8)
    splits = 1 if k_slices <= 6 else 4 if k_slices <= 4 * _LONGEST_CHUNK else 8
    engine, rows = hardware.engine(product.element, wide=False), 4
    if product.element == "float32":
        # Summed in the wide kernel's order, an image's result doesn't depend on its batch.
        splits, rows = 1, 2 if product.pool == (1, 1) else 4
    staged = Tiling(engine, 32, max(4, splits), *_depth(product, engine, splits), splits, rows)
    return next(_fitting(product, epilogue, [staged, replace(staged, staged=False)], hardware))


def _fitting(
    product: Product, epilogue: Epilogue, tilings: list[Tiling], hardware: Hardware
) -> Iterator[TensorKernel]:
    kernels = (TensorKernel(product, tiling, epilogue) for tiling in tilings)
    return (k for k in kernels if not k.tiling.staged or k.shared_bytes <= hardware.shared_bytes)


def _depth(
    product: Product, engine: Engine, splits: int, most: int = _LONGEST_CHUNK
) -> tuple[int, int, int]:
    """The vector size, slices and chunks that waste the fewest slices, with the fewest loads."""
    walk = product.walk
    vectors = [size for size in (4, 2, 1) if walk.depth % size == 0]
    # Where a quad takes whole taps, addresses are constants and a pool's windows share loads.
    if walk.words > walk.depth:
        vectors = [size for size in vectors if walk.depth % (4 * size) == 0][:1] or vectors
    # Each chunk waits for its loads, which costs about as much as this many slices.
    wait = 1.5
    if engine == "int8":
        most, wait = _LONGEST_INT8_CHUNK, wait / 8
    elif product.element == "float32":
        most = _LONGEST_FLOAT32_CHUNK
    options = []
    for vector in vectors:
        needed, unit = ceil_div(ceil_div(walk.words, 4 * vector) * vector, 2), ceil_div(vector, 2)
        longest = most if needed <= splits * most else min(most, _LONGEST_OF_SEVERAL)
        for k_slices in range(unit, longest + 1, unit):
            chunks = round_up(ceil_div(needed, k_slices), splits)
            cost = chunks * (k_slices + wait * (1 + k_slices / vector / 12))
            options.append((cost, vector, k_slices, chunks))
    return min(options)[1:]


def column_channels(kernel: TensorKernel) -> np.ndarray:
    """The channel of a tile that each column computes.

    Thread q of a quad gets columns 2q and 2q + 1 of every eight, which should make whole octets.
    """
    width = kernel.tiling.width
    block, quad, odd = np.unravel_index(np.arange(width), (width // 8, 4, 2))
    octet, index = np.divmod(2 * block + odd, OCTET)
    if kernel.tiling.paired:  # the signs of four columns at a time go to the four bytes of a word
        index, byte = np.divmod(2 * block + odd, 4)
        halves, octet = np.divmod(byte, width // 32)
        index += 4 * halves
    thread_channels = width // 4 if kernel.octet_step == OCTET else OCTET
    return np.asarray(quad * thread_channels + octet * kernel.octet_step + index)


def nearest_tf32(numbers: np.ndarray) -> np.ndarray:
    """Numbers as float32, rounded to 11 bits."""
    words = numbers.astype(np.float32).view(np.uint32)
    rounded = (words + np.uint32(0x1000) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.asarray(rounded.clip(-_LARGEST_TF32, _LARGEST_TF32))


def weight_parts(dot: Dot, source: Layout) -> int:
    is_split = source.element == "float32" and (nearest_tf32(dot.weights) != dot.weights).any()
    return 2 if is_split else 1


def make_panels(kernel: TensorKernel, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """One row of words for each tile, from weights [out, words] and bias [classes, channels]."""
    tiling, tiles = kernel.tiling, kernel.channel_tiles
    walk = kernel.product.walk
    taps = weights.reshape(len(weights), walk.rows * walk.columns, -1)
    weights = pad_axis(taps, 2, walk.depth).reshape(len(weights), -1)  # see `in_runs`
    if tiling.engine == "int8":
        bits = np.unpackbits(weights.view(np.uint8), axis=1, bitorder="little")
        weights = np.packbits(bits, axis=1, bitorder="big").view(np.uint32)
    if kernel.multiplies_by_xor:
        bias = bias + twice_the_ones(weights, bias.shape[1])
    columns = pad_axis(weights, 0, tiling.width).reshape(tiles, tiling.width, -1)
    columns = columns[:, column_channels(kernel)]
    ones = np.full((tiles, kernel.columns - tiling.width, weights.shape[1]), 0xFFFFFFFF, np.uint32)
    k_slices = tiling.k_slices * tiling.chunks
    columns = pad_axis(np.concatenate([columns, ones], axis=1), 2, 8 * k_slices)
    if kernel.product.weight_parts == 2:
        whole = columns.view(np.float32).reshape(tiles, kernel.columns, tiling.chunks, -1)
        high = nearest_tf32(whole)
        columns, k_slices = np.concatenate([high, whole - high], 3).view(np.uint32), 2 * k_slices
    # A quad's threads take vectors in turn, and each feeds two of its words to a slice of K.
    by_thread = columns.reshape(tiles, kernel.columns, -1, 4, tiling.vector).swapaxes(2, 3)
    fragments = by_thread.reshape(tiles, kernel.columns // 8, 8, 4, k_slices, 2)
    axes = (0, 4, 1, 5, 2, 3) if tiling.engine == "wgmma" else (0, 4, 1, 2, 3, 5)

    panel = fragments.transpose(axes).reshape(tiles, -1)
    return np.hstack([panel, _border_terms(kernel, bias).reshape(tiles, -1)])


def _border_terms(kernel: TensorKernel, bias: np.ndarray) -> np.ndarray:
    """[tiles, classes, words], such that a quad's threads read neighbouring vectors of four."""
    classes, tiles = len(bias), kernel.channel_tiles
    terms = bias[:, : tiles * kernel.tiling.width].reshape(classes, tiles, -1)
    terms = terms[..., column_channels(kernel)].view(np.uint32).reshape(classes, tiles, -1, 4, 2)
    if kernel.tiling.paired:
        # With 2**15 added, neither half is negative, and its top bit says whether it passes.
        terms = terms[..., :1] + (terms[..., 1:] << 16) + np.uint32(0x80008000)
    vectors = terms.swapaxes(2, 3).reshape(classes, tiles, 4, -1, 4).transpose(1, 0, 3, 2, 4)
    return pad_axis(vectors.reshape(tiles, classes, -1), 2, kernel.class_bytes // 4)
