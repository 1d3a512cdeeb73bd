"""Files of outputs: a table of scores for people, or the bare arrays."""

import csv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bnn.batches import Batch, parts_of
from bnn.data.dataset import DataSet
from bnn.data.source import spans
from bnn.files import PathLike, whole_file
from bnn.network import Network
from bnn.report.spreadsheets import as_text

_BLOCK_SCORES = 1 << 17


def suffixes_for(network: Network) -> list[str]:
    """The kinds of file that hold the network's outputs."""
    if network.gives_scores:
        return [".csv", ".npy", ".npz"]
    return [".npz"] if len(network.outputs) > 1 else [".npy", ".npz", ".png"]


def write_scores(path: PathLike, scores: Batch, data: DataSet) -> None:
    arrays = parts_of(scores)
    with whole_file(path) as draft:
        if draft.suffix.lower() == ".csv":
            _write_table(draft, arrays[0].reshape(len(scores), -1), data)
        elif draft.suffix.lower() == ".npz":
            # np.savez would take an output called "file" for its own argument.
            with zipfile.ZipFile(draft, "w") as archive:
                for name, array in zip(data.network.output_names, arrays, strict=True):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        else:
            with draft.open("wb") as file:
                # Given a real file, NumPy writes it in C, and loses the cause of a failure.
                np.save(SimpleNamespace(write=file.write), arrays[0])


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
            columns = first, classes[data.network.best_classes(block)], *labels, *_shortest(block).T
            table.writerows(zip(*columns, strict=True))


def _shortest(scores: np.ndarray) -> np.ndarray:
    """The shortest text that reads back as each score. Repeated scores are formatted once."""
    distinct, places = np.unique(scores, return_inverse=True)
    texts = [text.removesuffix(".0") for text in distinct.astype(str).tolist()]
    return np.array(texts, object)[places]
