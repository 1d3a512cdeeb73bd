"""The microkernels that each target has, and which is the fastest for a shape."""

from dataclasses import dataclass, replace

from bnn.kernels.cpu.arguments import PIXEL_MIDDLE
from bnn.kernels.cpu.targets import Target
from bnn.packing import WORD_BITS, round_up


@dataclass(frozen=True)
class Arithmetic:
    """An microkernel of `jit.dot`, on a tile of `rows` windows by `lanes` output channels.

    `speed` is how many pairs of a word and a channel it takes in a nanosecond, as measured on one
    processor. It serves only to rank the choices and to size tasks.
    """

    name: str
    rows: int
    lanes: int
    speed: float
    overhead: int = 3  # starting and finishing a window costs as much as this many words
    in_pairs: bool = False  # it takes two neighbouring words at a time

    @property
    def reads_copy(self) -> bool:
        return self.in_pairs or self.name == "pixel tables"

    def cost(self, channels: int, words: int, run: int) -> float:
        """Nanoseconds for one window, whose words lie in runs of this length."""
        singles = words // run * (run % 2) * self.in_pairs
        return round_up(channels, self.lanes) * (words + singles + self.overhead) / self.speed


_NARROW_DEPTHWISE = Arithmetic("float depthwise", 8, 8, 18)
_CHOICES = {
    "avx512": {
        "bit": [
            Arithmetic("popcount", 4, 32, 84),
            Arithmetic("popcount", 8, 16, 78),
            Arithmetic("pair counts", 4, 32, 120, overhead=5, in_pairs=True),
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
            Arithmetic("pixel tables", 4, 32, 85),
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
_LONG_WINDOW_WORDS = 0xFFFF // WORD_BITS  # tables count in 16 bits
_MOST_TABLES = 0x7FFF // (3 * PIXEL_MIDDLE)  # pixel tables add up in 15
_CACHE_SPEED = 33  # words from the L2 cache in a nanosecond


@dataclass(frozen=True)
class Problem:
    """What the choice depends on. With `few_pixels`, reading the weights takes the time."""

    kind: str
    channels: int
    words: int
    run: int
    grouped: bool
    few_pixels: bool
    most_copied: int  # the pixels whose words fit a copy in the scratch memory
    three_signs: bool  # every word weighs three bytes by +1 or -1, and the fourth by 0

    def allows(self, choice: Arithmetic) -> bool:
        plain = not (self.grouped or self.few_pixels)
        if choice.name == "pixel tables" and not (self.three_signs and self.words <= _MOST_TABLES):
            return False
        if choice.reads_copy:
            return plain and self.most_copied >= choice.rows
        if choice.name == "nibble tables":
            return plain and self.words <= _LONG_WINDOW_WORDS
        if self.kind == "depthwise":  # its lanes read the source, so none may be spare
            return self.channels % choice.lanes == 0
        return not self.grouped or choice.lanes <= WORD_BITS

    def cost(self, choice: Arithmetic) -> float:
        return choice.cost(self.channels, self.words, self.run)


def fastest(target: Target, problem: Problem) -> Arithmetic:
    best = min(filter(problem.allows, _CHOICES[target.name][problem.kind]), key=problem.cost)
    if problem.few_pixels:
        return replace(best, rows=1, speed=min(best.speed, _CACHE_SPEED))
    return best
