"""The tuner: measure every group, search for the cheapest paths, and race the best end to end."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from bnn.errors import ConfigError, RunError
from bnn.kernels.cores import available_cores
from bnn.plan.fusion import in_run_order, spans_of
from bnn.plan.pieces import PiecePlanner
from bnn.profiles import CPU, Placement
from bnn.tuning.bench import staging_ms, switch_ms, time_pieces
from bnn.tuning.candidates import candidates, hybrid, uniform
from bnn.tuning.measurements import Failure, Measurement, Outcome
from bnn.tuning.races import Racer, Setup
from bnn.tuning.search import Costs, Option, placements_of, shortest_paths
from bnn.tuning.study import Study, each_notice_once
from bnn.tuning.sweep import moves
from bnn.values import counted

ALL_CPU, ALL_GPU, HYBRID = "all CPU", "all GPU", "hybrid"
THROUGHPUT_BATCHES = tuple(1 << power for power in range(13))

_GROUP_BUDGET_MS, _RACE_BUDGET_MS = 10.0, 100.0
_PATHS = 6
_FINALIST_RATIO = 1.5  # a setup is raced if its prediction is within this many times the best
# The speed-up, beyond noise, that it takes to beat the default or the smaller batch.
_GROUP_MARGIN, _RACE_MARGIN, _BATCH_MARGIN = 1.03, 1.015, 1.02


@dataclass(frozen=True)
class Finalist:
    """`predicted_ms` is the sum of the measured parts, if all of them ran."""

    name: str
    setup: Setup
    predicted_ms: float | None
    outcome: Outcome

    @property
    def ms(self) -> float:
        return self.outcome.ms if isinstance(self.outcome, Measurement) else math.inf


def _ties(finalist: Finalist, fastest: Finalist) -> bool:
    """Other load on the machine can move a median, so it is also a tie if the ranges agree."""
    found, best = finalist.outcome, fastest.outcome
    if isinstance(found, Failure) or isinstance(best, Failure):
        return False
    is_noise = found.ms <= best.ms_high and found.ms_low <= best.ms_low
    return is_noise or found.ms <= _RACE_MARGIN * best.ms


@dataclass(frozen=True)
class Race:
    """The finalists at one batch size, simplest first."""

    batch: int
    finalists: list[Finalist]

    @property
    def winner(self) -> Finalist:
        """The simplest finalist that the fastest doesn't clearly beat."""
        fastest = min(self.finalists, key=lambda each: each.ms)
        return next((each for each in self.finalists if _ties(each, fastest)), fastest)

    @property
    def baselines(self) -> list[Finalist]:
        return [each for each in self.finalists if each.name in (ALL_CPU, ALL_GPU, HYBRID)]

    @property
    def images_per_second(self) -> float:
        return 1e3 * self.batch / self.winner.ms


@dataclass(frozen=True)
class Tuning:
    chosen: Race
    races: list[Race]
    failures: dict[str, Failure]


def tune(study: Study, batches: Sequence[int], max_latency_ms: float | None = None) -> Tuning:
    """Find the fastest setup for each batch, and choose the batch with the most images a second."""
    batches, limit = sorted(set(batches)), max_latency_ms or math.inf
    races: list[Race] = []
    with each_notice_once(), closing(Racer(study, batches)) as racer:
        parts = _PartTimes(study, batches)
        advance = study.progress("batches", len(batches))
        for batch in batches:
            races.append(_race(study, parts, racer, batch))
            advance()
            if races[-1].winner.ms > limit:
                break
    ran = [race for race in races if race.winner.ms < math.inf]
    if not ran:
        what, failure = next(iter(study.failures.items()))
        raise RunError(f"no placement works; the first to fail was {what}: {failure.reason}")
    allowed = [race for race in ran if race.winner.ms <= limit]
    if not allowed:
        raise ConfigError(
            f"no placement meets a latency of {limit:g} ms: the fastest takes "
            f"{ran[0].winner.ms:.3g} ms for a batch of {ran[0].batch}; raise --max-latency"
        )
    most = max(race.images_per_second for race in allowed)
    chosen = next(race for race in allowed if _BATCH_MARGIN * race.images_per_second >= most)
    return Tuning(chosen, races, study.failures)


