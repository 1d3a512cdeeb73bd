"""A sweep's pictures: a heat map of layers by candidates, and throughput against batch size."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, NullFormatter, NullLocator

from bnn.report.figures import FAINT, INK, drawing, short
from bnn.report.sweeps import arrangement_label, cell, clear_winner, slowest_layers
from bnn.tuning.measurements import Measurement, Outcome
from bnn.tuning.sweep import HYBRID, UNIFORM, ByBatch, Sweep

_SLOWEST_SHADE = 1000
_SHADES = LinearSegmentedColormap.from_list(
    "slowdown", ["#f4f9fd", "#b5d4ec", "#5b9bd0", "#24609f", "#10294b"]
).with_extremes(bad="#e4e4e4")
_WINNER = "#e8590c"
_MOST_ROWS = 48
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_LINES = {
    "CPU": ("#6b7785", "s"),
    "X": ("#0072b2", "o"),
    "Y": ("#e69f00", "v"),
    "Z": ("#cc79a7", "^"),
    "XY": ("#009e73", "D"),
    "XZ": ("#56b4e9", "P"),
    "YZ": ("#a39b12", "X"),
    "XYZ": ("#d55e00", "o"),
    "XYZ popcount": ("#d55e00", "o"),
    "XYZ tensor": (INK, "o"),
}


def write_plots(heat_map: Path, throughput: Path, sweep: Sweep, title: str) -> None:
    for path, draw in ((heat_map, _heat_map), (throughput, _throughput)):
        with drawing(path) as figure:
            draw(figure, sweep, short(title, 100))


def _shown_batches(batches: list[int]) -> list[int]:
    """The smallest, the largest, and of those between, the nearest to 64."""
    middle = sorted(batches[1:-1], key=lambda batch: abs(math.log(batch / 64)))[:1]
    return sorted({batches[0], *middle, batches[-1]})


def _heat_map(figure: Figure, sweep: Sweep, title: str) -> None:
    batches, names = _shown_batches(sweep.batches), slowest_layers(sweep, _MOST_ROWS)
    types = {layer.name: layer.type for layer in sweep.network.layers}
    width = max(7.5, 2.2 + 0.53 * len(sweep.candidates) * len(batches))
    figure.set_size_inches(width, 2.0 + 0.27 * len(names))
    cut = f" (the {len(names)} slowest layers)" if len(names) < len(types) else ""
    figure.suptitle(f"{title}\nMilliseconds for each layer alone{cut}", size=11)
    panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
    for axes, batch in zip(panels, batches, strict=True):
        grid = [[sweep.layers[name, each][batch] for each in sweep.candidates] for name in names]
        image = _draw_cells(axes, grid)
        axes.set_title(f"batch of {batch:,}", size=10, weight="bold")
        labels = [
            each.label.replace(" ", "\n").replace("popcount", "popc.") for each in sweep.candidates
        ]
        axes.set_xticks(range(len(labels)), labels, size=8)
        axes.set_yticks(range(len(names)), [f"{short(name, 18)} {types[name]}" for name in names])
    bar = figure.colorbar(image, ax=panels, aspect=30, pad=0.015, extend="max")
    bar.set_ticks([1, 10, 100, _SLOWEST_SHADE], labels=["1×", "10×", "100×", "1000×"])  # noqa: RUF001
    bar.set_label("time over the row's fastest")
    bar.minorticks_off()
    bar.outline.set_visible(False)
    note = "A frame marks a row's fastest, if it is clear of the noise.   "
    note += "~ was timed on a smaller batch, and scaled."
    figure.supxlabel(note, size=8, color=FAINT)


def _draw_cells(axes: Axes, grid: list[list[Outcome]]) -> Any:
    ms = np.array([[o.ms if isinstance(o, Measurement) else np.nan for o in row] for row in grid])
    ms = ms.clip(1e-6)
    slowdown = ms / np.fmin.reduce(ms, axis=1, keepdims=True)
    image = axes.imshow(slowdown, cmap=_SHADES, norm=LogNorm(1, _SLOWEST_SHADE), aspect="auto")
    for y, row in enumerate(grid):
        best = clear_winner(row)
        for x, outcome in enumerate(row):
            ink = "white" if slowdown[y, x] > 25 else INK
            weight = "bold" if outcome is best else "normal"
            axes.text(x, y, cell(outcome), ha="center", va="center", size=7, c=ink, weight=weight)
            if outcome is best:
                frame = Rectangle((x - 0.47, y - 0.44), 0.94, 0.88, fill=False, ec=_WINNER, lw=1.3)
                axes.add_patch(frame).set_zorder(3)
    axes.set_xticks(np.arange(ms.shape[1] + 1) - 0.5, minor=True)
    axes.set_yticks(np.arange(ms.shape[0] + 1) - 0.5, minor=True)
    axes.grid(which="minor", color="white", linewidth=1.2)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    return image


def _throughput(figure: Figure, sweep: Sweep, title: str) -> None:
    arrangements = (UNIFORM, HYBRID) if sweep.gpu else (UNIFORM,)
    figure.set_size_inches(2.6 + 4.9 * len(arrangements), 5.2)
    figure.suptitle(f"{title}\nThroughput of predict alone, from host memory and back", size=11)
    panels = figure.subplots(1, len(arrangements), sharey=True, squeeze=False)[0]
    for axes, arrangement in zip(panels, arrangements, strict=True):
        for each in sweep.candidates:
            # The CPU alone stands in both panels, for comparison.
            found = sweep.networks.get((arrangement, each)) or sweep.networks[UNIFORM, each]
            _draw_line(axes, each.label, found)
        axes.set_title(arrangement_label(sweep, arrangement), size=10, weight="bold")
        axes.set(xscale="log", yscale="log", xlabel="batch size")
        ticks = sweep.batches[:: math.ceil(len(sweep.batches) / 12)]
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(color="#e3e7ec", linewidth=0.7)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(FAINT)
    first = panels[0]
    first.set_ylabel(f"{sweep.network.noun}s a second")
    low, high = first.get_ylim()
    first.yaxis.set_major_formatter(EngFormatter())
    first.yaxis.set_minor_formatter(EngFormatter() if high < 20 * low else NullFormatter())
    handles = first.get_legend_handles_labels()[0][::-1]
    outcomes = (each for found in sweep.networks.values() for each in found.values())
    if any(isinstance(each, Measurement) and each.estimated for each in outcomes):
        label = f"scaled from\nfewer {sweep.network.noun}s"
        handles.append(Line2D([], [], ls="", marker="o", mfc="white", mec=FAINT, label=label))
    figure.legend(handles=handles, loc="outside right center", frameon=False)


def _draw_line(axes: Axes, label: str, found: ByBatch) -> None:
    colour, marker = _LINES[label]
    points = [each for each in found.values() if isinstance(each, Measurement)]
    batches = np.array([each.batch for each in points])
    rates, fast, slow = (
        1e3 * batches / np.array([getattr(each, name) for each in points])
        for name in ("ms", "ms_low", "ms_high")
    )
    style = "--" if label == "CPU" else "-"
    axes.plot(batches, rates, style, c=colour, marker=marker, ms=4.5, lw=1.5, label=label)
    axes.fill_between(batches, slow, fast, color=colour, alpha=0.15, lw=0)
    scaled = np.array([each.estimated for each in points], bool)
    axes.plot(batches[scaled], rates[scaled], ls="", marker=marker, ms=5, mfc="white", mec=colour)
