"""The order in which the tensor kernel's warps take windows, and what they do with the sums.

Plainly, blocks take tiles in turn. A kernel that also does the pool after it gives each warp an
unbroken run of steps instead. In two steps a thread sees a square of 2x2 windows, the upper pair
first, and it carries numbers from step to step.
"""

from typing import NamedTuple

from bnn.kernels.cuda.ptx import (
    as_float,
    as_word,
    block_index,
    device_function,
    divide,
    float32,
    from_lane,
    grid_size,
    int32,
    int64,
    low_half,
    maximum,
    minimum,
    pack_halves,
    registers,
    thread_index,
    unrolled,
)
from bnn.kernels.cuda.rows import locator
from bnn.kernels.cuda.stores import value_storer
from bnn.kernels.cuda.tensor_specs import STRIP, OverlappingPool, SquarePool, TensorKernel
from bnn.kernels.gpu.epilogue import epilogue_function, set_place, stage_applier
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.signs import bit_storer
from bnn.kernels.gpu.specs import WARP, Arguments, Fragment


class Course(NamedTuple):
    """A warp is at position `own + step`, for each step in `range(first, stop, stride)`."""

    plan: DeviceFunction  # (call, team, group) -> first, stop, stride, own
    locate: DeviceFunction  # (call, places, position)
    finish: DeviceFunction  # (call, numbers, places, channel, masks, carried, step, own)


def course(spec: TensorKernel, fragment: Fragment) -> Course:
    match spec.pool_after:
        case OverlappingPool():
            return _down_strips(spec, spec.pool_after, fragment)
        case SquarePool():
            return _by_squares(spec, spec.pool_after, fragment)
    return _by_tiles(spec, fragment)


def _by_tiles(spec: TensorKernel, fragment: Fragment) -> Course:
    (height, width, _), together = spec.epilogue.shape, spec.images_together
    block_windows, warp_windows = spec.block_windows, spec.warp_windows
    finish_places = epilogue_function(spec.epilogue, fragment, value_storer)

    @device_function
    def plan(call: Arguments, team: int, group: int) -> tuple[int, int, int, int]:
        sets, _ = divide(call.images + together - 1, together)
        first, stride = block_index()[1] * block_windows, grid_size()[1] * block_windows
        return first, sets * height * width, stride, team * warp_windows + group

    @device_function
    def finish(
        call: Arguments,
        numbers: Registers,
        places: Registers,
        channel: int,
        masks: Registers,
        carried: Registers,
        step: int,
        own: int,
    ) -> None:
        finish_places(call, numbers, places, channel, masks)

    return Course(plan, locator(spec), finish)


def _in_runs(spec: TensorKernel, lead: int) -> DeviceFunction:
    """Share the squares evenly. A warp first repeats the `lead` steps before its share."""
    warps, squares = spec.tiling.warps, spec.image_squares

    @device_function
    def plan(call: Arguments, team: int, group: int) -> tuple[int, int, int, int]:
        lanes = 8 * warps * grid_size()[1]
        steps = 2 * divide(call.images * squares + lanes - 1, lanes)[0]
        return -lead, steps, 1, (block_index()[1] * warps + team) * steps

    return plan


def _rounder(is_half: bool) -> DeviceFunction:
    """Round a number as storing it would, so that results are those of two kernels."""

    @device_function
    def rounded(number: float) -> float:
        if is_half:
            return low_half(pack_halves(number, number))
        return number

    return rounded


