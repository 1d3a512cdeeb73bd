"""What `bnn faults` found, as a table and as files."""

import json
import statistics
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from bnn.errors import notices
from bnn.files import whole_file
from bnn.layers import Step, Weighted
from bnn.report.fault_plot import write_plot
from bnn.report.figures import PNG_SIGNATURE, plotting_problem
from bnn.report.machine import describe_machine
from bnn.report.output import facts, listed, table
from bnn.report.paths import Output
from bnn.report.sweeps import Row, write_csv
from bnn.scheduler.net import Net
from bnn.values import counted

_RATES = "weight_rate", "activation_rate"
_COLUMNS = *_RATES, "repeat", "accuracy", "agreement", "seconds"
_CSV, _JSON, _PLOT = "faults.csv", "faults.json", "faults.png"
_NAMED_LAYERS = 12


def faults_json(
    about: Row, net: Net, weighted: Sequence[Weighted], steps: Sequence[Step], rows: list[Row]
) -> Row:
    """Add the bits that were exposed, each point's spread, and the machine."""
    points = []
    for rates, group in groupby(rows, itemgetter(*_RATES)):
        repeats = list(group)
        spreads = {x: _spread([row[x] for row in repeats]) for x in ("accuracy", "agreement")}
        points.append(dict(zip(_RATES, rates, strict=True)) | spreads)
    return about | {
        "weight_bits": {layer.name: layer.weights.size for layer in weighted},
        "activation_bits": {layer.name: net.network.values[layer.name].size for layer in steps},
        "points": points,
        "rows": rows,
        **describe_machine(gpus=any(placement.on_gpu for placement in net.placements)),
    }


def _spread(shares: list[Any]) -> Row | None:
    if None in shares:
        return None
    deviation = statistics.stdev(shares) if shares[1:] else None
    mean = statistics.mean(shares)
    return {"mean": mean, "std": deviation, "min": min(shares), "max": max(shares)}


def _measure(result: Row) -> str:
    return "agreement" if result["clean_accuracy"] is None else "accuracy"


def faults_text(result: Row, noun: str) -> str:
    rows = [("net", result["net"]), ("data", result["data"]), (f"{noun}s", f"{result['images']:,}")]
    if result["clean_accuracy"] is None:
        rows.append(("accuracy", "unknown, as the data has no labels"))
    else:
        rows.append(("accuracy", f"{result['clean_accuracy']:.2%} without faults"))
    for label, key, each in (
        ("weights", "weight_bits", ""),
        ("activations", "activation_bits", f" for each {noun}"),
    ):
        if bits := result[key]:
            names = listed(list(bits), _NAMED_LAYERS)
            rows.append((label, f"{counted(sum(bits.values()), 'bit')}{each}, in {names}"))
    rows.append(("repeats", f"{result['repeats']:,}, from seed {result['seed']}"))
    measure, lines = _measure(result), []
    headers = ["weight rate", "activation rate", measure, "std", "lowest", "highest"]
    for point in result["points"]:
        shares = [*point[measure].values()] + [point["agreement"]["mean"]] * (measure == "accuracy")
        cells = ["" if share is None else f"{share:.2%}" for share in shares]
        lines.append([*(f"{point[rate]:g}" for rate in _RATES), *cells])
    headers += ["agreement"] * (measure == "accuracy")
    note = f"Agreement is the share of {noun}s that keep the class they get without faults."
    return f"{facts(rows)}\n\n{table(headers, lines, 0)}\n{note}"


def faults_outputs(folder: Path) -> list[Output]:
    signatures = {
        _CSV: ",".join(_COLUMNS).encode() + rb"\r?\n",
        _JSON: rb'\{\s*"net": .*"clean_accuracy": ',
    }
    if not plotting_problem():
        signatures[_PLOT] = PNG_SIGNATURE
    return [Output(folder / name, signature) for name, signature in signatures.items()]


def write_faults(folder: Path, result: Row, noun: str) -> None:
    write_csv(folder / _CSV, _COLUMNS, result["rows"])
    with whole_file(folder / _JSON) as draft:
        draft.write_text(json.dumps(result, indent=1) + "\n")
    if problem := plotting_problem():
        notices.warning("There is no plot, as %s", problem)
    else:
        write_plot(folder / _PLOT, result, _measure(result), noun)
