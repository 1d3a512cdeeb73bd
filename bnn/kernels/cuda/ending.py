"""How every kernel ends: stages, the comparison with thresholds, and the stores.

A thread holds `numbers` as [places, octets, 8]. A place is an image, a row, a column, and whether
it is to be stored: a thread with nothing to do repeats a real place. The thread's octets start at
`channel`, and lie `octet_step` channels apart.
"""

from typing import NamedTuple

from bnn.kernels.cuda.elements import addresser, load_octet, reader, writer
from bnn.kernels.cuda.ptx import (
    DeviceFunction,
    Registers,
    advance,
    device_function,
    float32,
    int32,
    loader,
    registers,
    rounded_product,
    rounded_sum,
    shift_in_sign,
    storer,
    unrolled,
)
from bnn.kernels.cuda.specs import OCTET, Arguments, Ending, StageSpec


class Holding(NamedTuple):
    places: int
    octets: int
    octet_step: int


@device_function
def set_place(places: Registers, at: int, image: int, y: int, x: int, is_stored: bool) -> None:
    places[at, 0], places[at, 1], places[at, 2], places[at, 3] = image, y, x, is_stored


def finisher(ending: Ending, holding: Holding) -> DeviceFunction:
    """`finish(call, numbers, places, channel)`."""
    store = _storing(ending, holding)
    if not ending.stages:
        return store
    size = holding.places * holding.octets * OCTET
    stages = [_stage(stage, ending, holding) for stage in ending.stages]
    rest = store
    for stage in reversed(stages):
        rest = _followed_by(stage, rest)

    @device_function
    def finish(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        floats = registers(size, float32)
        for index in unrolled(size):
            floats[index] = float32(numbers[index])
        rest(call, floats, places, channel)

    return finish


def _followed_by(first: DeviceFunction, second: DeviceFunction) -> DeviceFunction:
    @device_function
    def both(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        first(call, numbers, places, channel)
        second(call, numbers, places, channel)

    return both


def _stage(stage: StageSpec, ending: Ending, holding: Holding) -> DeviceFunction:
    if stage.kind == "residual":
        return _residual(ending, holding)
    if stage.kind == "levels":
        return _levels(stage, ending, holding)
    place_count, octets, octet_step = holding
    table, row_bytes, low, plane = stage.table, ending.row_bytes, stage.low, stage.plane
    is_affine, is_leak = stage.kind == "affine", stage.kind == "leak"

    @device_function
    def transform(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        factors, shifts = registers(OCTET, float32), registers(OCTET, float32)
        for octet in unrolled(octets):
            column = advance(call.tables, 4 * channel) + table + 4 * octet * octet_step
            if is_affine or is_leak:
                load_octet(factors, column)
            if is_affine:
                load_octet(shifts, column + row_bytes)
            for each in unrolled(place_count * OCTET):
                index = each % OCTET
                at = (each // OCTET * octets + octet) * OCTET + index
                x = numbers[at]
                if is_affine:
                    numbers[at] = rounded_sum(rounded_product(x, factors[index]), shifts[index])
                elif is_leak:
                    numbers[at] = x if x > float32(0) else rounded_product(x, factors[index])
                else:
                    numbers[at] = float32(int32(int32(x) - low >> plane & 1))

    return transform


def _residual(ending: Ending, holding: Holding) -> DeviceFunction:
    assert ending.addend
    read = reader(ending.addend)
    place_count, octets, octet_step = holding

    @device_function
    def add(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        other = registers(OCTET, float32)
        for place in unrolled(place_count):
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            for octet in unrolled(octets):
                read(other, 0, call.addend, image, y, x, channel + octet * octet_step)
                for index in unrolled(OCTET):
                    at = (place * octets + octet) * OCTET + index
                    numbers[at] = rounded_sum(numbers[at], other[index])

    return add


def _levels(stage: StageSpec, ending: Ending, holding: Holding) -> DeviceFunction:
    """The table's first row is each channel's sign, and the others are its bounds."""
    place_count, octets, octet_step = holding
    table, rows, low, row_bytes = stage.table, stage.rows, stage.low, ending.row_bytes
    held = place_count * OCTET

    @device_function
    def count(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        row, signed = registers(OCTET, float32), registers(held, float32)
        for octet in unrolled(octets):
            column = advance(call.tables, 4 * channel) + table + 4 * octet * octet_step
            load_octet(row, column)
            for each in unrolled(held):
                at = (each // OCTET * octets + octet) * OCTET + each % OCTET
                signed[each], numbers[at] = numbers[at] * row[each % OCTET], float32(low)
            for level in range(1, rows):
                load_octet(row, column + level * row_bytes)
                for each in unrolled(held):
                    at = (each // OCTET * octets + octet) * OCTET + each % OCTET
                    numbers[at] += float32(signed[each] >= row[each % OCTET])

    return count


def _storing(ending: Ending, holding: Holding) -> DeviceFunction:
    parts = [_store_bits(ending, holding)] if ending.bits else []
    parts += [_store_values(ending, holding)] if ending.value else []
    return parts[0] if len(parts) == 1 else _followed_by(*parts)


def _store_values(ending: Ending, holding: Holding) -> DeviceFunction:
    assert ending.value
    write = writer(ending.value)
    place_count, octets, octet_step = holding

    @device_function
    def store(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        for place in unrolled(place_count):
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            if places[place, 3]:
                for octet in unrolled(octets):
                    at, first = (place * octets + octet) * OCTET, channel + octet * octet_step
                    write(numbers, at, call.value, image, y, x, first)

    return store


def _store_bits(ending: Ending, holding: Holding) -> DeviceFunction:
    """Collect the channels that miss their bound; XOR with the masks turns those into bits."""
    assert ending.bits
    address, slots = addresser(ending.bits), ending.bits.slots
    place_count, octets, octet_step = holding
    run = octets if octet_step == OCTET else 1  # octets that one store takes
    runs = octets // run
    load_mask, store_word = loader(run), storer(run)
    bounds_table, masks_table = ending.bounds or 0, ending.masks
    has_bounds, is_float = ending.bounds is not None, ending.is_float or bool(ending.stages)
    kind, word_count = float32 if is_float else int32, place_count * runs

    @device_function
    def miss(number: float, bound: float) -> float:
        """Negative if the number misses its bound."""
        if is_float:
            return int32(0) if number >= bound else int32(-1)
        return int32(number - bound) if has_bounds else number

    @device_function
    def store(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        bounds, masks = registers(OCTET, kind), registers(runs, int32)
        words = registers(word_count, int32)
        for index in unrolled(word_count):
            words[index] = 0
        for index in unrolled(runs):
            own_masks = advance(call.tables, int32(channel) >> 3) + masks_table
            load_mask(masks, index, own_masks + index * octet_step // 8)
        for countdown in unrolled(octets):
            octet = octets - 1 - countdown
            if has_bounds:
                own_bounds = advance(call.tables, 4 * channel) + bounds_table
                load_octet(bounds, own_bounds + 4 * octet * octet_step)
            for each in unrolled(place_count * OCTET):
                place, index = each // OCTET, OCTET - 1 - each % OCTET
                number = numbers[(place * octets + octet) * OCTET + index]
                at = place * runs + octet // run
                words[at] = shift_in_sign(words[at], miss(number, bounds[index]))
        for at in unrolled(word_count):
            place, first = at // runs, channel + at % runs * octet_step
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            words[at] ^= masks[at % runs]
            if (places[place, 3] != 0) & (int32(first) < slots):
                store_word(words, at, address(call.bits, image, y, x, first))

    return store
