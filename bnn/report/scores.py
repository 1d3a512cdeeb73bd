"""Files of scores: a table for people, or the bare array."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bnn.data.dataset import DataSet
from bnn.data.source import spans
from bnn.files import PathLike, whole_file
from bnn.network import best_classes
from bnn.report.spreadsheets import as_text

SCORES_SUFFIXES = (".csv", ".npy")
_BLOCK_SCORES = 1 << 17


def write_scores(path: PathLike, scores: np.ndarray, data: DataSet) -> None:
    with whole_file(path) as draft:
        if draft.suffix.lower() == ".csv":
            _write_table(draft, scores, data)
        else:
            with draft.open("wb") as file:
                # Given a real file, NumPy writes it in C, and loses the cause of a failure.
                np.save(SimpleNamespace(write=file.write), scores)


def _write_table(path: Path, scores: np.ndarray, data: DataSet) -> None:
    names = data.network.class_names
    classes = np.array([as_text(name) for name in names], object)
    labelled = [] if data.labels is None else ["label"]
    # Without the byte-order mark, Excel garbles accents.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        # A model with one logit has two classes, and its score is the second one's.
        headings = [f"score_{name}" for name in names[-scores.shape[1] :]]
        table.writerow(["file" if data.names else "index", "class", *labelled, *headings])
        for start, stop in spans(len(scores), max(1, _BLOCK_SCORES // len(names))):
            block = scores[start:stop]
            first = map(as_text, data.names[start:stop]) if data.names else range(start, stop)
            labels = [] if data.labels is None else [classes[data.labels[start:stop]]]
            columns = first, classes[best_classes(block)], *labels, *_shortest(block).T
            table.writerows(zip(*columns, strict=True))


def _shortest(scores: np.ndarray) -> np.ndarray:
    """The shortest text that reads back as each score. Repeated scores are formatted once."""
    distinct, places = np.unique(scores, return_inverse=True)
    texts = [text.removesuffix(".0") for text in distinct.astype(str).tolist()]
    return np.array(texts, object)[places]
