"""How every kernel ends: stages, the comparison with thresholds, and the stores.

A thread holds `numbers` as [places, octets, 8]. A place is an image, a row, a column, and whether
it is to be stored: a thread with nothing to do repeats a real place. The thread's octets start at
`channel`, and lie `octet_step` channels apart.
"""

from functools import reduce

from bnn.kernels.cuda.elements import addresser, load_octet, reader, writer
from bnn.kernels.cuda.ptx import (
    DeviceFunction,
    Registers,
    advance,
    device_function,
    float32,
    int32,
    minimum,
    prefetch,
    registers,
    rounded_product,
    rounded_quotient,
    rounded_sum,
    unrolled,
)
from bnn.kernels.cuda.signs import bit_storer
from bnn.kernels.cuda.specs import OCTET, Arguments, Epilogue, Fragment, StageSpec


@device_function
def _nothing(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
    pass


@device_function
def set_place(places: Registers, at: int, image: int, y: int, x: int, is_stored: bool) -> None:
    places[at, 0], places[at, 1], places[at, 2], places[at, 3] = image, y, x, is_stored


def epilogue_function(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """`finish(call, numbers, places, channel, masks)`, with the masks from `signs.mask_loader`."""
    stages = [_stage(stage, epilogue, fragment) for stage in epilogue.stages]
    transform = reduce(_followed_by, stages) if stages else _nothing
    has_stages, has_bits = bool(stages), bool(epilogue.bits)
    store_bits = bit_storer(epilogue, fragment) if has_bits else _nothing
    store_values = _store_values(epilogue, fragment) if epilogue.value else _nothing
    size = fragment.places * fragment.octets * OCTET

    @device_function
    def finish(
        call: Arguments, numbers: Registers, places: Registers, channel: int, masks: Registers
    ) -> None:
        if has_stages:
            results = registers(size, float32)
            for index in unrolled(size):
                results[index] = float32(numbers[index])
            transform(call, results, places, channel)
        else:
            results = numbers
        if has_bits:
            store_bits(call, results, places, channel, masks)
        store_values(call, results, places, channel)

    return finish


def addend_prefetcher(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """`fetch(call, places, channel)` draws what `finish` will add into the cache."""
    if not epilogue.addend:
        return device_function(lambda call, places, channel: None)
    address, last_channel = addresser(epilogue.addend), epilogue.shape[2] - 1
    place_count, octets, octet_step, _ = fragment

    @device_function
    def fetch(call: Arguments, places: Registers, channel: int) -> None:
        for at in unrolled(place_count * octets):
            place, first = at // octets, minimum(channel + at % octets * octet_step, last_channel)
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            prefetch(address(call.addend, image, y, x, first))

    return fetch


def _followed_by(first: DeviceFunction, second: DeviceFunction) -> DeviceFunction:
    @device_function
    def both(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        first(call, numbers, places, channel)
        second(call, numbers, places, channel)

    return both


def _stage(stage: StageSpec, epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    if stage.kind == "residual":
        return _residual(epilogue, fragment)
    if stage.kind == "levels":
        return _levels(stage, epilogue, fragment)
    place_count, octets, octet_step, _ = fragment
    table, row_bytes, low, plane = stage.table, epilogue.row_bytes, stage.low, stage.plane
    is_affine, is_leak = stage.kind == "affine", stage.kind == "leak"
    is_quotient = stage.kind == "quotient"

    @device_function
    def transform(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        factors, shifts = registers(OCTET, float32), registers(OCTET, float32)
        for octet in unrolled(octets):
            column = advance(call.tables, 4 * channel) + table + 4 * octet * octet_step
            if is_affine or is_leak or is_quotient:
                load_octet(factors, column)
            if is_affine:
                load_octet(shifts, column + row_bytes)
            for each in unrolled(place_count * OCTET):
                index = each % OCTET
                at = (each // OCTET * octets + octet) * OCTET + index
                x = numbers[at]
                if is_affine:
                    numbers[at] = rounded_sum(rounded_product(x, factors[index]), shifts[index])
                elif is_quotient:
                    numbers[at] = rounded_quotient(x, factors[index])
                elif is_leak:
                    numbers[at] = x if x > float32(0) else rounded_product(x, factors[index])
                else:
                    numbers[at] = float32(int32(int32(x) - low >> plane & 1))

    return transform


def _residual(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    assert epilogue.addend
    read = reader(epilogue.addend)
    place_count, octets, octet_step, _ = fragment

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


def _levels(stage: StageSpec, epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """The table's first row is each channel's sign, and the others are its bounds."""
    place_count, octets, octet_step, _ = fragment
    table, rows, low, row_bytes = stage.table, stage.rows, stage.low, epilogue.row_bytes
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


def _store_values(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    assert epilogue.value
    write = writer(epilogue.value)
    place_count, octets, octet_step, _ = fragment

    @device_function
    def store(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        for place in unrolled(place_count):
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            if places[place, 3]:
                for octet in unrolled(octets):
                    at, first = (place * octets + octet) * OCTET, channel + octet * octet_step
                    write(numbers, at, call.value, image, y, x, first)

    return store
