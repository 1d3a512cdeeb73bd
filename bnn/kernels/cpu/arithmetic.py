"""The inner steps that each target has, and which is the fastest for a shape."""

from dataclasses import dataclass, replace

from bnn.kernels.cpu.targets import Target
from bnn.packing import WORD_BITS, round_up


@dataclass(frozen=True)
class Arithmetic:
    """An inner step of `jit.dot`, on a tile of `rows` windows by `lanes` output channels.

    `speed` is how many pairs of a word and a channel it takes in a nanosecond, as measured on one
    processor. It serves only to rank the choices and to size tasks.
    """

    name: str
    rows: int
    lanes: int
    speed: float
    overhead: int = 3  # starting and finishing a window costs as much as this many words
    word_unit: int = 1  # it takes this many words at a time
    copy_cost: float = 0  # nanoseconds for each word, if it reads copies of the windows

    def cost(self, channels: int, words: int) -> float:
        """Nanoseconds for one window."""
        steps = round_up(words, self.word_unit) + self.overhead
        return round_up(channels, self.lanes) * steps / self.speed + self.copy_cost * words


_NARROW_DEPTHWISE = Arithmetic("float depthwise", 8, 8, 18)
_CHOICES = {
    "avx512": {
        "bit": [
            Arithmetic("popcount", 4, 32, 84),
            Arithmetic("popcount", 8, 16, 78),
            Arithmetic("parity falls", 4, 32, 100, overhead=6, word_unit=4, copy_cost=0.1),
        ],
        "masked": [Arithmetic("masked popcount", 4, 32, 70)],
        "uint8": [
            Arithmetic("vnni", 4, 64, 120),
            Arithmetic("vnni", 8, 32, 105),
            Arithmetic("vnni", 8, 16, 80),
        ],
        "int32": [Arithmetic("int32", 4, 32, 60)],
        "float32": [
            Arithmetic("float", 6, 64, 120),
            Arithmetic("float", 8, 32, 110),
            Arithmetic("float", 8, 16, 85),
        ],
        "depthwise": [Arithmetic("float depthwise", 4, 32, 40), _NARROW_DEPTHWISE],
    },
    "avx2": {
        "bit": [
            Arithmetic("byte counts", 2, 16, 15),
            Arithmetic("nibble tables", 4, 32, 20),
            Arithmetic("nibble tables", 4, 64, 25),
        ],
        "masked": [Arithmetic("masked byte counts", 2, 16, 12)],
        "uint8": [
            Arithmetic("byte pairs", 4, 16, 50),
            Arithmetic("byte pairs", 1, 32, 40, overhead=1),
        ],
        "int32": [Arithmetic("int32", 4, 16, 30)],
        "float32": [Arithmetic("float", 6, 16, 60)],
        "depthwise": [_NARROW_DEPTHWISE],
    },
    "portable": {
        "bit": [Arithmetic("byte counts", 2, 16, 6)],
        "masked": [Arithmetic("masked byte counts", 2, 16, 5)],
        "uint8": [Arithmetic("bytes", 2, 16, 12)],
        "int32": [Arithmetic("int32", 2, 16, 8)],
        "float32": [Arithmetic("float", 3, 16, 24)],
        "depthwise": [_NARROW_DEPTHWISE],
    },
}
_LONG_WINDOW_WORDS = 0xFFFF // WORD_BITS  # tables count in 16 bits, and copies must stay in cache
_CACHE_SPEED = 33  # words from the L2 cache in a nanosecond


def fastest(
    target: Target, kind: str, channels: int, words: int, grouped: bool, few_pixels: bool
) -> Arithmetic:
    """With `few_pixels` the tile has one row: reading the weights is then what takes the time."""
    choices = _CHOICES[target.name][kind]
    if grouped or few_pixels or words > _LONG_WINDOW_WORDS:
        choices = [each for each in choices if each.name not in ("nibble tables", "parity falls")]
    if grouped:
        choices = [each for each in choices if each.lanes <= WORD_BITS]
    if kind == "depthwise":  # its lanes read the source, so none may be spare
        choices = [each for each in choices if channels % each.lanes == 0]
    best = min(choices, key=lambda each: each.cost(channels, words))
    return replace(best, rows=1, speed=min(best.speed, _CACHE_SPEED)) if few_pixels else best
