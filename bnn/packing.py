"""The one definition of a packed word.

Channel c is bit c % 32 of word c // 32. A set bit is +1 and a clear bit is -1.
The spare bits of the last word are clear.
"""

import numpy as np

WORD_BITS = 32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def pad_axis(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """Zeros appended along `axis` up to a multiple of `multiple`. It may be the array itself."""
    if array.shape[axis] % multiple == 0:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def are_signs(numbers: np.ndarray) -> bool:
    """Whether each is +1 or -1, so that packing loses nothing."""
    return bool((np.abs(numbers) == 1).all())


def pack_bits(signs: np.ndarray) -> np.ndarray:
    """Pack the last axis into uint32 words; a positive value sets its bit."""
    packed = np.packbits(signs > 0, axis=-1, bitorder="little")
    return np.ascontiguousarray(pad_axis(packed, -1, WORD_BITS // 8)).view("<u4")


def unpack_bits(words: np.ndarray, channels: int) -> np.ndarray:
    """Return the first `channels` bits of the last axis as int8 +1 and -1."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    bits = np.unpackbits(octets, axis=-1, count=channels, bitorder="little")
    return bits.view(np.int8) * np.int8(2) - np.int8(1)
