"""Dot products on the tensor cores, as a matrix product whose rows are windows.

Rows are read straight from the padded image, so nothing is unfolded. A dot product doesn't care in
which order its words come, nor the hardware which channel a column is, so the host orders the
weights to suit the threads (see `panels`). Each thread then loads neighbouring words, holds whole
octets of channels and whole pools of windows, and needs no other thread's help to finish them.

Bits are multiplied by AND. With a and w read as 0 or 1, and w' as +1 or -1,

    2 * dot(a, w') = 4 * popcount(a & w) - 2 * popcount(a)

and a column of ones yields popcount(a).
"""

from bnn.kernels.cuda.ending import Holding, finisher, set_place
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
    let_next_kernel_start,
    loader,
    minimum,
    mma,
    registers,
    reloader,
    shared_memory,
    show_shared_to_wgmma,
    start_shared_copy,
    storer,
    sync_block,
    thread_index,
    unrolled,
    wgmma,
)
from bnn.kernels.cuda.specs import OCTET, WARP, Arguments, TensorKernel
from bnn.kernels.cuda.windows import class_finder, window_finder
from bnn.packing import ceil_div

ROWS = TensorKernel.ROWS


def tensor_kernel(spec: TensorKernel) -> DeviceFunction:
    tiling, (height, width, _) = spec.tiling, spec.ending.shape
    place_count, held = ROWS // spec.members, tiling.width // 4
    turns = ceil_div(spec.product.pool[0] * spec.product.pool[1], spec.members)
    splits, own_chunks = tiling.splits, tiling.chunks // tiling.splits
    block_windows, tile_width, is_split = spec.block_windows, tiling.width, tiling.splits > 1
    thread_windows, images_per_set = spec.thread_windows, ROWS if tiling.by_image else 1
    thread_channels = held if spec.octet_step == OCTET else OCTET
    kind = float32 if spec.ending.is_float else int32
    word_count, sum_count, number_count = ROWS * 2 * tiling.steps, spec.columns, place_count * held
    chunks = unrolled if own_chunks <= 4 else range
    fetch_panel, gather, total = _panel_fetcher(spec), _gatherer(spec), _totaller(spec)
    start_sums, add_sums = _multiplier(spec, adds=False), _multiplier(spec, adds=True)
    locate, combine = _locator(spec), _combiner(spec)
    finish = finisher(spec.ending, Holding(place_count, held // OCTET, spec.octet_step))

    def kernel(call: Arguments) -> None:
        let_next_kernel_start()
        channel_tile, worker, _ = block_index()
        panel = fetch_panel(call, channel_tile)
        await_previous_kernel()

        warp, lane = divide(thread_index()[0], WARP)
        team, split = divide(warp, splits)
        group, quad = divide(lane, 4)
        own_window = team * 8 * thread_windows + group
        words, sums = registers(word_count, int32), registers(sum_count, kind)
        numbers = registers(number_count, kind)
        places, finishing = registers((place_count, 4), int32), registers((place_count, 4), int32)

        tile, stride = worker * block_windows, grid_size()[1] * block_windows
        locate(call, places, tile + own_window)
        gather(call, words, places, 0, split, quad)
        sets, _ = divide(call.images + images_per_set - 1, images_per_set)
        while int32(tile) < int32(sets * height * width):
            for turn in range(turns):  # a pool of more than four windows takes several
                start_sums(sums, words, panel, split, lane)
                for later in chunks(own_chunks - 1):
                    chunk = split + (later + 1) * splits
                    gather(call, words, places, turn, chunk, quad)
                    add_sums(sums, words, panel, chunk, lane)
                # The next rows arrive while these are finished.
                is_last = turn == turns - 1
                locate(call, places, tile + own_window + (stride if is_last else 0))
                gather(call, words, places, 0 if is_last else turn + 1, split, quad)
                if is_split:
                    combine(sums, split, lane)
                locate(call, finishing, tile + own_window)
                total(numbers, sums, finishing, turn, panel, quad)
            if split == 0:
                finish(call, numbers, finishing, channel_tile * tile_width + quad * thread_channels)
            tile += stride

    return kernel


def _panel_fetcher(spec: TensorKernel) -> DeviceFunction:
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
        finish_shared_copies()
        if uses_wgmma:
            show_shared_to_wgmma()
        sync_block()
        return shared_memory()

    return fetch_panel


def _locator(spec: TensorKernel) -> DeviceFunction:
    """A thread's places: one window of four images, or windows that lie eight apart."""
    height, width, _ = spec.ending.shape
    place_count, by_image = ROWS // spec.members, spec.tiling.by_image

    @device_function
    def locate(call: Arguments, places: Registers, first_window: int) -> None:
        for place in unrolled(place_count):
            image, window = divide(first_window + (0 if by_image else 8 * place), height * width)
            y, x = divide(window, width)
            if by_image:  # the last four overlap those before
                first = minimum(ROWS * image, call.images - ROWS)
                set_place(places, place, first + place, y, x, int32(ROWS * image) < call.images)
            else:
                set_place(places, place, minimum(image, call.images - 1), y, x, image < call.images)

    return locate


def _member_finder(spec: TensorKernel) -> DeviceFunction:
    """Where in its pool a thread's row lies. Spare rows repeat the pool's last window."""
    members, (pool_rows, pool_columns) = spec.members, spec.product.pool

    @device_function
    def find_member(turn: int, row: int) -> tuple[int, int]:
        member = minimum(turn * members + row % members, pool_rows * pool_columns - 1)
        return divide(member, pool_columns)

    return find_member


def _gatherer(spec: TensorKernel) -> DeviceFunction:
    """Load one chunk of each row. A quad's threads take its vectors in turn.

    Past the window's end they load its last vector again, whose weights are zero there.
    """
    walk, vector, depth = spec.product.walk, spec.tiling.vector, 2 * spec.tiling.steps
    columns, row_step, column_step = walk.columns, walk.row_step, walk.column_step
    tap_vectors, last_vector, loads = (
        walk.depth // vector,
        walk.words // vector - 1,
        depth // vector,
    )
    needed = min(loads, last_vector // 4 + 1)
    members, by_image, (pool_rows, pool_columns) = (
        spec.members,
        spec.tiling.by_image,
        spec.product.pool,
    )
    image_bytes, down_bytes, across_bytes = 4 * walk.image, 4 * walk.down, 4 * walk.across
    find_member, find_window = _member_finder(spec), window_finder(spec.product)
    load = loader(4 * vector)

    @device_function
    def gather(
        call: Arguments, words: Registers, places: Registers, turn: int, chunk: int, quad: int
    ) -> None:
        for row in unrolled(ROWS):
            # Rows lie a constant way from their place's first, so they share its addresses.
            place, (down, across) = 0 if by_image else row // members, find_member(turn, row)
            further = row * image_bytes if by_image else down * down_bytes + across * across_bytes
            y, x = places[place, 1] * pool_rows, places[place, 2] * pool_columns
            window = find_window(places[place, 0], y, x)
            for index in unrolled(needed):
                tap, part = divide(
                    minimum(4 * (chunk * loads + index) + quad, last_vector), tap_vectors
                )
                tap_row, tap_column = divide(tap, columns)
                offset = tap_row * row_step + tap_column * column_step + part * vector
                address = advance(call.source, window + 4 * offset) + further
                load(words, row * depth + index * vector, address)
            for index in unrolled(depth - needed * vector):
                words[row * depth + needed * vector + index] = 0

    return gather


def _multiplier(spec: TensorKernel, adds: bool) -> DeviceFunction:
    """Multiply a chunk's words by its weights. The sums are [2 pairs of rows, columns / 8, 4]."""
    element, steps, columns = spec.product.element, spec.tiling.steps, spec.columns
    step_bytes, depth = 32 * columns, 2 * steps
    if spec.tiling.engine == "wgmma":
        multiply_all = wgmma(element, columns, steps, adds)

        @device_function
        def by_group(sums: Registers, words: Registers, panel: int, chunk: int, lane: int) -> None:
            multiply_all(sums, words, panel + chunk * steps * step_bytes)

        return by_group

    multiply, load = mma(element), loader(8, spec.tiling.staged)

    @device_function
    def by_warp(sums: Registers, words: Registers, panel: int, chunk: int, lane: int) -> None:
        weights = registers(2, int32)
        if not adds:
            for at in unrolled(columns):
                sums[at] = 0
        own_weights = panel + chunk * steps * step_bytes + 8 * lane
        for step in unrolled(steps):
            for block in unrolled(columns // 8):
                load(weights, 0, own_weights + step * step_bytes + block * 8 * WARP)
                for pair in unrolled(2):
                    upper = 2 * pair * depth + 2 * step
                    lower, at = upper + depth, pair * (columns // 2) + 4 * block
                    a0, a1, a2, a3 = words[upper], words[lower], words[upper + 1], words[lower + 1]
                    multiply(sums, at, a0, a1, a2, a3, weights[0], weights[1])

    return by_warp


def _combiner(spec: TensorKernel) -> DeviceFunction:
    """Add the sums of the warps that split a tile's depth to those of the first."""
    splits, columns, scratch = (
        spec.tiling.splits,
        spec.columns,
        spec.panel_bytes * spec.tiling.staged,
    )
    kind = float32 if spec.ending.is_float else int32
    load, store = loader(16, shared=True), storer(16, shared=True)

    @device_function
    def combine(sums: Registers, split: int, lane: int) -> None:
        own, other = shared_memory() + scratch + 16 * lane, registers(4, kind)
        if split:
            for quad in unrolled(columns // 4):
                store(sums, 4 * quad, own + ((split - 1) * (columns // 4) + quad) * 16 * WARP)
        sync_block()
        if split == 0:
            for each in unrolled((splits - 1) * (columns // 4)):
                load(other, 0, own + each * 16 * WARP)
                for index in unrolled(4):
                    sums[4 * each % columns + index] += other[index]
        sync_block()

    return combine


def _totaller(spec: TensorKernel) -> DeviceFunction:
    """Turn a turn's sums into true dot products, and keep each pool's largest."""
    members, held, half = spec.members, spec.tiling.width // 4, spec.columns // 2
    is_bits, has_borders = spec.product.element == "bit", spec.product.classes > 1
    turns = ceil_div(spec.product.pool[0] * spec.product.pool[1], members)
    weight_bytes, class_bytes = spec.weight_bytes, spec.class_bytes
    find_member, classify = _member_finder(spec), class_finder(spec.product)
    pool_rows, pool_columns = spec.product.pool
    ALWAYS = spec.tiling.x == 1
    may_differ, reload = has_borders and not spec.tiling.by_image, reloader(spec.tiling.staged)
    kind, load = float32 if spec.ending.is_float else int32, loader(16, spec.tiling.staged)

    @device_function
    def total(
        numbers: Registers, sums: Registers, places: Registers, turn: int, panel: int, quad: int
    ) -> None:
        bias, classes = registers(4, kind), registers(ROWS, int32)
        for row in unrolled(ROWS):
            place, (down, across) = row // members, find_member(turn, row)
            y, x = places[place, 1] * pool_rows + down, places[place, 2] * pool_columns + across
            classes[row] = classify(y, x)
        for four in unrolled(held // 4):
            for row in unrolled(ROWS):
                terms = advance(panel, classes[row] * class_bytes + 16 * quad) + weight_bytes
                if row == 0 or ALWAYS and may_differ:
                    load(bias, 0, terms + 64 * four)
                elif may_differ:  # they seldom do, and shared memory is the busiest unit
                    reload(bias, terms + 64 * four, classes[row] != classes[row - 1])
                own = row // 2 * half + row % 2 * 2
                for index in unrolled(4):
                    column = 4 * four + index
                    number = sums[own + column // 2 * 4 + column % 2]
                    if is_bits:
                        number = int32(4 * number - 2 * sums[own + 2 * held])
                    if has_borders:
                        number = kind(number + bias[index])
                    at = row // members * held + column
                    if turn or row % members:
                        number = max(numbers[at], number)
                    if not has_borders and turn == turns - 1 and row % members == members - 1:
                        number = kind(number + bias[index])
                    numbers[at] = number

    return total
