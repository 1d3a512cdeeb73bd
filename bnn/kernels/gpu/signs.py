"""From numbers to stored bits: collect the channels that miss their bound, and XOR with a mask.

A mask is clear in the channels that are turned round. Spare channels always miss, so they store 0.
"""

from bnn.kernels.gpu.elements import addresser, load_octet
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    advance,
    device_function,
    float32,
    int32,
    loader,
    registers,
    shift_in_sign,
    spread_top_bits,
    storer,
    unrolled,
)
from bnn.kernels.gpu.specs import OCTET, Arguments, Epilogue, Fragment

MOST_MASKS = 4


def mask_loader(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """`load(call, masks, channel)`. A thread that keeps its channels needs it only once."""
    runs = fragment.octets // fragment.run if epilogue.bits else 0
    table, run_bytes, load_mask = epilogue.masks, fragment.octet_step // 8, loader(fragment.run)

    @device_function
    def load(call: Arguments, masks: Registers, channel: int) -> None:
        for index in unrolled(runs):
            load_mask(masks, index, advance(call.tables, channel >> 3) + table + index * run_bytes)

    return load


def bit_storer(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    assert epilogue.bits
    address, slots, store_word = addresser(epilogue.bits), epilogue.bits.slots, storer(fragment.run)
    collect = _pair_collector(fragment) if fragment.paired else _collector(epilogue, fragment)
    collect = collect if epilogue.spans is None else _in_bands(collect, epilogue, fragment)
    runs, octet_step = fragment.octets // fragment.run, fragment.octet_step
    word_count = fragment.places * runs
    always_fits = fragment.octets == 1 or slots % (4 * OCTET * fragment.octets) == 0

    @device_function
    def store(
        call: Arguments, numbers: Registers, places: Registers, channel: int, masks: Registers
    ) -> None:
        words = registers(word_count, int32)
        for at in unrolled(word_count):
            words[at] = 0
        collect(call, words, numbers, channel)
        for at in unrolled(word_count):
            place, first = at // runs, channel + at % runs * octet_step
            image, y, x = places[place, 0], places[place, 1], places[place, 2]
            words[at] ^= masks[at % runs]
            if (places[place, 3] != 0) & (always_fits | (int32(first) < slots)):
                store_word(words, at, address(call.bits, image, y, x, first))

    return store


def _collector(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    place_count, octets, octet_step, _ = fragment
    run, table, has_bounds = fragment.run, epilogue.bounds or 0, epilogue.bounds is not None
    is_float = epilogue.is_float or bool(epilogue.stages)
    kind, held = float32 if is_float else int32, place_count * OCTET
    count = octets * held

    @device_function
    def miss(number: float, bound: float) -> float:
        """Negative if the number misses its bound."""
        if is_float:
            return int32(0) if number >= bound else int32(-1)
        return int32(number - bound) if has_bounds else number

    @device_function
    def collect(call: Arguments, words: Registers, numbers: Registers, channel: int) -> None:
        bounds = registers(OCTET, kind)
        for countdown in unrolled(count):
            octet, each = octets - 1 - countdown // held, countdown % held
            if has_bounds and each == 0:
                column = advance(call.tables, 4 * channel) + table + 4 * octet * octet_step
                load_octet(bounds, column)
            place, index = each // OCTET, OCTET - 1 - each % OCTET
            number = numbers[(place * octets + octet) * OCTET + index]
            at = (place * octets + octet) // run
            words[at] = shift_in_sign(words[at], miss(number, bounds[index]))

    return collect


def _pair_collector(fragment: Fragment) -> DeviceFunction:
    """The top bit of each half of a number is set if its channel passes. Four move at a time."""
    place_count, fours, is_short = fragment.places, 2 * fragment.octets, fragment.octets == 2
    targets = 0x10100101 if is_short else 0x01010101

    @device_function
    def collect(call: Arguments, words: Registers, numbers: Registers, channel: int) -> None:
        for place in unrolled(place_count):
            passed = 0
            for four in unrolled(fours):
                at = 2 * (place * fours + four)
                passed |= spread_top_bits(numbers[at], numbers[at + 1]) & targets << four
            words[place] = ~(passed | passed >> 16) if is_short else ~passed

    return collect


def _in_bands(collect: DeviceFunction, epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """Make the numbers that are past their span miss too, and then `collect` them."""
    place_count, octets, octet_step, is_paired = fragment
    table = (epilogue.spans or 0) + epilogue.row_bytes * is_paired
    loads = octets // 2 if is_paired else octets
    held = loads * OCTET

    @device_function
    def collect_bands(call: Arguments, words: Registers, numbers: Registers, channel: int) -> None:
        spans = registers(OCTET, int32)
        for load in unrolled(loads):
            first = load * octet_step * (1 + is_paired)
            load_octet(spans, advance(call.tables, 4 * channel) + table + 4 * first)
            for each in unrolled(place_count * OCTET):
                start, index = each // OCTET * held, each % OCTET
                if is_paired:  # in the order in which `_pair_collector` takes them
                    at = start + (2 * index + load if loads > 1 else index % 4 * 2 + index // 4)
                    numbers[at] &= ~(numbers[at] - spans[index])
                else:
                    at = start + load * OCTET + index
                    numbers[at] |= ~(numbers[at] - spans[index])
        collect(call, words, numbers, channel)

    return collect_bands
