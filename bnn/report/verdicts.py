"""What `bnn verify` found."""

import math
from dataclasses import asdict
from typing import Any

from bnn.profiles import device_label
from bnn.report.machine import describe_machine
from bnn.scheduler.net import Net
from bnn.verification import Verdict


def verdict_json(name: str, data: str, net: Net, verdict: Verdict) -> dict[str, Any]:
    found = asdict(verdict)
    for key, value in (found["mismatch"] or {}).items():
        if isinstance(value, float) and not math.isfinite(value):
            found["mismatch"][key] = str(value)  # JSON has no NaN or infinity
    return {
        "net": name,
        "data": data,
        "ok": verdict.mismatch is None,
        **found,
        "devices": sorted({device_label(placement.device) for placement in net.placements}),
        **describe_machine(gpus=any(placement.on_gpu for placement in net.placements)),
    }


def verdict_text(about: dict[str, Any], net: Net, verdict: Verdict, is_random: bool) -> str:
    weights = " with random weights" if about["random_weights"] else ""
    subject, data = f"{about['net']}{weights} on {' and '.join(about['devices'])}", about["data"]
    if verdict.mismatch:
        return f"MISMATCH: {subject}, with {data}: {verdict.mismatch}"
    agreement = "are identical to" if verdict.exact else f"are within {verdict.tolerance:g} of"
    nouns = f"{net.network.noun}s"
    checked = f"random {nouns}" if is_random else f"{nouns} of {data}"
    return (
        f"OK: {subject}: all {len(net.network.layers)} layers, unfused and fused, {agreement} the "
        f"reference on {verdict.images:,} {checked}"
    )
