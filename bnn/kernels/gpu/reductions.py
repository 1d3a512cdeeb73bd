"""Pools over a window or over the channels."""

import math

import numpy as np

from bnn.kernels.gpu.elements import reader
from bnn.kernels.gpu.epilogue import set_place, stage_applier
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    device_function,
    divide,
    float32,
    int32,
    int64,
    maximum,
    minimum,
    registers,
    unrolled,
)
from bnn.kernels.gpu.specs import OCTET, Arguments, ChannelPooling, Epilogue, Fragment, Pooling

_LONGEST_FLOAT32_SUM = 64


def pool(spec: Pooling, epilogue: Epilogue, together: int) -> DeviceFunction:
    read, (height, width, _) = reader(spec.source), spec.source.shape
    window, is_mean, counts_padding = spec.pool.window, spec.pool.mean, spec.pool.count_padding
    (rows, columns), (down, across), (top, left, _, _) = window.size, window.stride, window.padding
    kind, size = float32 if epilogue.is_float else int32, together * OCTET
    total_kind = np.float64 if is_mean and window.taps > _LONGEST_FLOAT32_SUM else kind
    start = 0 if is_mean else -math.inf if epilogue.is_float else -(1 << 31)
    is_padded = any(window.padding)
    taps = unrolled if window.taps <= 9 else range
    transform = stage_applier(spec.source_stages, epilogue, Fragment(together))

    @device_function
    def compute(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        totals, seen = registers(size, total_kind), registers(size, kind)
        for at in unrolled(size):
            totals[at] = start
        taps_at = registers((together, 4), int64)
        first_y, first_x = places[0, 1] * down - top, places[0, 2] * across - left
        counted = 0
        for tap in taps(rows * columns):
            row, column = divide(tap, columns)
            # A tap in the padding reads the nearest pixel, which is in the window too.
            wanted_y, wanted_x = int32(first_y + row), int32(first_x + column)
            y = minimum(maximum(wanted_y, 0), height - 1) if is_padded else wanted_y
            x = minimum(maximum(wanted_x, 0), width - 1) if is_padded else wanted_x
            inside = (y == wanted_y) & (x == wanted_x)
            counted += inside | counts_padding
            for place in unrolled(together):
                read(seen, place * OCTET, call.source, places[place, 0], y, x, channel)
                set_place(taps_at, place, places[place, 0], y, x, False)
            transform(call, seen, taps_at, channel)
            for at in unrolled(size):
                if is_mean:
                    totals[at] += seen[at] if inside else kind(0)
                else:
                    totals[at] = max(totals[at], seen[at])
        for at in unrolled(size):
            if is_mean:
                numbers[at] = totals[at] / float32(int32(counted))
            else:
                numbers[at] = totals[at]

    return compute


def channel_pool(spec: ChannelPooling, epilogue: Epilogue, together: int) -> DeviceFunction:
    """A thread reduces whole pixels, in eight partial results."""
    read, channels, is_mean = reader(spec.source), spec.source.shape[2], spec.mean
    kind, size = float32 if epilogue.is_float else int32, together * OCTET
    total_kind = np.float64 if is_mean and channels > OCTET * _LONGEST_FLOAT32_SUM else kind
    start = 0 if is_mean else -math.inf if epilogue.is_float else -(1 << 31)

    @device_function
    def combine(total: float, number: float) -> float:
        return total + number if is_mean else max(total, number)

    @device_function
    def compute(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        totals, seen = registers(size, total_kind), registers(OCTET, kind)
        for at in unrolled(size):
            totals[at], numbers[at] = start, 0
        for first in range(0, channels, OCTET):
            for place in unrolled(together):
                read(seen, 0, call.source, places[place, 0], places[0, 1], places[0, 2], first)
                for index in unrolled(OCTET):
                    if int32(first + index) < channels:
                        at = place * OCTET + index
                        totals[at] = combine(totals[at], seen[index])
        for place in unrolled(together):
            at = place * OCTET
            for index in unrolled(OCTET - 1):
                totals[at] = combine(totals[at], totals[at + 1 + index])
            if is_mean:
                numbers[at] = totals[at] / float32(channels)
            else:
                numbers[at] = totals[at]

    return compute
