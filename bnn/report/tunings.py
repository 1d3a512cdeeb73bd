"""What `bnn tune` found."""

from dataclasses import asdict, replace
from itertools import groupby, pairwise
from typing import Any

from bnn.network import Network
from bnn.plan.fusion import fuse_layers, in_run_order
from bnn.profiles import CPU, device_label
from bnn.report.output import LONG_TABLE, table, three_digits
from bnn.report.sweeps import cell, failure_lines, outcome_json
from bnn.tuning.measurements import Measurement
from bnn.tuning.tuner import Finalist, Race, Tuning
from bnn.values import counted


def gains(race: Race) -> dict[str, float | None]:
    """How many times as fast as each baseline the winner is."""
    return {
        each.name: each.ms / race.winner.ms if isinstance(each.outcome, Measurement) else None
        for each in race.baselines
    }


def verdict(network: Network, tuning: Tuning) -> list[str]:
    """The findings in sentences, which also head the config."""
    race, winner = tuning.chosen, tuning.chosen.winner
    placements, devices = in_run_order(network, winner.setup.placements), winner.setup.devices
    if len(race.baselines) == 1:
        where = "Every layer runs on the CPU; no GPU was tried."
    elif len(devices) == 1:
        where = f"One device for everything is best: the {'CPU' if CPU in devices else 'GPU'}."
    else:
        on_gpu = sum(each.on_gpu for each in placements)
        changes = sum(a.device != b.device for a, b in pairwise(placements))
        where = (
            f"A mix is best: {on_gpu} of {len(placements)} layers on the GPU, with "
            f"{counted(changes, 'change')} of device."
        )
    speed = (
        f"A batch of {race.batch:,} takes {cell(winner.outcome)} ms in predict alone: "
        f"{race.images_per_second:,.0f} {network.noun}s/s."
    )
    if threads := winner.setup.threads:
        where += f" The CPU does best on {counted(threads, 'thread')}."
    ratios = [f"{gain:.2f}x {name}" for name, gain in gains(race).items() if gain]
    return [where, speed, *([f"Its speed is {', '.join(ratios)}."] if ratios else [])]


def tuning_text(network: Network, tuning: Tuning) -> str:
    race, parts = tuning.chosen, []
    if len(tuning.races) > 1:
        rows = [
            [
                f"{each.batch:,}" + " (chosen)" * (each is race),
                each.winner.name,
                cell(each.winner.outcome),
                f"{each.images_per_second:,.0f}",
            ]
            for each in tuning.races
        ]
        parts.append(table(["batch", "fastest", "ms", f"{network.noun}s/s"], rows, 2))
    rows = [_finalist_row(each, race) for each in sorted(race.finalists, key=lambda f: f.ms)]
    times = ["predicted ms", "measured ms", "10th to 90th percentile"]
    headers = ["finalist", "G: GPU, c: CPU", *times]
    parts += [table(headers, rows, 2), _placement_table(network, race.winner)]
    findings = verdict(network, tuning) + failure_lines(tuning.failures)
    return "\n\n".join([*parts, "\n".join(findings)])


def _finalist_row(finalist: Finalist, race: Race) -> list[str]:
    found, spread = finalist.outcome, ""
    if isinstance(found, Measurement):
        spread = f"{three_digits(found.ms_low)} to {three_digits(found.ms_high)}"
    devices = "".join("G" if each.on_gpu else "c" for each in finalist.setup.placements)
    return [
        finalist.name + " (chosen)" * (finalist is race.winner),
        devices if len(devices) <= 32 else f"{devices.count('G')} of {len(devices)} on the GPU",
        three_digits(finalist.predicted_ms) if finalist.predicted_ms else "",
        cell(found),
        spread,
    ]


def _placement_table(network: Network, winner: Finalist) -> str:
    rows = []
    for group in fuse_layers(network, winner.setup.placements):
        members, placement = group.members, group.placement
        names = " to ".join(dict.fromkeys([members[0].name, members[-1].name]))
        place = [device_label(placement.device), placement.profile, placement.kernel]
        rows.append([names, " + ".join(layer.type for layer in members), *place])
    if len(rows) <= LONG_TABLE:
        return table(["layers", "fused as", "device", "profile", "kernel"], rows, 5)
    placed = zip(network.run_order, in_run_order(network, winner.setup.placements), strict=True)
    rows = []
    for where, run in groupby(placed, lambda pair: replace(pair[1], fuse=True)):
        alike = [layer.name for layer, _ in run]
        names = " to ".join(dict.fromkeys([alike[0], alike[-1]]))
        rows.append([names, device_label(where.device), where.profile, where.kernel])
    return table(["layers", "device", "profile", "kernel"], rows, 4)


def tuning_json(network: Network, tuning: Tuning) -> dict[str, Any]:
    race, winner = tuning.chosen, tuning.chosen.winner
    return {
        "batch": race.batch,
        "ms": winner.ms,
        "images_per_second": race.images_per_second,
        "one_device": len(winner.setup.devices) == 1,
        "gain_over": gains(race),
        "layers": [
            {"name": layer.name, "type": layer.type, **asdict(placement)}
            | {"device": device_label(placement.device)}
            for layer, placement in zip(network.layers, winner.setup.placements, strict=True)
        ],
        "finalists": [
            {"name": each.name, "predicted_ms": each.predicted_ms} | outcome_json(each.outcome)
            for each in race.finalists
        ],
        "batches": [
            {"batch": each.batch, "images_per_second": each.images_per_second}
            | outcome_json(each.winner.outcome)
            for each in tuning.races
        ],
    }
