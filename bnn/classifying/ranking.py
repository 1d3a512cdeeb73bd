"""Each image's best classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bnn.classifying.parts import Rows
from bnn.errors import RunError
from bnn.network import Network
from bnn.probabilities import logits, probabilities


@dataclass(frozen=True)
class Ranked:
    """The arrays are [image, rank]. A class is its name or, if the model has none, its index."""

    rows: Rows
    classes: np.ndarray
    probabilities: np.ndarray
    scores: np.ndarray

    def records(self) -> list[dict[str, Any]]:
        """As `net.classify` and the JSON have them."""
        lists = (each.ravel().tolist() for each in (self.classes, self.probabilities, self.scores))
        entries = [
            {"class": name, "probability": probability, "score": score}
            for name, probability, score in zip(*lists, strict=True)
        ]
        top, records = self.classes.shape[1], [origin.json() for origin in self.rows.origins]
        for place, record in enumerate(records):
            record["top"] = entries[place * top : (place + 1) * top]
        return records


def rank(network: Network, rows: Rows, top: int) -> Ranked:
    """The first of equal scores wins, as it does for an accuracy."""
    scores = rows.values
    if not (finite := np.isfinite(scores).all(axis=1)).all():
        origin = rows.origins[finite.argmin()]
        raise RunError(f"{origin} gives scores that are NaN or infinite; check its values' scale")
    values = logits(network, scores)
    best = np.argsort(-values, axis=1, kind="stable")[:, :top]
    shares = np.take_along_axis(probabilities(network, values), best, axis=1)
    # A single score stands for both classes.
    own = np.take_along_axis(scores, best.clip(max=network.score_count - 1), axis=1)
    classes = np.array(network.class_names, object)[best] if network.classes else best
    return Ranked(rows, classes, shares, own)
