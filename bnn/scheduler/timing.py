"""Timings of launches, and of the layers that they compute."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bnn.batches import Batch, batch_of, each_part
from bnn.kernels.launch import Launch
from bnn.network import Network
from bnn.operations import Copy
from bnn.profiles import CPU, Placement, device_label
from bnn.scheduler.executable import Executable
from bnn.values import Shape

_BUDGET_SECONDS = 0.1
_FEWEST_REPEATS, _MOST_REPEATS = 3, 15


@dataclass(frozen=True)
class StepTiming:
    """One launch. `ms` is the median of `samples`; a copy's kernel is 'upload' or 'download'."""

    kind: Literal["compute", "copy", "repack"]
    layers: tuple[str, ...]
    shape: Shape
    device: str
    profile: str
    kernel: str
    ms: float
    samples: tuple[float, ...]


@dataclass(frozen=True)
class LayerTiming:
    """A fused layer has no `ms`: `fused_into` carries it. `operations` are for the whole batch."""

    name: str
    type: str
    shape: Shape
    device: str
    profile: str
    kernel: str
    ms: float | None
    fused_into: str | None
    ms_alone: float
    operations: int


@dataclass(frozen=True)
class Timings(Sequence[LayerTiming]):
    """A sequence of layers. `steps` is the plan as it runs, copies and repacks included."""

    batch: int
    layers: tuple[LayerTiming, ...]
    steps: tuple[StepTiming, ...]

    @property
    def total_ms(self) -> float:
        return sum(step.ms for step in self.steps)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index):  # type: ignore[no-untyped-def]  # an index or a slice
        return self.layers[index]


def time_steps(executable: Executable, images: Batch) -> tuple[int, list[StepTiming]]:
    """Time each launch on as many of the images as one run takes, and say how many that is."""
    plan = executable.plan
    elements = (buffer.layout.element for buffer in plan.inputs.values())
    sizes = (buffer.layout.strides[0] for buffer in plan.outputs.values())
    with executable.borrowed(len(images)) as workspace:
        images = each_part(_in_place, images[: workspace.capacity], elements)
        count = len(images)
        scores = batch_of(np.empty((count, size), np.float32) for size in sizes)
        kernels = workspace.kernels(count)
        started = time.perf_counter()
        workspace.run_on_host(images, scores)
        affordable = int(_BUDGET_SECONDS / (time.perf_counter() - started))
        samples = workspace.time(count, min(max(affordable, _FEWEST_REPEATS), _MOST_REPEATS))
    return count, [_step_timing(*row) for row in zip(plan.launches, kernels, samples, strict=True)]


def _in_place(images: np.ndarray, element: str) -> np.ndarray:
    """An array that a run reads where it lies, so that it is still there to be timed."""
    return np.require(images, element, ["C", "A"])


def _step_timing(launch: Launch, kernel: str, samples: list[float]) -> StepTiming:
    kind: Literal["compute", "copy", "repack"] = "compute" if launch.layers else "repack"
    if isinstance(launch.operation, Copy):
        kind, kernel = "copy", "upload" if launch.source.buffer.device == CPU else "download"
    device, profile = device_label(launch.placement.device), launch.placement.profile
    median = statistics.median(samples)
    return StepTiming(
        kind, launch.layers, launch.shape, device, profile, kernel, median, (*samples,)
    )


def layer_timings(
    network: Network,
    placements: Sequence[Placement],
    batch: int,
    planned: Sequence[StepTiming],
    unfused: Sequence[StepTiming],
) -> Timings:
    rows = []
    for layer, placement in zip(network.layers, placements, strict=True):
        steps = [step for step in planned if layer.name in step.layers]
        # A flatten or concat that moves nothing may have no launch at all.
        carrier, kernel = (steps[-1].layers[0], steps[-1].kernel) if steps else (layer.name, "view")
        rows.append(
            LayerTiming(
                name=layer.name,
                type=layer.type,
                shape=network.values[layer.name].shape,
                device=device_label(placement.device),
                profile=placement.profile,
                kernel=kernel,
                ms=sum((step.ms for step in steps), 0.0) if carrier == layer.name else None,
                fused_into=None if carrier == layer.name else carrier,
                ms_alone=sum(step.ms for step in unfused if layer.name in step.layers),
                operations=batch * network.operations(layer),
            )
        )
    return Timings(batch, tuple(rows), tuple(planned))