def _by_squares(spec: TensorKernel, pool: SquarePool, fragment: Fragment) -> Course:
    """The stages and bits are those of each window. Only the value is pooled."""
    epilogue, held, is_mean = spec.epilogue, spec.row_registers, pool.mean
    (height, width, _), count = epilogue.shape, 2 * held
    transform, rounded = stage_applier(epilogue.stages, epilogue, fragment), _rounder(pool.is_half)
    store_values = value_storer(epilogue, fragment._replace(places=1))
    has_bits = bool(epilogue.bits)
    store_bits = bit_storer(epilogue, fragment) if has_bits else store_values

    @device_function
    def locate(call: Arguments, places: Registers, position: int) -> None:
        group, _ = divide(thread_index()[0] & WARP - 1, 4)
        image, square = divide(8 * (position >> 1) + group, height * width)
        row, column = divide(square, width)
        for place in unrolled(2):
            y, x = 2 * row + (position & 1), 2 * column + place
            set_place(places, place, minimum(image, call.images - 1), y, x, image < call.images)

    @device_function
    def combine(total: float, number: float) -> float:
        return total + number if is_mean else max(total, number)

    @device_function
    def finish(
        call: Arguments,
        numbers: Registers,
        places: Registers,
        channel: int,
        masks: Registers,
        carried: Registers,
        step: int,
        own: int,
    ) -> None:
        results, pooled = registers(count, float32), registers((1, 4), int64)
        for at in unrolled(count):
            results[at] = float32(numbers[at])
        transform(call, results, places, channel)
        if has_bits:
            store_bits(call, results, places, channel, masks)
        if step & 1:
            for at in unrolled(held):
                total = combine(carried[at], rounded(results[at]))
                total = combine(total, rounded(results[held + at]))
                results[at] = total * float32(0.25) if is_mean else total
            set_place(pooled, 0, places[0, 0], places[0, 1] >> 1, places[0, 2] >> 1, places[0, 3])
            store_values(call, results, pooled, channel)
        else:
            for at in unrolled(held):
                carried[at] = combine(rounded(results[at]), rounded(results[held + at]))

    return Course(_in_runs(spec, lead=0), locate, finish)


def _down_strips(spec: TensorKernel, pool: OverlappingPool, fragment: Fragment) -> Course:
    """A pool of 3x3 is a square, the row above it, and the column to its left.

    A warp goes down a strip of eight squares, so it has carried the row, and the thread to the left
    has the column. The squares of the first row and column only serve their neighbours. A window
    in the padding is replaced by the nearest, which is in the same pool.
    """
    (height, width, _), held, is_float = spec.epilogue.shape, spec.row_registers, pool.is_float
    (last_y, last_x), (top, left) = (size - 1 for size in pool.windows), pool.padding
    strips, strip_steps, rounded = spec.strips, 2 * (height + 1), _rounder(pool.is_half)
    finish_pools = epilogue_function(spec.epilogue, fragment._replace(places=1), value_storer)

    @device_function
    def find(position: int) -> tuple[int, int, int]:
        """The image, the step within the strip, and the pool's column."""
        group, _ = divide(thread_index()[0] & WARP - 1, 4)
        whole_strips, down = divide(maximum(position, 0), strip_steps)
        image, strip = divide(whole_strips, strips)
        return image, down, int32(STRIP * strip + group - 1)

    @device_function
    def locate(call: Arguments, places: Registers, position: int) -> None:
        image, down, column = find(position)
        y = minimum(maximum(down - 1 - top, 0), last_y)
        for place in unrolled(2):
            x = minimum(maximum(2 * column + 1 + place - left, 0), last_x)
            set_place(places, place, minimum(image, call.images - 1), y, x, False)

    @device_function
    def from_the_left(number: float) -> float:
        lane = thread_index()[0] - 4 & WARP - 1
        if is_float:
            return as_float(from_lane(as_word(number), lane))
        return from_lane(number, lane)

    @device_function
    def finish(
        call: Arguments,
        numbers: Registers,
        places: Registers,
        channel: int,
        masks: Registers,
        carried: Registers,
        step: int,
        own: int,
    ) -> None:
        for at in unrolled(held):
            right = numbers[held + at]
            row = max(max(from_the_left(right), numbers[at]), right)
            numbers[at] = max(carried[at], row)
            carried[at] = row if step & 1 else numbers[at]
        if step & 1:
            pooled, (image, down, column) = registers((1, 4), int64), find(own + step)
            is_whole = (int32(step) > 0) & (down > 1) & (thread_index()[0] & WARP - 1 >= 4)
            is_stored = is_whole & (column < width) & (image < call.images)
            set_place(pooled, 0, image, (down >> 1) - 1, column, is_stored)
            for at in unrolled(held):
                numbers[at] = rounded(numbers[at])
            finish_pools(call, numbers, pooled, channel, masks)

    return Course(_in_runs(spec, lead=2), locate, finish)
