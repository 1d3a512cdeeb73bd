"""Products of two computed values. Each of the source's words meets an octet of the second's."""

from bnn.kernels.gpu.elements import addresser, load_octet, reader
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    device_function,
    divide,
    float32,
    fused_multiply_add,
    int32,
    loader,
    maximum,
    minimum,
    popcount,
    registers,
    unrolled,
)
from bnn.kernels.gpu.specs import OCTET, Arguments, Epilogue, Multiplying
from bnn.kernels.layout import Layout
from bnn.packing import WORD_BITS

_load_word = loader(4)
_MOST_UNROLLED_WORDS = 4


def matmul(spec: Multiplying, epilogue: Epilogue, together: int) -> DeviceFunction:
    product, second, (height, width, channels) = spec.product, epilogue.others[0], epilogue.shape
    rows, columns = height * width // product.batches, channels // product.groups
    depth, words, per_word = product.depth, second.shape[1], second.per_word
    is_bits, address = second.element == "bit", addresser(second)
    fetch, accumulate = _of_bits(spec) if is_bits else _of_numbers(spec, epilogue)
    kind, size = float32 if epilogue.is_float else int32, together * OCTET
    start = product.bit_terms[2] if is_bits else 0
    along_depth = unrolled if words <= _MOST_UNROLLED_WORDS else range
    # Whether an octet can span groups, each of which reads its own run of the source.
    straddles = product.groups > 1 and columns % OCTET != 0

    @device_function
    def compute(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        firsts, seen, row = registers(OCTET, int32), registers(1, kind), registers(OCTET, kind)
        y, x = places[0, 1], places[0, 2]
        batch, _ = divide(y * width + x, rows)
        for index in unrolled(OCTET):
            group, _ = divide(minimum(channel + index, channels - 1), columns)
            firsts[index] = group * depth
        for at in unrolled(size):
            numbers[at] = start
        for word in along_depth(words):
            for place in unrolled(together):
                image = places[place, 0]
                load_octet(row, address(call.input_1, image, batch, word, channel * per_word))
                for index in unrolled(OCTET):
                    if index == 0 or (straddles and firsts[index] != firsts[index - 1]):
                        fetch(seen, call.source, image, y, x, firsts[index], word)
                    at = place * OCTET + index
                    numbers[at] = accumulate(numbers[at], seen[0], row[index], word)

    return compute


def _of_numbers(spec: Multiplying, epilogue: Epilogue) -> tuple[DeviceFunction, DeviceFunction]:
    """How a word of a group that starts at channel `first` is fetched, and added to a total."""
    read, is_float = reader(spec.source, 1), epilogue.is_float

    @device_function
    def fetch(
        seen: Registers, base: int, image: int, y: int, x: int, first: int, word: int
    ) -> None:
        read(seen, 0, base, image, y, x, first + word)

    @device_function
    def add_floats(total: float, a: float, b: float, word: int) -> float:
        return fused_multiply_add(a, b, total)

    @device_function
    def add_integers(total: int, a: int, b: int, word: int) -> int:
        return int32(total + a * b)

    return fetch, add_floats if is_float else add_integers


def bit_reader(layout: Layout, is_aligned: bool) -> DeviceFunction:
    """`read(base, image, y, x, start, stop)` gives a word that starts with up to 32 channels.

    Its other bits mean nothing. If `is_aligned`, each start is that of a word.
    """
    address = addresser(layout)

    @device_function
    def read(base: int, image: int, y: int, x: int, start: int, stop: int) -> int:
        words, shift = registers(2, int32), start & 31
        _load_word(words, 0, address(base, image, y, x, start & -WORD_BITS))
        if is_aligned:
            return words[0]
        _load_word(words, 1, address(base, image, y, x, stop - 1 & -WORD_BITS))
        # The later word goes up by 32 - shift, in two moves, since one by 32 is undefined.
        upper, its_bits = int32(words[1] << 31 - shift << 1), int32(-2 << 31 - shift)
        return int32(words[0] >> shift & ~its_bits | upper)

    return read


def _of_bits(spec: Multiplying) -> tuple[DeviceFunction, DeviceFunction]:
    """The same for bits, of which only the lowest `first_bits` count in the first word."""
    (count_factor, ones_factor, _), (by_and, _) = spec.product.bit_terms, spec.product.unsigned
    first_bits = spec.product.first_bits
    is_aligned = first_bits == WORD_BITS
    read = bit_reader(spec.source, is_aligned)
    first_mask = -1 if is_aligned else (1 << first_bits) - 1

    @device_function
    def fetch(
        seen: Registers, base: int, image: int, y: int, x: int, first: int, word: int
    ) -> None:
        stop = first + first_bits + WORD_BITS * word
        seen[0] = read(base, image, y, x, maximum(stop - WORD_BITS, first), stop)

    @device_function
    def accumulate(total: int, a: int, b: int, word: int) -> int:
        mask = first_mask if word == 0 else -1
        count = popcount((a & b if by_and else a ^ b) & mask)
        return int32(total + count_factor * count + ones_factor * popcount(a & mask))

    return fetch, accumulate
