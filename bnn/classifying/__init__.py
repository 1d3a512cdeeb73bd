"""Saying what each picture or row is."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from operator import methodcaller
from typing import Any

from PIL import Image

from bnn.classifying.job import Job
from bnn.classifying.parts import Origin, Reading, Rows
from bnn.classifying.ranking import Ranked, rank
from bnn.data.hints import NO_HINTS, Hints
from bnn.data.pictures import tell_changes
from bnn.data.read_ahead import read_ahead
from bnn.errors import DataError, ModelError, notices
from bnn.network import Network
from bnn.probabilities import calibration

PICTURES_IN_A_PART = 64
UNCALIBRATED = (
    "These probabilities are uncalibrated, and may be far too sure: the model records no "
    "temperature and doesn't end in a softmax. `bnn calibrate` fits one."
)

_ITEM_TYPES = (str, os.PathLike, bytes, Image.Image)

Predict = Callable[[Any], Any]


def check_classifier(network: Network) -> None:
    if not network.gives_scores:
        raise ModelError(
            f"the model is no classifier: it gives {network.outputs_text}, and not one row of "
            "scores; use `bnn run --output`, or predict"
        )


def scored(rows: Rows, predict: Predict) -> Rows:
    if not rows.origins:
        return rows
    return replace(rows, values=predict(rows.values).reshape(len(rows.origins), -1))


def score_here(job: Job, predict: Predict) -> Iterator[Rows]:
    read = methodcaller("read", job.reading)
    is_short = job.count <= PICTURES_IN_A_PART  # then a thread would only add its start-up time
    for rows in map(read, job.parts()) if is_short else read_ahead(read, job.parts(), job.parallel):
        yield scored(rows, predict)


def ranked(network: Network, parts: Iterable[Rows], top: int, told: set[str]) -> Iterator[Ranked]:
    """Rank each part that has any scores. `told` holds the notices that aren't to come again."""
    for rows in parts:
        tell_changes(rows.changes, told)
        for error in dict.fromkeys(error for _, error in rows.skipped):
            notices.warning("skipped: %s", error)
        if rows.origins:
            if calibration(network) == "none" and UNCALIBRATED not in told:
                told.add(UNCALIBRATED)
                notices.warning(UNCALIBRATED)
            yield rank(network, rows, top)


def classify(
    network: Network,
    predict: Predict,
    images: Any,
    top: int,
    skip_bad: bool,
    hints: Hints | None,
    told: set[str],
) -> list[dict[str, Any]]:
    """`Net.classify`."""
    check_classifier(network)
    if not isinstance(top, Integral) or top < 1:
        raise DataError(f"top must be a whole number from 1 up, not {top!r}")
    if isinstance(images, _ITEM_TYPES):
        images = [images]
    elif isinstance(images, Iterator) or getattr(getattr(images, "dtype", None), "kind", "") in (
        "O",
        "U",
    ):
        images = list(images)
    parts: Iterable[Rows]
    if isinstance(images, list | tuple) and any(isinstance(x, _ITEM_TYPES) for x in images):
        reading = Reading(network, hints or NO_HINTS, skip_bad, "skip_bad=True")
        job = Job(images, reading, PICTURES_IN_A_PART)
        parts = score_here(job, predict)
    else:
        scores = predict(images).reshape(-1, network.score_count)
        parts = [Rows([Origin(row, None, row) for row in range(len(scores))], scores)]
    return [record for each in ranked(network, parts, top, told) for record in each.records()]
