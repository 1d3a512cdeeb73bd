"""Timing whole networks as users call them: `predict`, from host memory to host memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bnn.batches import Batch, parts_of
from bnn.kernels.devices import precompile
from bnn.plan.planner import Plan, make_plan
from bnn.profiles import CPU, Placement
from bnn.scheduler.net import Net
from bnn.stopwatch import in_turns
from bnn.tuning.cache import digest, structure
from bnn.tuning.measurements import Failure, Measurement, Outcome, affordable
from bnn.tuning.study import Study, most_images, repeated
from bnn.verification import is_exact

_TURN_MS = 3.0
_SOLO_ROUNDS, _RACE_ROUNDS = 3, 9
_ENOUGH_MS = 100.0  # a net that has been timed for this long skips the later rounds


@dataclass(frozen=True)
class Setup:
    """One way to run the network. If `threads` is None, the study's number applies."""

    placements: tuple[Placement, ...]
    threads: int | None = None

    @property
    def devices(self) -> list[str]:
        return sorted({placement.device for placement in self.placements})


class Racer:
    """Times whole nets against each other. A net stays loaded until a race leaves it out."""

    def __init__(self, study: Study, batches: Sequence[int]) -> None:
        self._study, self._batches = study, batches
        self._plans: dict[Setup, tuple[Plan, str]] = {}
        self._nets: dict[Setup, Net] = {}
        self._uncompiled: list[Plan] = []
        self._kernels: list[object] = []  # held so that they stay loaded

    def expect(self, setups: Iterable[Setup]) -> None:
        """Plan setups ahead of their races, so that all their kernels compile together."""
        study = self._study
        for setup in setups:
            if setup not in self._plans:
                plan = make_plan(study.network, setup.placements, CPU, study.precision)
                self._plans[setup] = plan, digest(structure(plan.launches), self._where(setup))
                self._uncompiled.append(plan)

    def identity(self, setup: Setup) -> str:
        """A digest that two setups share if they have the same plan, hardware and threads."""
        self.expect([setup])
        return self._plans[setup][1]

    def _where(self, setup: Setup) -> str:
        devices = sorted({CPU, *setup.devices})
        return "; ".join(self._study.hardware(device, setup.threads) for device in devices)

    def race(
        self, predicted_ms: Mapping[Setup, float], batch: int, budget_ms: float
    ) -> dict[Setup, Outcome]:
        """Time the setups in turns. Cached times are used only if they had the same rivals."""
        study = self._study
        most = min(
            batch, most_images(study.samples[0].nbytes, study.network.empty_outputs(1).nbytes)
        )
        counts = {
            setup: affordable(most, ms * most / batch, budget_ms)
            for setup, ms in predicted_ms.items()
        }
        entries = {setup: (self.identity(setup), count) for setup, count in counts.items()}
        rivals = digest(sorted(entries.values()))
        keys = {setup: digest(entry, rivals) for setup, entry in entries.items()}
        found: dict[Setup, Outcome] = {
            setup: known for setup, key in keys.items() if (known := study.cache.get(key))
        }
        if len(found) < len(keys):
            found = self._run(counts)
            for setup, outcome in found.items():
                if isinstance(outcome, Measurement):
                    study.cache.put(keys[setup], outcome, _summary(setup), self._where(setup))
                else:
                    study.failures.setdefault(_summary(setup), outcome)
        return {
            setup: outcome.scaled(batch) if isinstance(outcome, Measurement) else outcome
            for setup, outcome in found.items()
        }

    def _run(self, counts: dict[Setup, int]) -> dict[Setup, Outcome]:
        for setup in self._nets.keys() - counts.keys():
            self._nets.pop(setup).close()
        launches = [launch for plan in self._uncompiled for launch in plan.launches]
        self._kernels += precompile(launches, self._batches)
        self._uncompiled.clear()
        images = repeated(self._study.samples, max(counts.values()))
        scores = self._study.network.empty_outputs(len(images))
        calls, failures = {}, {}
        errors: dict[Setup, Exception] = {}  # whatever stops one net, the others may still run
        for setup, count in counts.items():
            for part in parts_of(scores[:count]):
                part.fill(np.nan)
            try:
                call = partial(self._net(setup).predict, images[:count], scores[:count])
                call()
                if fault := self._mismatch(scores[:count]):
                    failures[setup] = Failure(fault, wrong=True)
                else:
                    calls[setup] = call
            except Exception as error:
                errors[setup] = error
        rounds = _RACE_ROUNDS if len(counts) > 1 else _SOLO_ROUNDS
        samples = in_turns(calls, rounds, _TURN_MS, enough_ms=_ENOUGH_MS, errors=errors)
        failures |= {setup: Failure.of(error) for setup, error in errors.items()}
        return {
            setup: failures.get(setup) or Measurement.of(samples[setup], count)
            for setup, count in counts.items()
        }

    def _net(self, setup: Setup) -> Net:
        if setup not in self._nets:
            study, batch = self._study, max(self._batches)
            threads = setup.threads or study.threads
            self._nets[setup] = Net(
                study.network, setup.placements, threads, batch, study.precision
            )
        return self._nets[setup]

    def _mismatch(self, scores: Batch) -> str | None:
        """Scores are checked only if exact: a float sum's rounding may rightly flip a bit."""
        study = self._study
        if not is_exact(study.network, study.precision):
            return None
        for name, found in zip(study.network.output_shapes, parts_of(scores), strict=True):
            right = repeated(study.expected[name].astype(np.float32), len(found))
            wrong = (found.reshape(right.shape) != right).any(axis=(1, 2, 3))
            if wrong.any():
                return f"the scores of image {wrong.argmax()} differ"
        return None

    def close(self) -> None:
        while self._nets:
            self._nets.popitem()[1].close()
        self._kernels.clear()


def _summary(setup: Setup) -> str:
    kinds = dict.fromkeys(f"{p.device} {p.profile} {p.kernel}" for p in setup.placements)
    return f"all {len(setup.placements)} layers on {' and '.join(kinds)}"
