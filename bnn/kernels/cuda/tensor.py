"""Dot products on the tensor cores, as a matrix product whose rows are windows.

Rows are read straight from the padded image, so nothing is unfolded. A dot product doesn't care in
which order its words come, nor the hardware which channel a column is, so the host orders the
weights to suit the threads (see `panels`). Each thread then loads neighbouring words, holds whole
octets of channels and whole pools of windows, and needs no other thread's help to finish them.

Bits are multiplied by AND. With a and w read as 0 or 1, and w' as +1 or -1,

    2 * dot(a, w') = 4 * popcount(a & w) - 2 * popcount(a)

and a column of ones yields popcount(a).
"""

from bnn.kernels.cuda.epilogue import epilogue_function, input_prefetcher
from bnn.kernels.cuda.ptx import (
    DeviceFunction,
    Registers,
    advance,
    await_previous_kernel,
    block_index,
    device_function,
    divide,
    finish_shared_copies,
    float32,
    grid_size,
    int32,
    int64,
    let_next_kernel_start,
    loader,
    mma,
    registers,
    shared_memory,
    show_shared_to_wgmma,
    start_shared_copy,
    storer,
    sync_block,
    sync_warp,
    thread_index,
    unrolled,
    wgmma,
)
from bnn.kernels.cuda.rows import gatherer, locator, member_finder, row_prefetcher
from bnn.kernels.cuda.signs import MOST_MASKS, mask_loader
from bnn.kernels.cuda.specs import OCTET, WARP, Arguments, Fragment, TensorKernel
from bnn.kernels.cuda.windows import class_finder

_MOST_UNROLLED_CHUNKS = 3  # with many more, the assembler runs short of registers


