"""Dot products on the tensor cores, as a matrix product whose rows are windows.

Rows are read straight from the padded image, so nothing is unfolded. A dot product doesn't care in
which order its words come, nor the hardware which channel a column is, so the host orders the
weights to suit the threads (see `panels`). Each thread then loads neighbouring words, holds whole
octets of channels and whole pools of windows, and needs no other thread's help to finish them.

Only the multiplication differs between cards: see `engines`.
"""

from bnn.kernels.cuda.courses import course
from bnn.kernels.cuda.engines import multiplier, sum_reader
from bnn.kernels.cuda.ptx import (
    advance,
    await_previous_kernel,
    block_index,
    device_function,
    divide,
    finish_shared_copies,
    float32,
    int32,
    int64,
    let_next_kernel_start,
    loader,
    registers,
    shared_memory,
    show_shared_to_wgmma,
    start_shared_copy,
    storer,
    sync_block,
    sync_warp,
    thread_index,
    unrolled,
)
from bnn.kernels.cuda.rows import gatherer, member_finder, row_prefetcher, window_prefetcher
from bnn.kernels.cuda.tensor_specs import SquarePool, TensorKernel
from bnn.kernels.gpu.epilogue import input_prefetcher
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.signs import MOST_MASKS, mask_loader
from bnn.kernels.gpu.specs import OCTET, WARP, Arguments, Fragment
from bnn.kernels.gpu.windows import class_finder

_MOST_UNROLLED_CHUNKS = 3  # with many more, the assembler runs short of registers


