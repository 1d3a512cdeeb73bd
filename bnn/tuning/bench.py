"""Timing pieces of a network (a fused group of layers, or a copy), each within a time budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any

import numpy as np

from bnn.batches import parts_of
from bnn.errors import notices
from bnn.kernels import devices
from bnn.kernels.device import Runner
from bnn.plan.pieces import Piece, PiecePlanner
from bnn.profiles import CPU, Placement
from bnn.stopwatch import wall_times
from bnn.tuning.cache import digest, structure
from bnn.tuning.candidates import plainest
from bnn.tuning.measurements import Failure, Measurement, Outcome, within_budget
from bnn.tuning.rig import Rig
from bnn.tuning.study import Study, most_images, repeated
from bnn.values import shape_text

_SAMPLING_MS = 10.0
_WAKING_MS = 2.0  # the CPU's threads sleep while a piece is set up
_FEWEST_RUNS, _MOST_RUNS = 3, 9
_HOST_RUNS = 25

# One piece's outcome, by placement and batch.
Times = dict[Placement, dict[int, Outcome]]


class _PieceTimer:
    """Times one piece under several placements. Its inputs are made only if the cache misses."""

    def __init__(
        self, study: Study, piece: Piece, placements: Sequence[Placement], largest: int
    ) -> None:
        self.study, self.piece = study, piece
        self.timed_as = {placement: plainest(piece, placement) for placement in placements}
        # The default placement usually wins, so timing it first lets slow ones stop early.
        order = sorted(
            dict.fromkeys(self.timed_as.values()), key=lambda p: (p.profile != "XYZ", p.kernel)
        )
        self.variants = {placement: piece.under(placement) for placement in order}
        self._hardware = study.hardware(piece.placement.device)
        self._structure = digest(structure(piece.launches), self._hardware)
        buffers = [buffer for launch in piece.launches for buffer in launch.buffers]
        widest = max((buffer.layout.image_bytes for buffer in buffers), default=1)
        self.capacity = min(largest, most_images(widest))
        self._runner: tuple[Placement, Runner] | None = None
        self._open = ExitStack()

    def key(self, placement: Placement, count: int) -> str:
        return digest(self._structure, placement.profile, placement.kernel, count)

    def cached(self, placement: Placement, count: int) -> Measurement | None:
        if not self.piece.launches:
            return Measurement.of([0], count, "view")
        return self.study.cache.get(self.key(placement, count))

    def measure(self, placement: Placement, count: int) -> Outcome:
        if known := self.cached(placement, count):
            return known
        try:
            found = self._run(placement, count)
        except Exception as error:  # whatever stops one candidate, the others may still run
            found = Failure.of(error)
        how = f"{placement.profile} {placement.kernel}"
        if isinstance(found, Failure):
            names = "+".join(layer.name for layer in self.piece.layers) or self._summary()
            self.study.failures.setdefault(f"{names} on {placement.device} {how}", found)
        else:
            where = f"{how} on {self._hardware}"
            self.study.cache.put(self.key(placement, count), found, self._summary(), where)
        return found

    def _summary(self) -> str:
        piece = self.piece
        source, target = (next(iter(each.values())) for each in (piece.inputs, piece.outputs))
        move = "download" if target.buffer.device == CPU else "upload"
        action = "+".join(layer.type for layer in piece.layers) or move
        read, written = (
            f"{shape_text(t.layout.shape)} {t.layout.element}" for t in (source, target)
        )
        return f"{action}, {read} to {written}"

    @cached_property
    def rig(self) -> Rig:
        return Rig(self.study, self.piece, self.capacity)

    def runner(self, placement: Placement) -> Runner:
        if not self._runner or self._runner[0] != placement:
            self._open.close()  # one candidate's working memory at a time
            self._runner, segment = None, self.variants[placement].segment
            program = devices.open_device(segment.device).program(segment, self.study.threads)
            self._open.callback(program.close)
            runner = self._open.enter_context(closing(program.runner(self.capacity)))
            self._runner = placement, runner
        return self._runner[1]

    def _run(self, placement: Placement, count: int) -> Outcome:
        runner, memory = self.runner(placement), self.rig.memory(count)
        addresses = tuple(each.address for each in memory.values())
        names = runner.kernels(count)
        ran = [
            name for name, launch in zip(names, self.piece.launches, strict=True) if launch.layers
        ]
        (first_ms,) = wall_times(partial(runner.run, addresses, count))
        if fault := self.rig.mismatch(memory, count):
            return Failure(fault, wrong=True)
        if not placement.on_gpu and first_ms < _SAMPLING_MS:
            wall_times(partial(runner.run, addresses, count), for_ms=_WAKING_MS)
        runs = min(max(int(_SAMPLING_MS / first_ms), _FEWEST_RUNS), _MOST_RUNS)
        samples = np.sum(runner.time(addresses, count, runs), axis=0)
        return Measurement.of(samples, count, (ran or names)[-1])

    def close(self) -> None:
        self._open.close()
        self._runner = None
        self.__dict__.pop("rig", None)


def time_pieces(
    study: Study,
    pieces: Mapping[Any, tuple[Piece, Sequence[Placement]]],
    batches: list[int],
    budget_ms: float,
    winners_only: bool = False,
) -> dict[Any, Times]:
    """Time each piece under each of its placements, which share a device, at rising batch sizes.

    With `winners_only`, a placement that is sure to lose gets no more images, only an estimate.
    """
    timers = [_PieceTimer(study, *each, max(batches)) for each in pieces.values()]
    outcomes = partial(_outcomes, batches=batches, budget_ms=budget_ms, winners_only=winners_only)
    uncached = [
        timer
        for timer in timers
        if any(found is None for _, _, found in outcomes(timer, timer.cached))
    ]
    if any(timer.piece.placement.on_gpu for timer in uncached):
        notices.warning("Compiling any GPU kernels that are not cached yet.")
    variants = {t.key(p, 0): piece for t in uncached for p, piece in t.variants.items()}
    counts = {min(batch, timer.capacity) for timer in uncached for batch in batches}
    launches = (launch for piece in variants.values() for launch in piece.launches)
    kernels = devices.precompile(launches, counts)
    advance = study.progress("layer timings", sum(len(t.variants) for t in timers) * len(batches))
    results = []
    for timer in timers:
        times: Times = {placement: {} for placement in timer.variants}
        with closing(timer):
            for placement, batch, found in outcomes(timer, timer.measure):
                assert found
                times[placement][batch] = found
                advance()
        results.append({placement: times[alike] for placement, alike in timer.timed_as.items()})
    del kernels  # held until now, so that they stayed loaded
    return dict(zip(pieces, results, strict=True))


def _outcomes(
    timer: _PieceTimer,
    measure: Callable[[Placement, int], Outcome | None],
    batches: list[int],
    budget_ms: float,
    winners_only: bool,
) -> Iterator[tuple[Placement, int, Outcome | None]]:
    allowed = dict.fromkeys(batches, budget_ms)
    for placement in timer.variants:
        count = 1
        for batch in batches:
            most = min(batch, timer.capacity)
            # XYZ is never very slow on a GPU, and a trial on few images would need another kernel.
            if (placement.on_gpu and placement.profile == "XYZ") or not timer.piece.launches:
                count = most
            found = within_budget(partial(measure, placement), count, most, allowed[batch])
            if isinstance(found, Measurement):
                count, found = found.images, found.scaled(batch)
                if winners_only:
                    # A trial that its budget stops has used at least half of it, so has lost.
                    allowed[batch] = min(allowed[batch], 2 * found.ms)
            yield placement, batch, found


def switch_ms(study: Study, planner: PiecePlanner) -> float:
    """The fixed cost of each switch to the GPU: a launch, and waiting for it to finish."""
    assert study.gpu
    where = f"{study.hardware(study.gpu)}; {study.hardware(CPU)}"
    key = digest("switch", where)
    if found := study.cache.get(key):
        return found.ms
    piece = planner.move(next(iter(study.network.output_shapes)), study.gpu, CPU)
    try:
        with closing(_PieceTimer(study, piece, [piece.placement], 1)) as timer:
            runner, memory = timer.runner(piece.placement), timer.rig.memory(1)
            addresses = tuple(each.address for each in memory.values())
            calls = wall_times(partial(runner.run, addresses, 1), _HOST_RUNS)
            work = np.median(np.sum(runner.time(addresses, 1, _MOST_RUNS), axis=0))
    except Exception as error:  # the CPU's measurements stand, even if the GPU's all fail
        study.failures["a launch on the GPU"] = Failure.of(error)
        return 0.0
    found = Measurement.of([max(0.0, ms - work) for ms in calls], 1)
    study.cache.put(key, found, "launch and wait", where)
    return found.ms


def staging_ms(study: Study, name: str, batch: int) -> float:
    """The host's copy of a value to the pinned memory from which a GPU reads it, if an input."""
    names = [taken.name for taken in study.network.inputs]
    if name not in names:
        return 0.0
    given = parts_of(study.samples)[names.index(name)]
    image_bytes, where = given[0].nbytes, study.hardware(CPU)
    count = min(batch, most_images(image_bytes))
    key = digest("staging", image_bytes, count, where)
    if not (found := study.cache.get(key)):
        images = repeated(given, count)
        samples = wall_times(partial(np.copyto, images.copy(), images), _MOST_RUNS)
        found = Measurement.of(samples, count)
        study.cache.put(key, found, f"staging, {image_bytes} bytes an image", where)
    return found.scaled(batch).ms