def tensor_kernel(spec: TensorKernel) -> DeviceFunction:
    tiling, (height, width, _) = spec.tiling, spec.epilogue.shape
    splits, is_split = tiling.splits, tiling.splits > 1
    turns, place_count, together = spec.turns, spec.places, spec.images_together
    block_windows, warp_windows, tile_width = spec.block_windows, spec.warp_windows, tiling.width
    thread_channels = tiling.width // 4 if spec.octet_step == OCTET else OCTET
    kind = float32 if spec.epilogue.is_float else int32
    word_count, sum_count = tiling.rows * 2 * tiling.k_slices, spec.sum_count
    number_count = place_count * spec.row_registers

    fetch_panel, await_panel = _panel_fetchers(spec)
    locate, gather = locator(spec), gatherer(spec)
    start_sums = _multiplier(spec, adds=False)
    add_later_chunks = _chunk_adder(spec, gather, _multiplier(spec, adds=True))
    combine, total = _combiner(spec), _totaller(spec)
    fragment = Fragment(place_count, tiling.width // 32, spec.octet_step, tiling.paired)
    load_masks, finish = (
        mask_loader(spec.epilogue, fragment),
        epilogue_function(spec.epilogue, fragment),
    )
    prefetch_rows, prefetch_inputs = (
        row_prefetcher(spec),
        input_prefetcher(spec.epilogue, fragment),
    )
    prefetches, uses_wgmma = tiling.prefetches, tiling.engine == "wgmma"

    def kernel(call: Arguments) -> None:
        let_next_kernel_start()
        channel_tile, worker, _ = block_index()
        warp, lane = divide(thread_index()[0], WARP)
        team, split = divide(warp, splits)
        group, quad = divide(lane, 4)
        channel = channel_tile * tile_width + quad * thread_channels
        words, sums = registers(word_count, int32), registers(sum_count, kind)
        numbers, masks = registers(number_count, kind), registers(MOST_MASKS, int32)
        places, finishing = registers((place_count, 4), int64), registers((place_count, 4), int64)
        panel = fetch_panel(call, channel_tile)
        load_masks(call, masks, channel)

        tile, stride = worker * block_windows, grid_size()[1] * block_windows
        own_window = team * warp_windows + group
        locate(call, places, tile + own_window)
        await_previous_kernel()
        gather(call, words, places, 0, split, quad)
        await_panel()
        sets, _ = divide(call.images + together - 1, together)
        while int32(tile) < int32(sets * height * width):
            for turn in range(turns):
                start_sums(sums, words, panel, split, lane)
                add_later_chunks(call, sums, words, places, turn, panel)
                # The next rows arrive while these are finished.
                is_last = turn == turns - 1
                locate(call, places, tile + own_window + (stride if is_last else 0))
                gather(call, words, places, 0 if is_last else turn + 1, split, quad)
                prefetch_inputs(call, numbers, places, channel)
                if prefetches:
                    prefetch_rows(call, tile + own_window + 2 * stride, quad)
                if uses_wgmma:
                    sync_warp()  # or the assembler puts some loads off until they are needed
                if is_split:
                    combine(sums, split, lane)
                locate(call, finishing, tile + own_window)
                total(numbers, sums, finishing, turn, panel, quad)
            if split == 0:
                finish(call, numbers, finishing, channel, masks)
            tile += stride

    return kernel


def _panel_fetchers(spec: TensorKernel) -> tuple[DeviceFunction, DeviceFunction]:
    """Weights never change, so they are fetched while the previous kernel still runs."""
    panels, panel_bytes, threads = spec.panels, spec.panel_bytes, WARP * spec.tiling.warps
    is_staged, uses_wgmma = spec.tiling.staged, spec.tiling.engine == "wgmma"

    @device_function
    def fetch_panel(call: Arguments, channel_tile: int) -> int:
        panel = call.tables + panels + channel_tile * panel_bytes
        if not is_staged:
            return panel
        offset = 16 * thread_index()[0]
        while offset < panel_bytes:
            start_shared_copy(shared_memory() + offset, panel + offset)
            offset += 16 * threads
        return shared_memory()

    @device_function
    def await_panel() -> None:
        if is_staged:
            finish_shared_copies()
            if uses_wgmma:
                show_shared_to_wgmma()
            sync_block()

    return fetch_panel, await_panel


def _chunk_adder(
    spec: TensorKernel, gather: DeviceFunction, add_sums: DeviceFunction, first: int = 1
) -> DeviceFunction:
    """Load and multiply a warp's chunks, from its `first` on.

    A few chunks get code of their own, whose addresses are constants. The compiler ignores
    `unrolled` on a loop of this size.
    """
    splits = spec.tiling.splits
    count = spec.tiling.chunks // splits
    stop = count if count > _MOST_UNROLLED_CHUNKS else min(first + 1, count)
    goes_on = stop < count
    add_rest = _chunk_adder(spec, gather, add_sums, stop) if goes_on else add_sums

    @device_function
    def add_chunks(
        call: Arguments, sums: Registers, words: Registers, places: Registers, turn: int, panel: int
    ) -> None:
        warp, lane = divide(thread_index()[0], WARP)
        for own in range(first, stop):
            chunk = divide(warp, splits)[1] + own * splits
            gather(call, words, places, turn, chunk, divide(lane, 4)[1])
            add_sums(sums, words, panel, chunk, lane)
        if goes_on:
            add_rest(call, sums, words, places, turn, panel)

    return add_chunks


def _multiplier(spec: TensorKernel, adds: bool) -> DeviceFunction:
    """Multiply a chunk's words by its weights. The sums are [pairs of rows, columns / 8, 4]."""
    element, k_slices, columns = spec.product.element, spec.tiling.k_slices, spec.columns
    slice_bytes, depth, pairs = 32 * columns, 2 * k_slices, spec.tiling.rows // 2
    if spec.tiling.engine == "wgmma":
        multiply_all = wgmma(element, pairs, columns, k_slices, adds)

        @device_function
        def by_group(sums: Registers, words: Registers, panel: int, chunk: int, lane: int) -> None:
            multiply_all(sums, words, panel + chunk * k_slices * slice_bytes)

        return by_group

    multiply, load = mma(element), loader(8, spec.tiling.staged)

    @device_function
    def by_warp(sums: Registers, words: Registers, panel: int, chunk: int, lane: int) -> None:
        weights = registers(2, int32)
        if not adds:
            for at in unrolled(pairs * columns // 2):
                sums[at] = 0
        own_weights = panel + chunk * k_slices * slice_bytes + 8 * lane
        for k_slice in unrolled(k_slices):
            for block in unrolled(columns // 8):
                load(weights, 0, own_weights + k_slice * slice_bytes + block * 8 * WARP)
                for pair in unrolled(pairs):
                    upper = 2 * pair * depth + 2 * k_slice
                    lower, at = upper + depth, pair * (columns // 2) + 4 * block
                    a0, a1, a2, a3 = words[upper], words[lower], words[upper + 1], words[lower + 1]
                    multiply(sums, at, a0, a1, a2, a3, weights[0], weights[1])

    return by_warp


def _combiner(spec: TensorKernel) -> DeviceFunction:
    """Add the sums of the warps that split a tile's depth to those of the first."""
    splits, vectors = spec.tiling.splits, spec.sum_count // 4
    scratch = spec.panel_bytes * spec.tiling.staged
    kind = float32 if spec.epilogue.is_float else int32
    load, store = loader(16, shared=True), storer(16, shared=True)

    @device_function
    def combine(sums: Registers, split: int, lane: int) -> None:
        own, other = shared_memory() + scratch + 16 * lane, registers(4, kind)
        if split:
            for vector in unrolled(vectors):
                store(sums, 4 * vector, own + ((split - 1) * vectors + vector) * 16 * WARP)
        sync_block()
        if split == 0:
            for each in unrolled((splits - 1) * vectors):
                load(other, 0, own + each * 16 * WARP)
                for index in unrolled(4):
                    sums[each % vectors * 4 + index] += other[index]
        sync_block()

    return combine


def _totaller(spec: TensorKernel) -> DeviceFunction:
    """Turn a turn's sums into true dot products, and keep each pool's largest.

    Of paired sums only the top bits count, so their pool is an OR.
    """
    tiling, product = spec.tiling, spec.product
    rows, members, turns, held = tiling.rows, spec.members, spec.turns, spec.row_registers
    pair_sums, ones, (pool_rows, pool_columns) = spec.columns // 2, tiling.width // 2, product.pool
    is_bits, is_paired = product.element == "bit", tiling.paired
    may_differ = product.classes > 1 and not tiling.by_image
    pools_first = product.classes == 1 and not is_paired
    weight_bytes, class_bytes = spec.weight_bytes, spec.class_bytes
    find_member, classify = member_finder(spec), class_finder(product)
    kind = float32 if spec.epilogue.is_float else int32
    load = loader(16, tiling.staged)

    @device_function
    def unbiased(sums: Registers, row: int, index: int) -> float:
        own = row // 2 * pair_sums + row % 2 * 2
        if is_paired:
            number = int32(sums[own + 4 * index] + (sums[own + 4 * index + 1] << 16))
        else:
            number = sums[own + index // 2 * 4 + index % 2]
        if is_bits:
            return int32(4 * number - int32(sums[own + ones] * (0x20002 if is_paired else 2)))
        return number

    @device_function
    def total(
        numbers: Registers, sums: Registers, places: Registers, turn: int, panel: int, quad: int
    ) -> None:
        bias, classes = registers(4, kind), registers(rows, int32)
        for row in unrolled(rows):
            place, (down, across) = row // members, find_member(turn, row)
            y, x = places[place, 1] * pool_rows + down, places[place, 2] * pool_columns + across
            classes[row] = classify(y, x)
        for four in unrolled(held // 4):
            for row in unrolled(rows):
                terms = advance(panel, classes[row] * class_bytes + 16 * quad) + weight_bytes
                if row == 0 or may_differ:
                    load(bias, 0, terms + 64 * four)
                for index in unrolled(4):
                    number = unbiased(sums, row, 4 * four + index)
                    at = row // members * held + 4 * four + index
                    if not pools_first:
                        number = kind(number + bias[index])
                    if turn or row % members:
                        number = (
                            int32(numbers[at] | number) if is_paired else max(numbers[at], number)
                        )
                    if pools_first and turn == turns - 1 and row % members == members - 1:
                        number = kind(number + bias[index])
                    numbers[at] = number

    return total
