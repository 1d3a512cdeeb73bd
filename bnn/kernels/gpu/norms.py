"""Layer norm, and softmax over groups of channels.

Both make (x - centre) * factor of each number, with an exponential in between for a softmax. A team
of threads finds those two from all the channels of a group, and then writes its own octets of it.
Where threads can't communicate, each is a team by itself.
"""

import math

import numpy as np

from bnn.kernels.gpu.elements import reader
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    as_float,
    as_word,
    device_function,
    divide,
    exchanger,
    exp,
    float32,
    fused_multiply_add,
    int32,
    log,
    minimum,
    reciprocal_root,
    registers,
    thread_index,
    unrolled,
)
from bnn.kernels.gpu.specs import OCTET, Arguments, NormKernel
from bnn.operations import LayerNorm, Softmax
from bnn.packing import ceil_div

_LONGEST_FLOAT32_SUM = 512


def norm(spec: NormKernel, finish: DeviceFunction) -> DeviceFunction:
    read, channels, width = reader(spec.source), spec.source.shape[2], spec.width
    team, octets, size, step = spec.team, spec.octets, spec.octets * OCTET, spec.team * OCTET
    if isinstance(spec.norm, Softmax):
        measure, apply = _softmax(spec, spec.norm)
    else:
        measure, apply = _layer_norm(spec, spec.norm)

    @device_function
    def visit_once(call: Arguments, places: Registers, octet: int, stop: int, stride: int) -> None:
        numbers, found = registers(size, float32), registers(2, float32)
        image, y, x, channel = places[0, 0], places[0, 1], places[0, 2], _member(team) * OCTET
        for turn in unrolled(octets):
            read(numbers, turn * OCTET, call.source, image, y, x, channel + turn * step)
        measure(call, found, numbers, places, 0)
        for at in unrolled(size):
            numbers[at] = apply(numbers[at] - found[0], found[1])
        finish(call, numbers, places, channel)

    @device_function
    def visit(call: Arguments, places: Registers, octet: int, stop: int, stride: int) -> None:
        seen, numbers = registers(OCTET, float32), registers(OCTET, float32)
        found, measured = registers(2, float32), -1  # the centre and the factor, and of which group
        first = octet - _member(team)  # a team stays together, whichever octets there are
        while int32(first) < int32(stop):
            channel = (first + _member(team)) * OCTET
            read(seen, 0, call.source, places[0, 0], places[0, 1], places[0, 2], channel)
            for index in unrolled(OCTET):
                numbers[index] = 0
            group, _ = divide(first * OCTET, width)
            while int32(group * width) < minimum(minimum(first + team, stop) * OCTET, channels):
                if int32(group) != int32(measured):
                    measure(call, found, seen, places, group * width)
                    measured = group
                for index in unrolled(OCTET):
                    if int32(channel + index) >= int32(group * width):  # a later group overwrites
                        numbers[index] = apply(seen[index] - found[0], found[1])
                group += 1
            if int32(channel) < int32(stop * OCTET):
                finish(call, numbers, places, channel)
            first += stride

    return visit_once if spec.holds_pixel else visit


@device_function
def _member(team: int) -> int:
    return thread_index()[0] & team - 1


def team_combiner(team: int, combine: DeviceFunction) -> DeviceFunction:
    """`all_of(number)` gives each of a team the same combination of all their floats."""
    if team == 1:
        return _itself
    exchange, rounds = exchanger(team), team.bit_length() - 1

    @device_function
    def all_of(number: float) -> float:
        for each in unrolled(rounds):
            number = combine(number, as_float(exchange(as_word(number), 1 << each)))
        return number

    return all_of


def _reducer(spec: NormKernel, term: DeviceFunction | None) -> DeviceFunction:
    """`reduce(call, held, places, first channel, centre)` sums a group's `term(x - centre)`.

    With no term, it finds the largest x. It reads the group, unless the team has `held` it all.
    """
    read, width, team, step = reader(spec.source), spec.width, spec.team, spec.team * OCTET
    is_sum, is_ragged = term is not None, width % step != 0
    turns = ceil_div(width + (OCTET - 1) * (spec.groups > 1 and width % OCTET != 0), step)
    is_held = spec.holds_pixel
    each_turn = unrolled if is_held else range
    kind = np.float64 if is_sum and turns > _LONGEST_FLOAT32_SUM else float32
    start, of_each = -0.0 if is_sum else -math.inf, term or _itself  # adding -0 is free
    combine = plus if is_sum else larger
    all_of = team_combiner(team, combine)

    @device_function
    def reduce(
        call: Arguments, held: Registers, places: Registers, first: int, centre: float
    ) -> float:
        totals, seen = registers(OCTET, kind), registers(OCTET, float32)
        for index in unrolled(OCTET):
            totals[index] = start
        for turn in each_turn(turns):
            channel = (first & -OCTET) + _member(team) * OCTET + turn * step
            if not is_held:
                read(seen, 0, call.source, places[0, 0], places[0, 1], places[0, 2], channel)
            for index in unrolled(OCTET):
                within = int32(channel + index - first)
                number = held[turn * OCTET + index] if is_held else seen[index]
                if not is_ragged or (within >= 0) & (within < width):
                    totals[index] = combine(totals[index], of_each(number - centre))
        for index in unrolled(OCTET - 1):
            totals[0] = combine(totals[0], totals[index + 1])
        return all_of(float32(totals[0]))

    return reduce


@device_function
def plus(a: float, b: float) -> float:
    return a + b


@device_function
def larger(a: float, b: float) -> float:
    return max(a, b)


@device_function
def _itself(x: float) -> float:
    return x


@device_function
def _square(x: float) -> float:
    return x * x


def _softmax(spec: NormKernel, softmax: Softmax) -> tuple[DeviceFunction, DeviceFunction]:
    """How a group is measured, and what then becomes of each x - centre."""
    largest, total, is_log = _reducer(spec, None), _reducer(spec, exp), softmax.log

    @device_function
    def measure(
        call: Arguments, found: Registers, held: Registers, places: Registers, first: int
    ) -> None:
        found[0] = largest(call, held, places, first, float32(0))
        powers = total(call, held, places, first, found[0])
        found[1] = log(powers) if is_log else float32(1) / powers

    @device_function
    def apply(x: float, factor: float) -> float:
        return x - factor if is_log else exp(x) * factor

    return measure, apply


def _layer_norm(spec: NormKernel, layer: LayerNorm) -> tuple[DeviceFunction, DeviceFunction]:
    total, squares = _reducer(spec, _itself), _reducer(spec, _square)
    width, epsilon, is_centred = spec.source.shape[2], layer.epsilon, layer.centred
    share = 1 / width

    @device_function
    def mean(whole: float) -> float:
        """A true division is a call, which costs registers."""
        guess = whole * float32(share)
        missed = fused_multiply_add(guess, float32(-width), whole)
        return guess + missed * float32(share) if missed == missed else guess

    @device_function
    def measure(
        call: Arguments, found: Registers, held: Registers, places: Registers, first: int
    ) -> None:
        found[0] = mean(total(call, held, places, first, float32(0))) if is_centred else float32(0)
        variance = mean(squares(call, held, places, first, found[0]))
        found[1] = reciprocal_root(variance + float32(epsilon))

    @device_function
    def apply(x: float, factor: float) -> float:
        return x * factor

    return measure, apply