def tensor_kernel(spec: TensorKernel) -> DeviceFunction:
    tiling, held = spec.tiling, spec.row_registers
    splits, is_split = tiling.splits, tiling.splits > 1
    turns, place_count, tile_width = spec.turns, spec.places, tiling.width
    thread_channels = tiling.width // 4 if spec.octet_step == OCTET else OCTET
    kind = float32 if spec.epilogue.is_float else int32
    word_count, sum_count = tiling.rows * 2 * tiling.k_slices, spec.sum_count
    number_count = place_count * spec.row_registers

    fetch_panel, await_panel = _panel_fetchers(spec)
    gather = gatherer(spec)
    multiply = (_loading_ahead if tiling.loads_ahead else _loading_in_turn)(spec, gather)
    combine, total = _combiner(spec), _totaller(spec)
    fragment = Fragment(place_count, tiling.width // 32, spec.octet_step, tiling.paired)
    load_masks, (plan, locate, finish) = (
        mask_loader(spec.epilogue, fragment),
        course(spec, fragment),
    )
    carried_kind = float32 if isinstance(spec.pool_after, SquarePool) else kind
    prefetch_rows, prefetch_inputs = (
        row_prefetcher(spec),
        input_prefetcher(spec.epilogue, fragment),
    )
    prefetch_windows = window_prefetcher(spec)
    prefetches, uses_wgmma = tiling.prefetches, tiling.engine == "wgmma"

    def kernel(call: Arguments) -> None:
        let_next_kernel_start()
        channel_tile = block_index()[0]
        warp, lane = divide(thread_index()[0], WARP)
        team, split = divide(warp, splits)
        group, quad = divide(lane, 4)
        channel = channel_tile * tile_width + quad * thread_channels
        words, sums = registers(word_count, int32), registers(sum_count, kind)
        numbers, masks = registers(number_count, kind), registers(MOST_MASKS, int32)
        places, finishing = registers((place_count, 4), int64), registers((place_count, 4), int64)
        carried = registers(held, carried_kind)
        for at in unrolled(held):
            carried[at] = 0
        panel = fetch_panel(call, channel_tile)
        load_masks(call, masks, channel)

        step, stop, stride, own = plan(call, team, group)
        locate(call, places, step + own)
        await_previous_kernel()
        gather(call, words, places, 0, split, quad)
        await_panel()
        while int32(step) < int32(stop):
            for turn in range(turns):
                multiply(call, sums, words, places, turn, panel)
                # The next rows arrive while these are finished.
                is_last = turn == turns - 1
                locate(call, places, step + own + (stride if is_last else 0))
                gather(call, words, places, 0 if is_last else turn + 1, split, quad)
                prefetch_windows(call, places, quad)
                prefetch_inputs(call, numbers, places, channel)
                if prefetches:
                    prefetch_rows(call, step + own + 2 * stride, quad)
                if uses_wgmma:
                    sync_warp()  # or the assembler puts some loads off until they are needed
                if is_split:
                    combine(sums, split, lane)
                locate(call, finishing, step + own)
                total(numbers, sums, finishing, turn, panel, quad)
            if split == 0:
                finish(call, numbers, finishing, channel, masks, carried, step, own)
            step += stride

    return kernel


def _panel_fetchers(spec: TensorKernel) -> tuple[DeviceFunction, DeviceFunction]:
    """Weights never change, so they are fetched while the previous kernel still runs."""
    panels, panel_bytes, threads = spec.panels, spec.panel_bytes, WARP * spec.tiling.warps
    is_staged, uses_wgmma = spec.tiling.staged, spec.tiling.engine == "wgmma"
    copies_directly = spec.tiling.engine != "turing"  # which has to go through registers
    load_quad, store_quad = loader(16), storer(16, shared=True)

    @device_function
    def fetch_panel(call: Arguments, channel_tile: int) -> int:
        panel = call.tables + panels + channel_tile * panel_bytes
        if not is_staged:
            return panel
        offset, words = 16 * thread_index()[0], registers(4, int32)
        while offset < panel_bytes:
            if copies_directly:
                start_shared_copy(shared_memory() + offset, panel + offset)
            else:
                load_quad(words, 0, panel + offset)
                store_quad(words, 0, shared_memory() + offset)
            offset += 16 * threads
        return shared_memory()

    @device_function
    def await_panel() -> None:
        if is_staged:
            if copies_directly:
                finish_shared_copies()
            if uses_wgmma:
                show_shared_to_wgmma()
            sync_block()

    return fetch_panel, await_panel


def _loading_in_turn(spec: TensorKernel, gather: DeviceFunction) -> DeviceFunction:
    """Multiply all of a warp's chunks, of which `words` holds the first."""
    start_sums, splits = multiplier(spec, adds=False), spec.tiling.splits
    add_later_chunks = _chunk_adder(spec, gather, multiplier(spec, adds=True))

    @device_function
    def multiply(
        call: Arguments, sums: Registers, words: Registers, places: Registers, turn: int, panel: int
    ) -> None:
        warp, lane = divide(thread_index()[0], WARP)
        start_sums(sums, words, panel, divide(warp, splits)[1], lane)
        add_later_chunks(call, sums, words, places, turn, panel)

    return multiply


def _loading_ahead(spec: TensorKernel, gather: DeviceFunction) -> DeviceFunction:
    """The same, for a warp that has all of two or more chunks, and registers for two."""
    start_sums, add_sums = multiplier(spec, adds=False), multiplier(spec, adds=True)
    last, word_count = spec.tiling.chunks - 1, spec.tiling.rows * 2 * spec.tiling.k_slices

    @device_function
    def multiply(
        call: Arguments, sums: Registers, words: Registers, places: Registers, turn: int, panel: int
    ) -> None:
        ahead, (_, lane) = registers(word_count, int32), divide(thread_index()[0], WARP)
        gather(call, ahead, places, turn, 1, divide(lane, 4)[1])
        start_sums(sums, words, panel, 0, lane)
        for chunk in range(1, last):
            for at in unrolled(word_count):
                words[at] = ahead[at]
            gather(call, ahead, places, turn, chunk + 1, divide(lane, 4)[1])
            add_sums(sums, words, panel, chunk, lane)
        add_sums(sums, ahead, panel, last, lane)

    return multiply


def _chunk_adder(
    spec: TensorKernel, gather: DeviceFunction, add_sums: DeviceFunction, first: int = 1
) -> DeviceFunction:
    """Load and multiply a warp's chunks, from its `first` on.

    A few chunks get code of their own, whose addresses are constants. The compiler ignores
    `unrolled` on a loop of this size.
    """
    splits = spec.tiling.splits
    count = spec.tiling.chunks // splits
    is_long = spec.tiling.engine == "int8"  # eight times the instructions
    stop = count if count > _MOST_UNROLLED_CHUNKS or is_long else min(first + 1, count)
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
    (pool_rows, pool_columns), is_paired, unbiased = product.pool, tiling.paired, sum_reader(spec)
    may_differ = product.classes > 1 and not tiling.by_image
    pools_first = product.classes == 1 and not is_paired
    weight_bytes, class_bytes = spec.weight_bytes, spec.class_bytes
    find_member, classify = member_finder(spec), class_finder(product)
    kind = float32 if spec.epilogue.is_float else int32
    load = loader(16, tiling.staged)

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
