"""Finding the small whole numbers, and their scales, in arrays that were saved as floats."""

import numpy as np

# A straight-through estimator or a folded batch norm leaves a few roundings in each weight.
WEIGHT_TOLERANCE = 1e-5
_SAMPLE = 64


def whole_multiples(
    rows: np.ndarray, limit: int, tolerance: float = WEIGHT_TOLERANCE
) -> tuple[np.ndarray, np.ndarray] | None:
    """The smallest whole numbers, up to `limit` in size, and each row's scale that give `rows`.

    A row of zeros comes back as ones with a scale of zero, so that binary weights stay binary.
    """
    largest = np.abs(rows).max(axis=1, keepdims=True)
    unit = np.divide(rows, largest, out=np.ones_like(rows), where=largest > 0)
    counts = np.zeros(len(rows), np.int16)

    def fits(part: np.ndarray, count: int) -> np.ndarray:
        scaled = part * count
        return np.abs(scaled - np.rint(scaled)).max(axis=1) <= tolerance * count

    for count in range(1, limit + 1):
        likely = np.flatnonzero((counts == 0) & fits(unit[:, :_SAMPLE], count))
        counts[likely[fits(unit[likely], count)]] = count
        if counts.all():
            return np.rint(unit * counts[:, None]).astype(np.int16), largest[:, 0] / counts
    return None
