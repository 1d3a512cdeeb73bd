"""The epilogue of every kernel: stages, the comparison with thresholds, and the stores.

A thread holds `numbers` as [places, octets, 8]. A place is an image, a row, a column, and whether
it is to be stored: a thread with nothing to do repeats a real place. The thread's octets start at
`channel`, and lie `octet_step` channels apart.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from bnn.expressions import Expression, as_function, other_input
from bnn.kernels.gpu import primitives, specs
from bnn.kernels.gpu.elements import addresser, load_octet, load_quad, reader, writer
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    advance,
    device_function,
    float32,
    int32,
    loader,
    minimum,
    prefetch,
    registers,
    rounded_difference,
    rounded_product,
    unrolled,
)
from bnn.kernels.gpu.signs import bit_storer
from bnn.kernels.gpu.specs import (
    OCTET,
    Arguments,
    Epilogue,
    ExpressionStage,
    Fragment,
    LevelsStage,
)
from bnn.kernels.layout import Layout

_PRIMITIVES = {
    "add": primitives.rounded_sum,
    "subtract": rounded_difference,
    "multiply": rounded_product,
    "divide": primitives.rounded_quotient,
    "maximum": device_function(lambda a, b: b if a <= b else a),
    "minimum": device_function(lambda a, b: b if a >= b else a),
    "prelu": device_function(lambda x, slope: x if x > float32(0) else rounded_product(x, slope)),
    "bit": device_function(lambda x, k: float32(int32(int32(x) >> int32(k) & 1))),
    "round": primitives.nearest_whole,
    "sqrt": primitives.sqrt,
    "exp": primitives.exp,
    "log": primitives.log,
    "tanh": primitives.tanh,
    "erf": primitives.erf,
}
INPUTS = [
    device_function(lambda call: call.source),
    device_function(lambda call: call.input_1),
    device_function(lambda call: call.input_2),
    device_function(lambda call: call.input_3),
]


@device_function
def _nothing(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
    pass


_unread = device_function(lambda numbers, at, base, image, y, x, channel: None)


@device_function
def set_place(places: Registers, at: int, image: int, y: int, x: int, is_stored: bool) -> None:
    places[at, 0], places[at, 1], places[at, 2], places[at, 3] = image, y, x, is_stored


def epilogue_function(
    epilogue: Epilogue, fragment: Fragment, own_storer: Callable[..., Any] | None = None
) -> DeviceFunction:
    """`finish(call, numbers, places, channel, masks)`, with the masks from `signs.mask_loader`."""
    transform = stage_applier(epilogue.stages, epilogue, fragment)
    has_stages, has_bits = bool(epilogue.stages), bool(epilogue.bits)
    store_bits = bit_storer(epilogue, fragment) if has_bits else _nothing
    store_values = (own_storer or value_storer)(epilogue, fragment) if epilogue.value else _nothing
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


def stage_applier(
    stages: tuple[specs.Stage, ...], epilogue: Epilogue, fragment: Fragment
) -> DeviceFunction:
    """`transform(call, numbers, places, channel)` passes float32 numbers through the stages."""
    return _in_turn([_STAGES[type(stage)](stage, epilogue, fragment) for stage in stages])


def input_prefetcher(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """`fetch(call, numbers, places, channel)` draws what the stages will read into the cache."""
    place_count, octets, octet_step, _ = fragment

    def prefetcher(index: int, layout: Layout) -> DeviceFunction:
        address, base, last_channel = addresser(layout), INPUTS[index], layout.shape[2] - 1

        @device_function
        def fetch(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
            for at in unrolled(place_count * octets):
                place, first = at // octets, channel + at % octets * octet_step
                image, y, x = places[place, 0], places[place, 1], places[place, 2]
                prefetch(address(base(call), image, y, x, minimum(first, last_channel)))

        return fetch

    return _in_turn([prefetcher(*each) for each in enumerate(epilogue.others, 1)])


def _in_turn(functions: list[DeviceFunction]) -> DeviceFunction:
    if len(functions) < 2:
        return functions[0] if functions else _nothing
    first, rest = functions[0], _in_turn(functions[1:])

    @device_function
    def both(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        first(call, numbers, places, channel)
        rest(call, numbers, places, channel)

    return both


@cache
def evaluator(expression: Expression) -> DeviceFunction:
    return device_function(as_function(expression, _PRIMITIVES, f"rows[{OCTET} * {{}} + at]"))


def _elementwise(stage: ExpressionStage, epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    place_count, octets, octet_step, _ = fragment
    table, rows, row_bytes = stage.table, stage.rows, epilogue.row_bytes
    evaluate, other = evaluator(stage.expression), other_input(stage.expression)
    read, base = reader(epilogue.others[other - 1]) if other else _unread, INPUTS[other]
    room, held, read_count = max(rows, 1) * OCTET, place_count * OCTET, place_count * bool(other)

    @device_function
    def transform(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        constants, seen = registers(room, float32), registers(held, float32)
        for octet in unrolled(octets):
            column = advance(call.tables, 4 * channel) + table + 4 * octet * octet_step
            for quad in unrolled(2 * rows):
                load_quad(constants, 4 * quad, column + quad // 2 * row_bytes + quad % 2 * 16)
            for place in unrolled(read_count):
                image, y, x = places[place, 0], places[place, 1], places[place, 2]
                read(seen, place * OCTET, base(call), image, y, x, channel + octet * octet_step)
            for each in unrolled(held):
                at = (each // OCTET * octets + octet) * OCTET + each % OCTET
                numbers[at] = evaluate(numbers[at], seen[each], constants, each % OCTET)

    return transform


def _levels(stage: LevelsStage, epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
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


def _even_levels(
    stage: specs.EvenLevelsStage, epilogue: Epilogue, fragment: Fragment
) -> DeviceFunction:
    """Guess the level as `Levels.guess` describes, and compare with the two bounds there."""
    place_count, octets, octet_step, _ = fragment
    table, bounds, channel_bytes = stage.table, stage.bounds, stage.channel_bytes
    low, highest, row_bytes, load = stage.low, stage.count - 2, epilogue.row_bytes, loader(4)

    @device_function
    def count(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        signs, origins = registers(OCTET, float32), registers(OCTET, float32)
        slopes, near = registers(OCTET, float32), registers(2, float32)
        for octet in unrolled(octets):
            first = channel + octet * octet_step
            column = advance(call.tables, 4 * first) + table
            load_octet(signs, column)
            load_octet(origins, column + row_bytes)
            load_octet(slopes, column + 2 * row_bytes)
            for each in unrolled(place_count * OCTET):
                index = each % OCTET
                at = (each // OCTET * octets + octet) * OCTET + index
                y = numbers[at] * signs[index]
                guess = rounded_product(rounded_difference(y, origins[index]), slopes[index])
                level = int32(min(guess, float32(highest)) if guess > float32(0) else float32(0))
                address = advance(call.tables, (first + index) * channel_bytes + 4 * level) + bounds
                load(near, 0, address)
                load(near, 1, address + 4)
                level += int32(y >= near[0]) + int32(y >= near[1])
                numbers[at] = float32(int32(low + level))

    return count


_STAGES: dict[type, Any] = {ExpressionStage: _elementwise, LevelsStage: _levels}
_STAGES[specs.EvenLevelsStage] = _even_levels


def value_storer(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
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
