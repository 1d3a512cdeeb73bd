"""What `bnn run` found."""

import math
from collections.abc import Sequence
from typing import Any

from bnn.profiles import CPU
from bnn.report.machine import describe_machine
from bnn.report.output import LONG_TABLE, facts, milliseconds, three_digits
from bnn.report.timings import layers_json, short_timing_table, steps_json, timing_table
from bnn.scheduler.timing import Timings
from bnn.values import counted

_PERCENTILES = (50, 90, 99)


def run_json(
    run: dict[str, Any], latencies_ms: Sequence[float], timings: Timings
) -> dict[str, Any]:
    """Add rates, percentiles, each layer's time and the machine to what a run recorded."""
    ordered = sorted(latencies_ms)
    # By nearest rank, so that each is a time that was measured.
    percentiles = {f"p{p}": ordered[math.ceil(p * len(ordered) / 100) - 1] for p in _PERCENTILES}
    return run | {
        "batch": timings.batch,
        "images_per_second": run["images"] / run["seconds"],
        "total_images_per_second": run["images"] / run["total_seconds"],
        "latency_ms": percentiles | {"calls": len(ordered)},
        "layers": layers_json(timings),
        "steps": steps_json(timings),
        **describe_machine(gpus=any(layer.device != CPU for layer in timings)),
    }


def run_text(run: dict[str, Any], timings: Timings, noun: str, all_layers: bool) -> str:
    net = run["net"] + (", with random weights: for timing only" if run["random_weights"] else "")
    rows = [("net", net), ("data", run["data"]), (f"{noun}s", f"{run['images']:,}")]
    if run["accuracy"] is not None:
        rows.append(("accuracy", f"{run['accuracy']:.2%}"))
    speed = f"{three_digits(run['images_per_second'])} {noun}s/s in predict alone"
    speed += f", in batches of {timings.batch:,}"
    if any(layer.device == CPU for layer in timings):
        speed += f", on {counted(run['threads'], 'CPU thread')}"
    latency = run["latency_ms"]
    percentiles = ", ".join(f"p{p} {milliseconds(latency[f'p{p}'])}" for p in _PERCENTILES)
    apart = f"{run['compile_seconds']:.2f} s to compile or load kernels, "
    apart += f"{run['reading_seconds']:.2f} s waiting for data"
    whole = f"{three_digits(run['total_images_per_second'])} {noun}s/s: "
    whole += f"{run['total_seconds']:.2f} s in all, with loading, reading, timing and writing"
    rows += [
        ("speed", speed),
        ("latency", f"{percentiles} ms for a batch ({latency['calls']:,} calls)"),
        ("not counted", apart),
        ("whole run", whole),
    ]
    title = f"Median times for a batch of {timings.batch:,}:"
    table = timing_table if all_layers or len(timings) <= LONG_TABLE else short_timing_table
    return f"{facts(rows)}\n\n{title}\n{table(timings)}"
