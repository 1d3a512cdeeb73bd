"""The passes that transform a block in place: one for each stage, and softmax."""

import math

from bnn.kernels.cpu.arguments import (
    AccessArguments,
    AffineArguments,
    EvenLevelsArguments,
    LeakArguments,
    LevelsArguments,
    NoArguments,
    PlaneArguments,
    SoftmaxArguments,
)
from bnn.kernels.cpu.jit.compiler import Kernel
from bnn.kernels.cpu.jit.elements import FLOATS, INTEGERS, cell, place, reader
from bnn.kernels.cpu.jit.primitives import Tile, convert, full, load, scalar, store, where
from bnn.kernels.cpu.records import LANES, Block
from bnn.kernels.cpu.targets import Target

FLOAT = Tile("float32")


def cast(target: Target, dtype: str, result: str) -> Kernel:
    held = Tile(dtype, LANES)

    def kernel(_: NoArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                store(address, convert(result, load(held, address)))

    return kernel


def affine(target: Target, dtype: str) -> Kernel:
    held = Tile(dtype, LANES)

    def kernel(stage: AffineArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            scale = load(FLOATS, stage.scales + 4 * (block.channel + lane))
            shift = load(FLOATS, stage.shifts + 4 * (block.channel + lane))
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                store(address, convert("float32", load(held, address)) * scale + shift)

    return kernel


def leak(target: Target) -> Kernel:
    def kernel(stage: LeakArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            slope = load(FLOATS, stage.slopes + 4 * (block.channel + lane))
            for pixel in range(block.pixels):
                x = load(FLOATS, cell(block, pixel, lane))
                store(cell(block, pixel, lane), where(x > 0, x, x * slope))

    return kernel


def quotient(target: Target) -> Kernel:
    def kernel(stage: LeakArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            divisor = load(FLOATS, stage.slopes + 4 * (block.channel + lane))
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                store(address, load(FLOATS, address) / divisor)

    return kernel


def residual(target: Target, element: str) -> Kernel:
    read = reader(element)

    def kernel(addend: AccessArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            channel, count = block.channel + lane, block.channels - lane
            for pixel in range(block.pixels):
                other = convert("float32", read(place(block, pixel), channel, count, addend.offset))
                address = cell(block, pixel, lane)
                store(address, load(FLOATS, address) + other)

    return kernel


def levels(target: Target) -> Kernel:
    """Count the bounds that each float passes. The result is an integer."""

    def kernel(stage: LevelsArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            distance = 4 * (block.channel + lane)
            sign = load(FLOATS, stage.signs + distance)
            for pixel in range(block.pixels):
                x = load(FLOATS, cell(block, pixel, lane)) * sign
                level = full(INTEGERS, stage.low)
                for row in range(stage.bound_count):
                    bounds = load(FLOATS, stage.bounds + row * stage.row_bytes + distance)
                    level += convert("int32", x >= bounds)
                store(cell(block, pixel, lane), level)

    return kernel


def even_levels(target: Target) -> Kernel:
    """The same for many bounds at nearly even steps: guess the level, and correct it by one."""

    def kernel(stage: EvenLevelsArguments, block: Block) -> None:
        highest = stage.bound_count - 2
        for lane in range(block.channels):
            row = stage.rows + (block.channel + lane) * stage.row_bytes
            sign, origin, slope = load(FLOAT, row), load(FLOAT, row + 4), load(FLOAT, row + 8)
            for pixel in range(block.pixels):
                x = load(FLOAT, cell(block, pixel, lane)) * sign
                guess = (x - origin) * slope
                guess = where(guess > 0, guess, 0)
                guess = convert("int32", where(guess < highest, guess, highest))
                bound = row + 12 + 4 * convert("int64", guess)
                passed = convert("int32", x >= load(FLOAT, bound))
                passed += convert("int32", x >= load(FLOAT, bound + 4))
                store(cell(block, pixel, lane), guess + passed + stage.low)

    return kernel


def plane(target: Target) -> Kernel:
    def kernel(stage: PlaneArguments, block: Block) -> None:
        for lane in range(0, block.channels, LANES):
            for pixel in range(block.pixels):
                address = cell(block, pixel, lane)
                store(address, (load(INTEGERS, address) - stage.low) >> stage.bit & 1)

    return kernel


def softmax(target: Target) -> Kernel:
    """The block holds all of a pixel's channels."""

    def kernel(stage: SoftmaxArguments, block: Block) -> None:
        for pixel in range(block.pixels):
            cells = range(cell(block, pixel, 0), cell(block, pixel, block.channels), 4)
            largest, total = -math.inf, 0.0
            for address in cells:
                largest = max(largest, scalar(load(FLOAT, address)))
            for address in cells:
                power = math.exp(scalar(load(FLOAT, address)) - largest)
                total += power
                if not stage.log:
                    store(address, full(FLOAT, power))
            log_total, share = math.log(total), 1 / total
            for address in cells:
                x = scalar(load(FLOAT, address))
                store(address, full(FLOAT, x - largest - log_total if stage.log else x * share))

    return kernel
