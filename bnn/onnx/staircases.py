"""Exact thresholds, found by evaluating the source's own float32 formula on candidate inputs.

Nothing is solved for. The search bisects over every value that an input can take, so ties,
rounding, and negative or zero scales come out as they do in the source.
"""

from dataclasses import dataclass

import numpy as np

from bnn import layers
from bnn.errors import ModelError
from bnn.expressions import Expression, X, chained
from bnn.onnx.formulas import Formula, Operation
from bnn.onnx.limits import UNLIMITED, Limits
from bnn.onnx.multiples import whole_multiples
from bnn.values import Value

# Floats are searched up to this size, which leaves a formula room to scale them without overflow.
_LARGEST_FLOAT = np.float32(2.0**60)
_LEVEL_TOLERANCE = 1e-6
_MOST_BANDS = 8
_MOST_VALLEY_STEPS = 32  # each is a comparison, so for more it is quicker to compute the curve
# A call of a formula costs as much as a few thousand values do, so narrow layers try more at once.
_TRIALS, _MOST_PARTS = 2048, 16


class NoThresholds(ModelError):
    """No one step or quantize computes a formula, though several layers may."""


@dataclass(frozen=True, eq=False)
class Domain:
    """The values that each channel can take, numbered by rank in rising order.

    `parity` says of each channel whether its integers are all odd or all even, where known.
    Floats beyond their `limits` count as lying at them.
    """

    value: Value
    parity: np.ndarray | None = None
    limits: Limits = UNLIMITED

    @property
    def ends(self) -> np.ndarray:
        """The first and the last rank, as [2, channels]."""
        low, high = np.int64(self.value.low), np.int64(self.value.high)
        if self.value.kind == "float":
            high = np.int64(_LARGEST_FLOAT.view(np.int32))
            low = -high
        elif self.parity is not None:
            return np.stack([-((self.parity - low) // 2), (high - self.parity) // 2])
        return np.repeat([[low], [high]], self.value.channels, axis=1)

    def numbers(self, ranks: np.ndarray) -> np.ndarray:
        """As float32, which is how the source holds them. A float's bits rank its size."""
        if self.value.kind == "float":
            sizes = np.abs(ranks).astype(np.int32).view(np.float32)
            return (sizes * np.sign(ranks).astype(np.int8)).clip(*self.limits)
        return self.thresholds(ranks).astype(np.float32)

    def thresholds(self, ranks: np.ndarray) -> np.ndarray:
        if self.value.kind != "float":
            return ranks if self.parity is None else 2 * ranks + self.parity
        first, last = self.ends
        return np.select([ranks <= first, ranks >= last], [-np.inf, np.inf], self.numbers(ranks))


@dataclass(frozen=True, eq=False)
class Staircase:
    """A discrete formula is `heights` from each rank in `starts` up to the next: [pieces, C]."""

    domain: Domain
    starts: np.ndarray
    heights: np.ndarray


def staircase(formula: Formula, domain: Domain) -> Staircase:
    starts = _starts(formula, domain)
    heights = formula(domain.numbers(starts)).astype(np.float64)
    if not np.isfinite(heights).all():
        raise NoThresholds("its result is not finite; look for NaN or infinity in the weights")
    return Staircase(domain, starts, heights)


def _starts(formula: Formula, domain: Domain) -> np.ndarray:
    """Ranks, in rising order, from each of which a formula is constant up to the next."""
    pieces = _monotone_pieces(formula, domain)
    return _merged(pieces, _changes(formula, domain, pieces))


def _monotone_pieces(formula: Formula, domain: Domain) -> np.ndarray:
    """Ranks, in rising order, from each of which a formula is monotone up to the next."""
    turning = [place for place, each in enumerate(formula.operations) if not each.monotone]
    if not turning:
        return domain.ends[:1]
    before, last = formula[: turning[-1]], formula.operations[turning[-1]]
    if (turn := last.turn) is not None:
        side = Operation(last.node, "stairs", lambda y, _: 1.0 * (y > turn) - (y < turn))
        return _starts(before.then(side), domain)
    if not last.others:
        if not before.discrete:
            raise NoThresholds("its input both rises and falls")
        return _starts(before, domain)
    # A mix is monotone wherever its stairs are constant and its other operand is monotone.
    parts = (before, *last.others)
    return _merged(*((_starts if x.stepped else _monotone_pieces)(x, domain) for x in parts))


def _merged(*ranks: np.ndarray) -> np.ndarray:
    """Each channel's different ranks. One that has fewer than the others repeats its first."""
    merged = np.sort(np.concatenate(ranks), axis=0)
    is_new = np.diff(merged, axis=0, prepend=merged[:1] - 1) > 0
    return np.sort(np.where(is_new, merged, merged[0]), axis=0)[-is_new.sum(axis=0).max() :]


def _changes(formula: Formula, domain: Domain, pieces: np.ndarray) -> np.ndarray:
    """Every rank where a formula changes within a piece. All spans that hold one are cut up."""
    first = domain.ends[:1]
    lasts = np.maximum(np.concatenate([pieces[1:] - 1, domain.ends[1:]]), pieces)
    spans = np.stack([pieces, lasts])  # [low or high end, span, channel]
    heights = np.stack([formula(domain.numbers(ranks)) for ranks in spans])
    while True:
        if np.isnan(heights).any():
            raise NoThresholds("its input is NaN; look for NaN or a negative variance before it")
        changing = heights[0] != heights[1]
        count = changing.sum(axis=0).max()
        if count >= layers.MAX_LEVELS:
            raise NoThresholds(f"it has more than {layers.MAX_LEVELS} levels")
        if not (changing & (spans[1] - spans[0] > 1)).any():
            return np.where(changing, spans[1], first)
        kept = np.argsort(~changing, axis=0, stable=True)[None, :count]
        spans, heights = (np.take_along_axis(both, kept, axis=1) for both in (spans, heights))
        parts = int(np.clip(_TRIALS // spans[0].size, 2, _MOST_PARTS))
        cuts = spans[0] + (spans[1] - spans[0]) * np.arange(1, parts)[:, None, None] // parts
        found = formula(domain.numbers(cuts.reshape(-1, cuts.shape[2]))).reshape(cuts.shape)
        spans, heights = _divided(spans, cuts), _divided(heights, found)


def _divided(ends: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    points = np.concatenate([ends[:1], cuts, ends[1:]])
    return np.stack([points[:-1], points[1:]]).reshape(2, -1, ends.shape[2])


def as_layer(stairs: Staircase) -> tuple[layers.Thresholded, np.ndarray, np.ndarray]:
    """A step or a quantize, and the scale and shift that turn its result into the heights."""
    if grid := _two_levels(stairs.heights):
        levels, scale, shift = grid
        thresholds, below = _thresholds(stairs, levels, range(1, 2))
        return layers.Step(thresholds[:, 0], below), scale, shift
    levels, scale, shift = _even_levels(stairs.heights)
    low, high = int(levels.min()), int(levels.max())
    thresholds, below = _thresholds(stairs, levels, range(low + 1, high + 1))
    return layers.Quantize(thresholds, below, low), scale, shift


def as_bands(stairs: Staircase) -> tuple[Expression, np.ndarray, np.ndarray]:
    """For two levels that take turns: a spelling that is >= 0 just where the upper one holds.

    It is how far x lies within the nearest band, whose sign no rounding can change. The scale and
    the shift turn that sign into the heights.
    """
    if not (grid := _two_levels(stairs.heights)):
        raise NoThresholds("it both rises and falls with its input, over more than two levels")
    levels, scale, shift = grid
    domain, (first, last) = stairs.domain, stairs.domain.ends
    edges = np.diff(levels, axis=0, prepend=-1, append=-1)
    ranks = np.concatenate([stairs.starts, [last + 1]])
    count = max((edges > 0).sum(axis=0).max(), 1)
    if count > _MOST_BANDS:
        raise NoThresholds(f"it rises and falls with its input more than {_MOST_BANDS} times")
    opens, closes = (
        np.sort(np.where(found, ranks, last + 1), axis=0)[:count]
        for found in (edges > 0, edges < 0)
    )
    bands = []
    for low, high in zip(opens, closes - 1, strict=True):
        is_band, sides = low <= last, []
        for sign, end, is_open in ((1, low, low == first), (-1, high, high == last)):
            if not (is_band & is_open).all():
                is_edge = is_band & ~is_open
                offset = np.where(is_edge, -sign * domain.numbers(end), np.where(is_band, 1, -1))
                sides.append(("add", ("multiply", X, sign * is_edge), offset))
        bands.append(chained("minimum", sides))
    return chained("maximum", bands), scale, shift


def as_valley(stairs: Staircase) -> tuple[layers.Quantize, np.ndarray, np.ndarray]:
    """For levels that turn once: a quantize that counts them from the turn, either way.

    The scale and the shift make the heights of that count's magnitude.
    """
    levels, scale, shift = _two_levels(stairs.heights) or _even_levels(stairs.heights)
    if np.isin(levels, (-1, 1)).all():  # as bits, they lie two apart
        levels, scale = levels / 2, 2 * scale
    moves = np.diff(levels, axis=0, prepend=levels[:1])
    # The turn is the furthest level in the direction of the first move, or step 0 if none moves.
    towards = np.sign(np.take_along_axis(moves, (moves != 0).argmax(axis=0)[None], axis=0))[0]
    turn = (towards * levels).argmax(axis=0)
    at_turn = np.take_along_axis(levels, turn[None], axis=0)[0]
    counts = np.abs(levels - at_turn) * np.sign(np.arange(len(levels))[:, None] - turn)
    low, high = int(counts.min()), int(counts.max())
    if not 0 < high - low <= _MOST_VALLEY_STEPS:
        raise NoThresholds(f"it takes more than {_MOST_VALLEY_STEPS} steps down and up")
    thresholds, below = _thresholds(stairs, counts, range(low + 1, high + 1))
    return layers.Quantize(thresholds, below, low), -towards * scale, at_turn * scale + shift


def _two_levels(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    low, high = heights.min(axis=0), heights.max(axis=0)
    if ((heights != low) & (heights != high)).any():
        return None
    if len(distinct := np.unique(heights)) == 2:
        low, high = np.full_like(low, distinct[0]), np.full_like(high, distinct[1])
    else:  # a channel that never changes is a constant bit
        low, high = np.where(low == high, -abs(low), low), np.where(low == high, abs(low), high)
    return np.where(heights == high, 1, -1), (high - low) / 2, (high + low) / 2


def _even_levels(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where it can, level 0 stands for 0, so that a convolution's padding needs no care."""
    ones, limit, lowest = np.ones(heights.shape[1]), layers.MAX_LEVELS - 1, heights.min()
    if found := whole_multiples(np.unique(heights)[None] - lowest, limit, _LEVEL_TOLERANCE):
        for gap in (found[1][0], found[1][0] / 2):
            levels = np.rint(heights / gap)
            exact = np.abs(levels * gap - heights).max() <= _LEVEL_TOLERANCE * np.abs(heights).max()
            if exact and max(np.ptp(levels), abs(levels.min())) <= limit:
                return levels, gap * ones, 0 * ones
        return np.rint((heights - lowest) / found[1][0]), found[1][0] * ones, lowest * ones
    for origin in (0 * ones, heights.min(axis=0)):
        found = whole_multiples((heights - origin).T, limit, _LEVEL_TOLERANCE)
        if found and np.ptp(found[0]) <= limit:
            return found[0].T, found[1], origin
    raise NoThresholds("its levels are not evenly spaced")


def _thresholds(
    stairs: Staircase, levels: np.ndarray, wanted: range
) -> tuple[np.ndarray, np.ndarray]:
    """For each channel, the input at which each wanted level is reached, and from which side."""
    below = levels[0] > levels[-1]
    if (np.diff(levels, axis=0) * np.where(below, -1, 1) < 0).any():
        raise NoThresholds("it both rises and falls with its input, which no threshold can express")
    past_the_end = stairs.domain.ends[1] + 1
    ranks = [
        np.where((levels >= level) != below, stairs.starts, past_the_end).min(axis=0) - below
        for level in wanted
    ]
    return stairs.domain.thresholds(np.array(ranks)).T, below