class _PartTimes:
    """The measured time of every group of layers under every candidate, and of every copy."""

    def __init__(self, study: Study, batches: list[int]) -> None:
        self._study = study
        planner = PiecePlanner(study.network, study.precision)
        tried = [each.placement for each in candidates(study.gpu)]
        if (study.threads or available_cores()) == 1:  # on one thread, all profiles run alike
            tried = [each for each in tried if each.on_gpu or each == Placement()]
        devices = dict.fromkeys(placement.device for placement in tried)
        groups = {
            (start, stop, device): (
                planner.group(start, stop, Placement(device)),
                [placement for placement in tried if placement.device == device],
            )
            for start, stop in planner.spans()
            for device in devices
        }
        transfers = moves(planner, study.gpu)
        times = time_pieces(study, groups | transfers, batches, _GROUP_BUDGET_MS, winners_only=True)
        self._groups = {key: times[key] for key in groups}
        self._moves = {key: times[key][piece.placement] for key, (piece, _) in transfers.items()}
        self._switch_ms = switch_ms(study, planner) if study.gpu else 0.0

    def costs(self, batch: int) -> Costs:
        """A group's profile affects no other group, so only its best on each device is kept."""
        options = []
        for (start, stop, device), times in self._groups.items():
            if ran := [each for p in times for each in self._option(start, stop, p, batch)]:
                default = Placement(device)
                ran.sort(key=lambda o: o.placement != default)
                options.append(
                    min(ran, key=lambda o: o.ms * (1 if o.placement == default else _GROUP_MARGIN))
                )
        moved = {
            move: found.ms + staging_ms(self._study, move[0], batch)
            for move, by_batch in self._moves.items()
            if isinstance(found := by_batch[batch], Measurement)
        }
        return Costs(options, moved, self._switch_ms)

    def _option(self, start: int, stop: int, placement: Placement, batch: int) -> list[Option]:
        """One option, or none if it failed."""
        times = self._groups.get((start, stop, placement.device), {})
        found = times.get(replace(placement, fuse=True), {}).get(batch)
        return [Option(start, stop, placement, found.ms)] if isinstance(found, Measurement) else []

    def predicted_ms(
        self, placements: Sequence[Placement], costs: Costs, batch: int
    ) -> float | None:
        network = self._study.network
        placed = in_run_order(network, placements)
        spans = [(start, stop, placed[start]) for start, stop in spans_of(network, placements)]
        options = [option for span in spans for option in self._option(*span, batch)]
        paths = shortest_paths(network, replace(costs, options=options))
        return paths[0].ms if paths else None


def _race(study: Study, parts: _PartTimes, racer: Racer, batch: int) -> Race:
    network, costs = study.network, parts.costs(batch)
    baselines = {ALL_CPU: uniform(network, Placement())}
    if study.gpu:
        gpu = Placement(study.gpu)
        baselines |= {ALL_GPU: uniform(network, gpu), HYBRID: hybrid(network, gpu)}
    named = baselines | dict(_contenders(study, costs))
    predicted = {name: parts.predicted_ms(each, costs, batch) for name, each in named.items()}
    best = min(filter(None, predicted.values()), default=0.0)
    promising = [name for name, ms in predicted.items() if ms and ms <= _FINALIST_RATIO * best]

    entries = {name: Setup(named[name]) for name in (*baselines, *promising)}
    # Thread counts are compared on whole nets, as threads cost most between launches.
    on_cpu = [name for name in promising if CPU in entries[name].devices]
    on_cpu.sort(key=lambda name: predicted[name] or 0)
    for name in (name for name in on_cpu if name in (on_cpu[0], ALL_CPU)):
        for threads in _fewer_threads(study):
            variant = f"{name}, {counted(threads, 'thread')}"
            entries[variant], predicted[variant] = Setup(named[name], threads), None

    # Setups with the same plan are raced once, as the first of them.
    first = {racer.identity(setup): setup for setup in reversed(entries.values())}
    expected_ms = {
        setup: predicted[name] or best * available_cores() / (setup.threads or 1)
        for name, setup in reversed(entries.items())
        if setup in first.values()
    }
    found = racer.race(expected_ms, batch, max(_RACE_BUDGET_MS, 2 * _FINALIST_RATIO * best))
    finalists: list[Finalist] = []
    for name, setup in entries.items():
        raced = first[racer.identity(setup)]
        if name in baselines or all(each.setup != raced for each in finalists):
            finalists.append(Finalist(name, raced, predicted[name], found[raced]))
    return Race(batch, finalists)


def _contenders(study: Study, costs: Costs) -> Iterator[tuple[str, tuple[Placement, ...]]]:
    network = study.network
    for each in candidates(study.gpu):
        device = ALL_GPU if each.placement.on_gpu else ALL_CPU
        yield f"{device}, {each.label}", uniform(network, each.placement)
    for rank, path in enumerate(shortest_paths(network, costs, _PATHS), 1):
        placements = placements_of(network, path)
        # Groups timed alone may be slower together, so race the default profile on each path too.
        yield f"path {rank}, XYZ", tuple(Placement(each.device) for each in placements)
        yield f"path {rank}", placements


def _fewer_threads(study: Study) -> list[int]:
    """Powers of two below the number of cores, unless the threads were given."""
    powers = range((available_cores() - 1).bit_length())
    return [] if study.threads else [1 << power for power in powers]
