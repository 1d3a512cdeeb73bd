"""One batch as a Chrome trace, which Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bnn.files import PathLike, whole_file
from bnn.profiles import CPU
from bnn.report.paths import Output
from bnn.report.timings import steps_json
from bnn.scheduler.timing import StepTiming, Timings
from bnn.values import shape_text

_LANES = ("CPU", "Copy", "GPU")
_DETAILS = ("device", "profile", "kernel", "ms_min", "ms_max")
_PROCESS = 1


def trace_output(path: Path) -> Output:
    """Other programs write Chrome traces too, so ours is known by its process's name."""
    return Output(path, rb'\{\s*"displayTimeUnit".*"name": "bnn, batch of ', (".json", ".trace"))


def write_trace(path: PathLike, timings: Timings) -> None:
    trace = {"displayTimeUnit": "ns", "traceEvents": list(_events(timings))}
    with whole_file(path) as draft:
        draft.write_text(json.dumps(trace, indent=1) + "\n")


def _events(timings: Timings) -> Iterator[dict[str, Any]]:
    """Each launch's median time, laid end to end."""
    lanes = list(dict.fromkeys([*_LANES, *map(_lane, timings.steps)]))
    title = f"bnn, batch of {timings.batch:,}"
    yield {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": title}}
    for thread, lane in enumerate(lanes, 1):
        described = {"ph": "M", "pid": _PROCESS, "tid": thread}
        yield described | {"name": "thread_name", "args": {"name": lane}}
        yield described | {"name": "thread_sort_index", "args": {"sort_index": thread}}
    types = {layer.name: layer.type for layer in timings}
    # Count in whole nanoseconds, and leave one between slices: viewers drop any that overlap.
    now = 0
    for step, row in zip(timings.steps, steps_json(timings), strict=True):
        length = round(1e6 * step.ms)
        computed = " + ".join(f"{name} {types[name]}" for name in step.layers)
        yield {
            "ph": "X",
            "pid": _PROCESS,
            "tid": 1 + lanes.index(_lane(step)),
            "name": computed or (step.kernel if step.kind == "copy" else step.kind),
            "cat": step.kind,
            "ts": now / 1e3,
            "dur": length / 1e3,
            "args": {"shape": shape_text(step.shape)} | {key: row[key] for key in _DETAILS},
        }
        now += length + 1


def _lane(step: StepTiming) -> str:
    if step.kind == "copy":
        return "Copy"
    return "CPU" if step.device == CPU else step.device.upper()
