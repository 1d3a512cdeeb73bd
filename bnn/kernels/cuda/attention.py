"""Binary attention in one kernel, whose scores never leave the registers.

A block puts one head's keys and values into shared memory, and each warp then takes 16 queries.
A thread gets an octet of scores from each tile of keys. The bits of four such octets make a word,
which is just what it must bring to the product with the values, if those are ordered alike.

Scores cost so little that a softmax computes them twice: first for each row's total, which moves
that row's threshold, and then for the bits.
"""

import math

import numpy as np

from bnn.expressions import X, other_input
from bnn.kernels.cuda.attention_specs import SLICE, TILE, TILE_BYTES, WARP_ROWS, AttentionKernel
from bnn.kernels.cuda.bit_tiles import (
    TILE_SUMS,
    own_lane,
    sum_index,
    tile_column,
    tile_multiplier,
    tile_offset,
    transposed,
)
from bnn.kernels.cuda.ptx import (
    as_float,
    as_word,
    await_previous_kernel,
    block_index,
    block_size,
    device_function,
    divide,
    float32,
    fused_multiply_add,
    int32,
    int64,
    let_next_kernel_start,
    loader,
    log,
    maximum,
    minimum,
    quick_power_of_two,
    registers,
    rounded_difference,
    shared_memory,
    shift_in_sign,
    storer,
    sync_block,
    thread_index,
    unrolled,
)
from bnn.kernels.gpu.elements import load_quad, reader
from bnn.kernels.gpu.epilogue import INPUTS, evaluator, set_place
from bnn.kernels.gpu.matmuls import bit_reader
from bnn.kernels.gpu.norms import larger, plus, team_combiner
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.profiled import octet_epilogue
from bnn.kernels.gpu.specs import OCTET, WARP, Arguments, Fragment
from bnn.kernels.layout import Layout
from bnn.operations import MatMul
from bnn.packing import WORD_BITS, ceil_div, round_up

_QUAD = 4
_LOG2_E = 1 / math.log(2)
_LOWEST = float(np.finfo(np.float32).min)
_UNITS, _UNITS_AS_WORD = 2.0**23, 0x4B000000  # the float whose last bit counts 1


