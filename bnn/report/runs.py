"""What `bnn run` found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bnn.kernels.cores import available_cores
from bnn.profiles import CPU
from bnn.report.output import facts, milliseconds, three_digits
from bnn.report.timings import layers_json, steps_json, timing_table
from bnn.scheduler.timing import Timings
from bnn.values import counted

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class RunReport:
    """`seconds` is the time of warm `predict` calls over all images; latencies are of one batch.

    `total_seconds` is the whole command's, by the clock.
    """

    net: str
    data: str
    images: int
    accuracy: float | None
    random_weights: bool
    seconds: float
    reading_seconds: float
    latencies_ms: Sequence[float]
    timings: Timings
    compile_seconds: float
    threads: int | None
    precision: str
    total_seconds: float

    def as_json(self) -> dict[str, Any]:
        from bnn.report.machine import describe_machine

        return {
            "net": self.net,
            "data": self.data,
            "random_weights": self.random_weights,
            "images": self.images,
            "accuracy": self.accuracy,
            "batch": self.timings.batch,
            "threads": self.threads or available_cores(),
            "precision": self.precision,
            "images_per_second": self.images / self.seconds,
            "seconds": self.seconds,
            "reading_seconds": self.reading_seconds,
            "compile_seconds": self.compile_seconds,
            "total_seconds": self.total_seconds,
            "total_images_per_second": self.images / self.total_seconds,
            "latency_ms": self._percentiles() | {"calls": len(self.latencies_ms)},
            "layers": layers_json(self.timings),
            "steps": steps_json(self.timings),
            **describe_machine(gpus=any(layer.device != CPU for layer in self.timings)),
        }

    def as_text(self) -> str:
        net = self.net + (", with random weights: for timing only" if self.random_weights else "")
        rows = [("net", net), ("data", self.data), ("images", f"{self.images:,}")]
        if self.accuracy is not None:
            rows.append(("accuracy", f"{self.accuracy:.2%}"))
        speed = f"{three_digits(self.images / self.seconds)} images/s in predict alone"
        speed += f", in batches of {self.timings.batch:,}"
        if any(layer.device == CPU for layer in self.timings):
            threads = self.threads or available_cores()
            speed += f", on {counted(threads, 'CPU thread')}"
        latency = ", ".join(f"{p} {milliseconds(ms)}" for p, ms in self._percentiles().items())
        apart = f"{self.compile_seconds:.2f} s to compile or load kernels, "
        apart += f"{self.reading_seconds:.2f} s waiting for data"
        whole = f"{three_digits(self.images / self.total_seconds)} images/s: "
        whole += f"{self.total_seconds:.2f} s in all, with loading, reading, timing and writing"
        rows += [
            ("speed", speed),
            ("latency", f"{latency} ms for a batch ({len(self.latencies_ms):,} calls)"),
            ("not counted", apart),
            ("whole run", whole),
        ]
        title = f"Median times for a batch of {self.timings.batch:,}:"
        return f"{facts(rows)}\n\n{title}\n{timing_table(self.timings)}"

    def _percentiles(self) -> dict[str, float]:
        """By nearest rank, so that each is a time that was measured."""
        ordered = sorted(self.latencies_ms)
        return {f"p{p}": ordered[math.ceil(p * len(ordered) / 100) - 1] for p in _PERCENTILES}
