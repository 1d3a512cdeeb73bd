"""Which bits flip. It depends on a key and a rate alone, so no device or batch size changes it."""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from bnn.packing import ceil_div, pack_bits
from bnn.values import Shape

_BLOCK_WORDS = 1 << 16  # drawn at once, within a core's cache. Changing it changes every flip.
_FIRST_DIGITS, _LATER_DIGITS = 8, 4  # between looks at which words still have undecided bits


def random_words(key: object, rate: float, count: int) -> np.ndarray:
    """`count` uint32 words, each bit of which is set with probability `rate`, independently.

    For one key, the bits set at a lower rate are among those set at a higher one. Only a
    generator's raw words are used, which NumPy keeps the same from version to version.
    """
    generator = np.random.SFC64(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()))
    every_bit = np.full(ceil_div(count, 2), ~np.uint64(0))
    return _below(rate, every_bit, generator.random_raw, _FIRST_DIGITS).view(np.uint32)[:count]


def _below(
    rate: float, undecided: np.ndarray, draw: Callable[[int], np.ndarray], digits: int
) -> np.ndarray:
    """Give each undecided bit a uniform number, and set it if that is below the rate.

    The numbers are drawn one binary digit at a time, 64 to a word. A bit is decided at the first
    digit that differs from the rate's, so any rate is exact and takes about ten draws for a word.
    """
    below = np.zeros_like(undecided)
    for _ in range(digits):
        ones = draw(len(undecided))
        ones &= undecided
        zeros = np.bitwise_xor(undecided, ones, out=undecided)
        rate *= 2
        if rate >= 1:
            below |= zeros
            rate, undecided = rate - 1, ones
        if not rate:
            return below
    if len(left := np.flatnonzero(undecided != 0)):
        below[left] |= _below(rate, undecided[left], draw, _LATER_DIGITS)
    return below


def flipped_weights(key: object, rate: float, weights: np.ndarray) -> np.ndarray:
    """Weights of +1 and -1, with that share of them negated."""
    words = random_words(key, rate, ceil_div(weights.size, 32))
    flips = np.unpackbits(words.view(np.uint8), count=weights.size, bitorder="little")
    return weights * (1 - 2 * flips.view(np.int8).reshape(weights.shape))


class ActivationFlips:
    """One layer's flips for every image of a data set, drawn a fixed block of images at a time."""

    def __init__(self, key: object, rate: float, shape: Shape) -> None:
        self._key, self._rate = key, rate
        # A word's spare bits must stay clear.
        self._channels = np.tile(pack_bits(np.ones(shape[2])), (*shape[:2], 1))
        self._block_images = max(1, _BLOCK_WORDS // self._channels.size)
        self._latest = -1, self._channels

    def pieces(self, images: range) -> Iterator[range]:
        """The images, cut wherever a block ends."""
        size = self._block_images
        for start in range(images.start - images.start % size, images.stop, size):
            yield range(max(start, images.start), min(start + size, images.stop))

    def words(self, piece: range) -> np.ndarray:
        """Packed flips [images, height, width, words] for one of the `pieces`."""
        block, first = divmod(piece.start, self._block_images)
        latest, words = self._latest
        if latest != block:
            shape = self._block_images, *self._channels.shape
            words = random_words((self._key, block), self._rate, math.prod(shape)).reshape(shape)
            words &= self._channels
            if first + len(piece) < self._block_images:  # the next batch goes on in this block
                self._latest = block, words
        return words[first : first + len(piece)]
