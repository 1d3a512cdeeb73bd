"""The timing table: the plan's layers, copies and repacks in the order they run."""

from dataclasses import asdict
from itertools import takewhile
from typing import Any

from bnn.report.output import SHORT_TABLE, milliseconds, short_note, table, with_prefix
from bnn.scheduler.timing import Timings
from bnn.values import shape_text

_TEXT_HEADERS = ("layer", "type", "shape", "device", "profile", "kernel")
_NUMBER_HEADERS = ("ms", "share", "op/s", "ms alone", "op/s alone")


def layers_json(timings: Timings) -> list[dict[str, Any]]:
    """A fused group's time, share and rate are reported on the layer that the rest fused into."""
    group_operations = dict.fromkeys((layer.name for layer in timings), 0)
    for layer in timings:
        group_operations[layer.fused_into or layer.name] += layer.operations
    total_ms = timings.total_ms
    return [
        asdict(layer)
        | {
            "share": None if layer.ms is None else _share(layer.ms, total_ms),
            "operations_per_second": _rate(group_operations[layer.name], layer.ms),
            "operations_per_second_alone": _rate(layer.operations, layer.ms_alone),
        }
        for layer in timings
    ]


def steps_json(timings: Timings) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in asdict(step).items() if key != "samples"}
        | {"ms_min": min(step.samples), "ms_max": max(step.samples)}
        for step in timings.steps
    ]


def _share(ms: float, total_ms: float) -> float:
    return ms / total_ms if total_ms else 0.0


def _rate(operations: int, ms: float | None) -> float | None:
    return 1e3 * operations / ms if operations and ms else None


def timing_table(timings: Timings) -> str:
    waiting = {row["name"]: row for row in layers_json(timings)}
    names, total_ms, rows = list(waiting), timings.total_ms, []
    unlaunched = waiting.keys() - {name for step in timings.steps for name in step.layers}
    for step in timings.steps:
        if step.kind != "compute":
            profile = "" if step.kind == "copy" else step.profile
            place = [shape_text(step.shape), step.device, profile, step.kernel]
            share = f"{_share(step.ms, total_ms):.1%}"
            rows.append(["", step.kind, *place, milliseconds(step.ms), share, "", "", ""])
        # A flatten or concat that moves nothing has no launch, so it is shown before its successor.
        for name in filter(waiting.__contains__, step.layers):
            views = list(takewhile(unlaunched.__contains__, reversed(names[: names.index(name)])))
            rows += [_layer_row(waiting.pop(each)) for each in (*reversed(views), name)]
    operations = sum(layer.operations for layer in timings)
    totals = [milliseconds(total_ms), "100.0%", _rate_text(_rate(operations, total_ms))]
    rows.append(["total", *[""] * (len(_TEXT_HEADERS) - 1), *totals, "", ""])
    text = table(_TEXT_HEADERS + _NUMBER_HEADERS, rows, len(_TEXT_HEADERS))
    if any(layer.type == "gemm" and layer.profile in ("Y", "XY", "YZ") for layer in timings):
        text += "\nA gemm has one window, so Y in its profile divides nothing."
    return text


def short_timing_table(timings: Timings) -> str:
    """The time of each kind of launch, with all that is fused into it, then the slowest layers."""
    types, total_ms = {layer.name: layer.type for layer in timings}, timings.total_ms
    kinds: dict[tuple[str, str, str], list[float]] = {}
    for step in timings.steps:
        kind = types[step.layers[0]] if step.kind == "compute" else step.kind
        kinds.setdefault((kind, step.device, step.kernel), []).append(step.ms)
    totals = sorted(kinds.items(), key=lambda entry: -sum(entry[1]))
    totals.append((("total", "", ""), [step.ms for step in timings.steps]))
    rows = [
        [*kind, f"{len(ms):,}", milliseconds(sum(ms)), f"{_share(sum(ms), total_ms):.1%}"]
        for kind, ms in totals
    ]
    by_kind = table(("type", "device", "kernel", "launches", "ms", "share"), rows, 3)
    timed = (row for row in layers_json(timings) if row["ms"] is not None)
    slowest = map(_layer_row, sorted(timed, key=lambda row: -row["ms"])[:SHORT_TABLE])
    by_layer = table(_TEXT_HEADERS + _NUMBER_HEADERS, list(slowest), len(_TEXT_HEADERS))
    return f"{by_kind}\n\nThe slowest layers:\n{by_layer}\n{short_note(len(timings))}"


def _layer_row(layer: dict[str, Any]) -> list[str]:
    row = [layer["name"], layer["type"], shape_text(layer["shape"])]
    row += [layer["device"], layer["profile"]]
    if layer["ms"] is None:
        row += [f"(in {layer['fused_into']})", "", "", ""]
    else:
        row += [layer["kernel"], milliseconds(layer["ms"]), f"{layer['share']:.1%}"]
        row.append(_rate_text(layer["operations_per_second"]))
    return [*row, milliseconds(layer["ms_alone"]), _rate_text(layer["operations_per_second_alone"])]


def _rate_text(rate: float | None) -> str:
    return "" if rate is None else with_prefix(rate)
