"""Accuracy against the rate of bit errors, with the spread over repeats."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnn.report.figures import FAINT, drawing, short
from bnn.values import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDEST_LINEAR = 30  # the highest rate over the lowest, past which the axis is logarithmic


def write_plot(path: Path, result: dict[str, Any], measure: str, noun: str) -> None:
    """The kind of bits with more rates runs along the axis. The other has a line for each rate."""
    from matplotlib import colormaps
    from matplotlib.ticker import PercentFormatter

    points = result["points"]
    rates = {x: sorted({each[f"{x}_rate"] for each in points}) for x in ("weight", "activation")}
    along, across = sorted(rates, key=lambda x: (-len(rates[x]), not result[f"{x}_bits"]))
    with drawing(path) as figure:
        figure.set_size_inches(7.5, 4.6)
        axes = figure.subplots()
        for index, rate in enumerate(rates[across]):
            colour = colormaps["viridis"](0.2 + 0.65 * index / max(1, len(rates[across]) - 1))
            line = [each[measure] for each in points if each[f"{across}_rate"] == rate]
            mean, low, high = ([each[key] for each in line] for key in ("mean", "min", "max"))
            label = f"{across} rate {rate:g}" if result[f"{across}_bits"] else None
            axes.plot(rates[along], mean, marker="o", ms=4, lw=1.5, c=colour, label=label)
            axes.fill_between(rates[along], low, high, color=colour, alpha=0.18, lw=0)
            axes.vlines(rates[along], low, high, color=colour, lw=1)
        clean = 1 if measure == "agreement" else result["clean_accuracy"]
        axes.axhline(clean, ls="--", lw=1, c=FAINT, label="without faults", zorder=1)
        _scale_rates(axes, rates[along])
        axes.set(xlabel=f"{along} bit error rate", ylabel=measure, ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(color="#e3e7ec", linewidth=0.7)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(FAINT)
        figure.legend(loc="outside right center", frameon=False)
        axes.set_title(
            f"{short(result['net'], 50)} on {counted(result['images'], noun)}\n"
            f"The mean, the lowest and the highest of {counted(result['repeats'], 'repeat')}",
            size=10,
        )


def _scale_rates(axes: "Axes", rates: list[float]) -> None:
    lowest = min(filter(None, rates), default=1)
    if rates[-1] <= _WIDEST_LINEAR * lowest:
        return
    if rates[0]:
        axes.set_xscale("log")
    else:  # 0 stands one step to the left of the first power of ten
        axes.set_xscale("symlog", linthresh=10.0 ** math.floor(math.log10(lowest)))
        axes.set_xlim(-lowest / 20, 1.3 * rates[-1])
