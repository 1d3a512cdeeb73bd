"""One picture of a run: a confusion matrix beside a sheet of sample predictions."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bnn.batches import Batch, parts_of
from bnn.data.dataset import DataSet
from bnn.data.fitting import picture_shape
from bnn.errors import DataError
from bnn.files import PathLike
from bnn.network import Input
from bnn.report.figures import INK, drawing, short
from bnn.values import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
SHEET_COLUMNS, SHEET_ROWS = 6, 5
MAX_CLASSES = 50  # past this, the matrix keeps the classes with the most mistakes
_MAX_COUNTED_CLASSES = 20  # past this, cells are too small for their counts
_BLUE, _WRONG = "#2f6fb0", "#c2410c"


def write_plot(path: PathLike, scores: Batch, data: DataSet) -> None:
    """Without labels, a count of each predicted class stands in for the matrix."""
    guesses = data.network.best_classes(parts_of(scores)[0])
    names = [short(name, 16) for name in data.network.class_names]
    summary = counted(len(data), data.network.noun)
    if (accuracy := data.accuracy(scores)) is not None:
        summary = f"accuracy {accuracy:.2%} on {summary}"
    with drawing(path) as figure:
        figure.set_size_inches(13, 6.8)
        figure.suptitle(f"{short(Path(data.title).name, 70)}: {summary}", size=13, weight="bold")
        left, right = figure.subfigures(1, 2, wspace=0.04, squeeze=False)[0]
        if data.labels is None:
            _draw_counts(left, guesses, names)
        else:
            _draw_confusion(left, guesses, data.labels, names)
        _draw_sheet(right, guesses, data, names)


def _largest(counts: np.ndarray) -> np.ndarray:
    """The classes that there is room for, in their own order."""
    return np.sort(np.argsort(-counts, kind="stable")[:MAX_CLASSES])


def confusion(guesses: np.ndarray, labels: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Counts by true class (rows) and predicted class (columns), among the sorted `shown`."""
    kept = np.isin(labels, shown) & np.isin(guesses, shown)
    rows, columns = np.searchsorted(shown, labels[kept]), np.searchsorted(shown, guesses[kept])
    side = len(shown)
    return np.bincount(rows * side + columns, minlength=side * side).reshape(side, side)


def _bare_axes(panel: "SubFigure", title: str) -> "Axes":
    panel.suptitle(title, size=11)
    axes = panel.add_subplot()
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0)
    return axes


def _draw_confusion(
    panel: "SubFigure", guesses: np.ndarray, labels: np.ndarray, names: list[str]
) -> None:
    from matplotlib.colors import PowerNorm

    wrong = guesses != labels
    shown = _largest(np.bincount(np.append(labels[wrong], guesses[wrong]), minlength=len(names)))
    counts = confusion(guesses, labels, shown)
    shares = counts / np.bincount(labels, minlength=len(names))[shown, None].clip(1)
    cut = f" ({len(shown)} most confused classes)" if len(shown) < len(names) else ""
    axes = _bare_axes(panel, f"Confusion matrix{cut}")
    # A square-root scale keeps rare mistakes visible beside the diagonal.
    axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    ticks, size = [names[index] for index in shown], min(9, 300 / len(shown))
    axes.set_xticks(range(len(shown)), ticks, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), ticks)
    axes.tick_params(labelsize=size)
    axes.set(xlabel="predicted class", ylabel="true class")
    borders = np.arange(len(shown) + 1) - 0.5
    axes.set_xticks(borders, minor=True)
    axes.set_yticks(borders, minor=True)
    axes.grid(which="minor", color="white", linewidth=15 / max(10, len(shown)))
    if len(shown) <= _MAX_COUNTED_CLASSES:
        size = min(9, 480 / len(shown) / len(f"{counts.max():,}"))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.35 else INK
            text = f"{counts[row, column]:,}"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=size)


def _draw_counts(panel: "SubFigure", guesses: np.ndarray, names: list[str]) -> None:
    counts = np.bincount(guesses, minlength=len(names))
    shown = _largest(counts)
    cut = f" (the {len(shown)} commonest)" if len(shown) < len(names) else ""
    axes = _bare_axes(panel, f"Images by predicted class{cut}")
    size = min(9, 300 / len(shown))
    bars = axes.barh(range(len(shown)), counts[shown], color=_BLUE, height=0.7)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, size=size)
    axes.set_yticks(range(len(shown)), [names[index] for index in shown], size=size)
    axes.set_xticks([])
    axes.invert_yaxis()


def _draw_sheet(panel: "SubFigure", guesses: np.ndarray, data: DataSet, names: list[str]) -> None:
    chosen = data.sample(SHEET_COLUMNS * SHEET_ROWS)
    note = "" if data.labels is None else " (mistakes in orange, with the true class)"
    panel.suptitle(f"Sample predictions{note}", size=11)
    across = min(SHEET_COLUMNS, math.ceil(math.sqrt(len(chosen))))
    for slot, index in enumerate(chosen, 1):
        axes = panel.add_subplot(math.ceil(len(chosen) / across), across, slot)
        picture = _viewable(chosen[index], data.network.input)
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_aspect("auto" if len(picture) == 1 else "equal")
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        caption, colour = f"{names[guesses[index]]}\n", INK
        if data.labels is not None and data.labels[index] != guesses[index]:
            caption, colour = f"{caption}({names[data.labels[index]]})", _WRONG
            axes.spines[:].set(visible=True, color=_WRONG, linewidth=2.5)
        elif data.labels is None and data.names:
            caption += short(data.names[index], 16)
        axes.set_xlabel(caption, color=colour, size=8, labelpad=3)


def _viewable(image: np.ndarray, wanted: Input) -> np.ndarray:
    """Grey or RGB values in 0..1. An input that is no picture shows as a strip or a mean."""
    try:
        height, width, channels = picture_shape(wanted)
    except DataError:
        height, width, channels = wanted.image_shape
    if wanted.layout == "NCHW":
        image = image.reshape(channels, height, width).transpose(1, 2, 0)
    image = image.reshape(height, width, channels)
    if image.dtype == np.uint8:
        values = image / 255
    else:
        values = (image - image.min()) / (np.ptp(image) or 1)
    if height * width == 1:
        return values.reshape(1, -1)
    return values[..., :3] if channels in (3, 4) else values.mean(axis=2)
