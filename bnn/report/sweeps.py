"""A sweep as tables, JSON and CSV."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bnn.files import whole_file
from bnn.profiles import device_label
from bnn.report.output import LONG_TABLE, SHORT_TABLE, short_note, table, three_digits
from bnn.report.spreadsheets import as_text
from bnn.tuning.candidates import Candidate
from bnn.tuning.measurements import Failure, Measurement, Outcome
from bnn.tuning.sweep import DOWNLOAD, HYBRID, UNIFORM, UPLOAD, Sweep

Row = dict[str, Any]
_OUTCOME_COLUMNS = ("ms", "ms_low", "ms_high", "runs", "images", "ran", "status", "error")
_PLACE_COLUMNS = ("device", "profile", "kernel")
LAYER_COLUMNS = ("batch", "layer", "type", *_PLACE_COLUMNS, *_OUTCOME_COLUMNS)
NETWORK_COLUMNS = ("batch", "arrangement", *_PLACE_COLUMNS, "images_per_second", *_OUTCOME_COLUMNS)
_MOST_FAILURES = 10
_CLEAR_LEAD = 1.03  # the least that a winner's median beats the others by


def outcome_json(outcome: Outcome) -> Row:
    row: Row = dict.fromkeys(_OUTCOME_COLUMNS)
    if isinstance(outcome, Failure):
        return row | {"status": "wrong" if outcome.wrong else "failed", "error": outcome.reason}
    row |= {name: getattr(outcome, name, None) for name in _OUTCOME_COLUMNS}
    return row | {"status": "estimated" if outcome.estimated else "measured"}


def _place(candidate: Candidate) -> Row:
    placement = candidate.placement
    values = device_label(placement.device), placement.profile, candidate.kernel
    return dict(zip(_PLACE_COLUMNS, values, strict=True))


def sweep_json(sweep: Sweep) -> Row:
    types = {layer.name: layer.type for layer in sweep.network.layers}
    gpu = sweep.gpu and device_label(sweep.gpu)
    layers, copies, networks = [], [], []
    for batch in sweep.batches:
        for (name, candidate), found in sweep.layers.items():
            layer = {"batch": batch, "layer": name, "type": types[name]}
            layers.append(layer | _place(candidate) | outcome_json(found[batch]))
        for (name, direction), found in sweep.copies.items():
            copy = {"batch": batch, "layer": f"{direction} {name}", "type": "copy", "device": gpu}
            copies.append(copy | {"kernel": direction} | outcome_json(found[batch]))
        for (arrangement, candidate), found in sweep.networks.items():
            row = outcome_json(found[batch])
            row["images_per_second"] = row["ms"] and 1e3 * batch / row["ms"]
            networks.append({"batch": batch, "arrangement": arrangement} | _place(candidate) | row)
    return {
        "batches": sweep.batches,
        "switch_ms": sweep.switch_ms,
        "layers": layers,
        "copies": copies,
        "networks": networks,
    }


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with whole_file(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()})


def arrangement_label(sweep: Sweep, arrangement: str) -> str:
    if arrangement == HYBRID:
        return "step and flatten on the CPU"
    return "all on one device" if sweep.gpu else "all on the CPU"


def sweep_text(sweep: Sweep, all_layers: bool = False) -> str:
    notes = ["* fastest in its row, and clear of the noise; a row without one has a tie"]
    count = len(sweep.network.layers)
    shown = slowest_layers(sweep, count if all_layers or count <= LONG_TABLE else SHORT_TABLE)
    if len(shown) < count:
        notes.append(f"These are the {len(shown)} slowest layers. {short_note(count)}")
    found = [*sweep.layers.values(), *sweep.copies.values(), *sweep.networks.values()]
    if any(isinstance(o, Measurement) and o.estimated for each in found for o in each.values()):
        notes.append(f"~ over the time budget: timed on fewer {sweep.network.noun}s, and scaled")
    if any(layer.type == "gemm" for layer in sweep.network.layers):
        notes.append("A gemm has one window, so Y divides nothing: XY is X there, and YZ is Z.")
    if sweep.switch_ms is not None:
        notes.append("The hybrid network has step and flatten on the CPU.")
        notes.append(
            "A copy moves that row's result. Each visit to the GPU also costs "
            f"{three_digits(sweep.switch_ms)} ms to launch and await."
        )
    else:
        notes.append("These are the CPU's profiles: the axes that its threads may split.")
    tables = [_batch_table(sweep, batch, shown) for batch in sweep.batches]
    return "\n\n".join([*tables, "\n".join(notes + failure_lines(sweep.failures))])


def _batch_table(sweep: Sweep, batch: int, shown: Sequence[str]) -> str:
    directions = (UPLOAD, DOWNLOAD) if sweep.gpu else ()

    def row(title: list[str], outcomes: Sequence[Outcome | None], value: str = "") -> list[str]:
        copies = (sweep.copies.get((value, each), {}).get(batch) for each in directions)
        best = clear_winner(outcomes)
        cells = ["*" * bool(each and each is best) + cell(each) for each in outcomes]
        return [*title, *cells, *map(cell, copies)]

    rows = [row(["input", ""], [None] * len(sweep.candidates), "input")] if sweep.gpu else []
    for layer in (each for each in sweep.network.layers if each.name in shown):
        outcomes = [sweep.layers[layer.name, each][batch] for each in sweep.candidates]
        rows.append(row([layer.name, layer.type], outcomes, layer.name))
    for arrangement in (UNIFORM, HYBRID) if sweep.gpu else (UNIFORM,):
        whole = [sweep.networks.get((arrangement, c), {}).get(batch) for c in sweep.candidates]
        rows.append(row(["network", arrangement], whole))
    headers = ["layer", "type", *(each.label for each in sweep.candidates), *directions]
    text = table(headers, rows, 2)
    return (
        f"Batch of {batch:,}: median ms for each layer alone, then for a whole predict call\n{text}"
    )


def fastest(outcomes: Iterable[Outcome | None]) -> Measurement | None:
    measured = (each for each in outcomes if isinstance(each, Measurement))
    return min(measured, key=lambda each: each.ms, default=None)


def clear_winner(outcomes: Sequence[Outcome | None]) -> Measurement | None:
    """The fastest, if even its slow runs beat every other candidate's fast ones.

    One run has no spread, and so doesn't show whether a lead short of twofold is noise.
    """
    best = fastest(outcomes)
    for other in (x for x in outcomes if isinstance(x, Measurement) and x is not best):
        assert best
        lead = _CLEAR_LEAD if min(best.runs, other.runs) > 1 else 2
        if other.ms_low <= best.ms_high or other.ms <= lead * best.ms:
            return None
    return best


def slowest_layers(sweep: Sweep, count: int) -> list[str]:
    """Those that take longest at the largest batch, in their own order."""
    names = [layer.name for layer in sweep.network.layers]

    def best_ms(name: str) -> float:
        best = fastest(sweep.layers[name, each][sweep.batches[-1]] for each in sweep.candidates)
        return best.ms if best else math.inf

    kept = set(sorted(names, key=best_ms)[-count:])
    return [name for name in names if name in kept]


def cell(outcome: Outcome | None) -> str:
    if isinstance(outcome, Measurement):
        return "~" * outcome.estimated + three_digits(outcome.ms)
    return "" if outcome is None else outcome_json(outcome)["status"]


def failure_lines(failures: Mapping[str, Failure]) -> list[str]:
    """Wrong results come first."""
    ordered = sorted(failures.items(), key=lambda entry: not entry[1].wrong)
    lines = [
        f"{'WRONG' if failure.wrong else 'Failed'}: {what}: {failure.reason.splitlines()[0]}"
        for what, failure in ordered[:_MOST_FAILURES]
    ]
    left_out = len(ordered) - len(lines)
    return [*lines, f"And {left_out} more."] if left_out else lines