def attention_kernel(spec: AttentionKernel) -> DeviceFunction:
    heads, parts = spec.scores.groups, spec.scores.groups * spec.scores.batches
    rows, columns, slices = spec.rows, spec.queries.shape[1], spec.depth_slices
    table, head_bytes, constant_count = spec.table, 4 * (2 + spec.constants), spec.constants
    room, word_count, load_word = OCTET * max(1, spec.constants), 2 * slices, loader(4)
    read_query, fetch = _head_reader(spec.queries, spec.scores), _fetcher(spec)
    find_logits = _logit_finder(spec)
    mix, has_softmax = _mixer(spec, find_logits), spec.softmax
    move_limits = _softmax(spec, find_logits)

    def kernel(call: Arguments) -> None:
        let_next_kernel_start()
        (block, part), image = divide(block_index()[0], parts), block_index()[1]
        batch, head = divide(part, heads)
        group, quad = divide(own_lane(), _QUAD)
        # For each of a thread's two rows: the peak, and the most by which a logit that fails
        # exceeds that.
        limits, flip = registers(4, float32), registers(1, int32)
        constants, entry = registers(room, float32), call.tables + table + head * head_bytes
        load_word(limits, 1, entry)
        load_word(flip, 0, entry + 4)
        for index in unrolled(constant_count):
            load_word(constants, OCTET * index, entry + 8 + 4 * index)
        limits[0], limits[2], limits[3] = 0, 0, limits[1]

        within = divide(thread_index()[0], WARP)[0] * WARP_ROWS
        first_row = block * call.tile_windows + within
        places, queries = registers((2, 4), int64), registers(word_count, int32)
        await_previous_kernel()
        for place in unrolled(2):
            row = int32(first_row + group + WARP_ROWS // 2 * place)
            pixel = batch * rows + minimum(row, rows - 1)
            y, x = divide(pixel, columns)
            set_place(places, place, image, y, x, row < rows)
            for each in unrolled(slices):
                word = _QUAD * each + quad
                queries[2 * each + place] = read_query(call.source, image, pixel, head, word)
        fetch(call, image, batch, head)
        sync_block()
        if int32(within) < call.tile_windows and int32(first_row) < rows:
            if has_softmax:
                move_limits(call, limits, queries, constants, places, head)
            mix(call, limits, flip[0], queries, constants, places, head)

    return kernel


@device_function
def _low_bits(count: int) -> int:
    """A word with that many bits set. Any count will do."""
    return int32((1 << int64(minimum(maximum(count, 0), WORD_BITS))) - 1)


def _head_reader(layout: Layout, product: MatMul) -> DeviceFunction:
    """`read(base, image, pixel, head, word)` gives a word of a head's channels, or what is left."""
    width, columns = layout.shape[2] // product.groups, layout.shape[1]
    read_bits, last = bit_reader(layout, width % WORD_BITS == 0), (width - 1) // WORD_BITS

    @device_function
    def read(base: int, image: int, pixel: int, head: int, word: int) -> int:
        (y, x), start = divide(pixel, columns), head * width + WORD_BITS * minimum(word, last)
        bits = read_bits(base, image, y, x, start, minimum(start + WORD_BITS, (head + 1) * width))
        return int32(bits & _low_bits(width - WORD_BITS * word))

    return read


def _fetcher(spec: AttentionKernel) -> DeviceFunction:
    """In each turn, a warp fetches a tile of keys, and one word of each column of the values."""
    keys, turns, key_bytes = spec.mixing.depth, _QUAD * spec.key_slices, spec.key_bytes
    read_key, read_value = (_head_reader(x, spec.scores) for x in spec.epilogue.others[:2])
    slices, tiles = spec.depth_slices, ceil_div(spec.width, TILE)
    store_four, store_one = storer(16, shared=True), storer(4, shared=True)
    word_count = 4 * slices

    @device_function
    def fetch(call: Arguments, image: int, batch: int, head: int) -> None:
        turn, lane = divide(thread_index()[0], WARP)
        words, values = registers(word_count, int32), registers(tiles, int32)
        while int32(turn) < turns:
            # Keys past the last repeat it. Their weights are cleared, and so are their values.
            for each in unrolled(word_count):
                pixel = batch * keys + minimum(TILE * turn + tile_column(lane, each & 3), keys - 1)
                words[each] = read_key(call.input_1, image, pixel, head, (each & -4) + (lane & 3))
            key_slice, quad = divide(turn, _QUAD)
            key = int32(SLICE * key_slice + TILE * (lane >> 3) + OCTET * quad + (lane & 7))
            for tile in unrolled(tiles):
                pixel = batch * keys + minimum(key, keys - 1)
                values[tile] = read_value(call.input_2, image, pixel, head, tile)
            for each in unrolled(slices):
                tile = shared_memory() + (turn * slices + each) * TILE_BYTES
                store_four(words, 4 * each, tile + 16 * lane)
            for each in unrolled(tiles):
                values[each] = transposed(values[each] if key < keys else int32(0))
                tile = shared_memory() + key_bytes + (key_slice * tiles + each) * TILE_BYTES
                store_one(values, each, tile + tile_offset(lane, quad))
            turn += divide(block_size()[0], WARP)[0]

    return fetch


def _logit_finder(spec: AttentionKernel) -> DeviceFunction:
    """`find(call, logits, queries, constants, places, head, tile)` fills logits [2 rows, 8]."""
    multiply, count_ones = tile_multiplier(spec.scores, spec.engine)
    count_factor, ones_factor, rest = spec.scores.bit_terms
    slices, keys, is_plain = spec.depth_slices, spec.mixing.depth, spec.logit is None
    start, evaluate = _UNITS_AS_WORD * is_plain, evaluator(spec.logit or ("add", X, X))
    other = other_input(spec.logit) if spec.logit else 0
    run = 1 if keys % OCTET else OCTET  # a head's first key may lie anywhere in an octet
    read, base = reader(spec.epilogue.others[other - 1], run), INPUTS[other]
    reads, columns = TILE_SUMS // run * bool(other), spec.queries.shape[1]
    bias_count, head_bytes = len(spec.biases), 4 * round_up(keys, TILE)
    # A kernel can index a tuple only if it has entries.
    targets, tables, pixel_bytes = zip(*spec.biases or [(0, 0, 0)], strict=True)
    room = max(1, bias_count) * TILE_SUMS

    @device_function
    def find(
        call: Arguments,
        logits: Registers,
        queries: Registers,
        constants: Registers,
        places: Registers,
        head: int,
        tile: int,
    ) -> None:
        sums, ones = registers(TILE_SUMS, int32), registers(4, int32)
        key = TILE * tile + OCTET * (own_lane() & 3)
        for each in unrolled(reads):
            place, index = divide(each * run, OCTET)
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            read(logits, each * run, base(call), image, y, x, head * keys + key + index)
        biases, within = registers(room, float32), head * head_bytes + 4 * key
        for each in unrolled(2 * bias_count):
            bias, place = each // 2, each % 2
            pixel = places[place, 1] * columns + places[place, 2]
            address = call.tables + tables[bias] + pixel * pixel_bytes[bias] + within
            load_quad(biases, OCTET * each, address)
            load_quad(biases, OCTET * each + 4, address + 16)
        for at in unrolled(TILE_SUMS):
            sums[at], ones[at & 3] = start, 0
        for each in unrolled(slices):
            address = shared_memory() + (tile * slices + each) * TILE_BYTES
            multiply(sums, 0, queries[2 * each], queries[2 * each + 1], address)
            if not is_plain:
                count_ones(ones, queries[2 * each], queries[2 * each + 1])
        for each in unrolled(TILE_SUMS):
            count = sums[sum_index(each)]
            if is_plain:
                slope = constants[0]
                logits[each] = fused_multiply_add(as_float(count), slope, slope * float32(-_UNITS))
            else:
                for bias in unrolled(bias_count):
                    constants[OCTET * targets[bias]] = biases[TILE_SUMS * bias + each]
                score = int32(count_factor * count + (ones_factor * ones[each >> 3 << 1] + rest))
                logits[each] = evaluate(float32(score), logits[each], constants, 0)

    return find


def _softmax(spec: AttentionKernel, find_logits: DeviceFunction) -> DeviceFunction:
    """A softmax passes a bound if logit - peak passes log(bound) + log(total)."""
    whole_tiles, spare_keys = divmod(spec.mixing.depth, TILE)
    is_plain, unit = spec.logit is None, _LOG2_E if spec.logit is None else 1
    largest, total = team_combiner(_QUAD, larger), team_combiner(_QUAD, plus)

    @device_function
    def power(logit: float, peak: float) -> float:
        return quick_power_of_two(logit if is_plain else (logit - peak) * float32(_LOG2_E))

    @device_function
    def add_terms(peaks: Registers, totals: Registers, logits: Registers) -> None:
        for place in unrolled(2):
            if not is_plain:
                before = peaks[place]
                for index in unrolled(OCTET):
                    peaks[place] = max(peaks[place], logits[OCTET * place + index])
                totals[place] *= power(before, peaks[place])
            for index in unrolled(OCTET):
                totals[place] += power(logits[OCTET * place + index], peaks[place])

    @device_function
    def move_limits(
        call: Arguments,
        limits: Registers,
        queries: Registers,
        constants: Registers,
        places: Registers,
        head: int,
    ) -> None:
        peaks, totals = registers(2, float32), registers(2, float32)
        logits = registers(TILE_SUMS, float32)
        peaks[0], peaks[1], totals[0], totals[1] = _LOWEST, _LOWEST, 0, 0
        for tile in range(whole_tiles):
            find_logits(call, logits, queries, constants, places, head, tile)
            add_terms(peaks, totals, logits)
        if spare_keys:
            find_logits(call, logits, queries, constants, places, head, whole_tiles)
            for each in unrolled(TILE_SUMS):
                if int32(OCTET * (own_lane() & 3) + (each & 7)) >= spare_keys:
                    logits[each] = -math.inf
            add_terms(peaks, totals, logits)
        for place in unrolled(2):
            if not is_plain:
                limits[2 * place] = largest(peaks[place])
                totals[place] *= power(peaks[place], limits[2 * place])
            moved = limits[2 * place + 1] + log(total(totals[place]))
            limits[2 * place + 1] = moved * float32(unit)

    return move_limits


def _mixer(spec: AttentionKernel, find_logits: DeviceFunction) -> DeviceFunction:
    """Turn logits into the bits that weigh the values, multiply those, and finish the sums."""
    multiply, count_ones = tile_multiplier(spec.mixing, spec.engine)
    keys, key_slices, key_bytes = spec.mixing.depth, spec.key_slices, spec.key_bytes
    tiles, finish_tiles = ceil_div(spec.width, TILE), _finisher(spec)
    sum_count = tiles * TILE_SUMS
    has_peaks = spec.softmax and spec.logit is not None
    last_tiles = (keys - 1) % SLICE // TILE + 1  # of the last slice

    @device_function
    def add_bits(weights: Registers, logits: Registers, limits: Registers) -> None:
        for countdown in unrolled(TILE_SUMS):
            each = TILE_SUMS - 1 - countdown
            place = each // OCTET
            logit = logits[each] - limits[2 * place] if has_peaks else logits[each]
            # This is negative if the logit passes. A NaN isn't.
            margin = rounded_difference(limits[2 * place + 1], logit)
            weights[place] = shift_in_sign(weights[place], as_word(margin))

    @device_function
    def real_keys(key_slice: int) -> int:
        """Which bits of a thread's word belong to keys that exist."""
        if keys % SLICE == 0:
            return -1
        real, left = 0, keys - SLICE * key_slice - OCTET * (own_lane() & 3)
        for byte in unrolled(4):
            real |= (_low_bits(left - TILE * byte) & 0xFF) << OCTET * byte
        return int32(real)

    @device_function
    def mix(
        call: Arguments,
        limits: Registers,
        flip: int,
        queries: Registers,
        constants: Registers,
        places: Registers,
        head: int,
    ) -> None:
        sums, ones = registers(sum_count, int32), registers(4, int32)
        logits, weights = registers(TILE_SUMS, float32), registers(2, int32)
        for at in unrolled(sum_count):
            sums[at], ones[at & 3] = 0, 0
        for key_slice in range(key_slices):
            weights[0], weights[1] = 0, 0
            for countdown in unrolled(_QUAD):
                byte = _QUAD - 1 - countdown
                if byte < last_tiles or int32(key_slice) < key_slices - 1:
                    tile = _QUAD * key_slice + byte
                    find_logits(call, logits, queries, constants, places, head, tile)
                    add_bits(weights, logits, limits)
            real = real_keys(key_slice)
            upper, lower = (weights[0] ^ flip) & real, (weights[1] ^ flip) & real
            count_ones(ones, upper, lower)
            for each in unrolled(tiles):
                address = shared_memory() + key_bytes + (key_slice * tiles + each) * TILE_BYTES
                multiply(sums, TILE_SUMS * each, upper, lower, address)
        finish_tiles(call, sums, ones, places, head)

    return mix


def _finisher(spec: AttentionKernel) -> DeviceFunction:
    count_factor, ones_factor, rest = spec.mixing.bit_terms
    width, tiles = spec.width, ceil_div(spec.width, TILE)
    finish, last_octet = octet_epilogue(spec.epilogue, Fragment(2)), (width - 1) // OCTET * OCTET

    @device_function
    def finish_tiles(
        call: Arguments, sums: Registers, ones: Registers, places: Registers, head: int
    ) -> None:
        numbers = registers(TILE_SUMS, int32)
        for tile in unrolled(tiles):
            for each in unrolled(TILE_SUMS):
                count = sums[TILE_SUMS * tile + sum_index(each)]
                numbers[each] = count_factor * count + (ones_factor * ones[each >> 3 << 1] + rest)
            column = int32(TILE * tile + OCTET * (own_lane() & 3))
            if column >= width:
                places[0, 3], places[1, 3] = False, False
            finish(call, numbers, places, head * width + minimum(column, last_octet))

    return finish_tiles
