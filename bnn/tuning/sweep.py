"""The sweep: every layer alone, every copy and the whole network, under every candidate."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from bnn.network import Network
from bnn.plan.pieces import Piece, PiecePlanner
from bnn.profiles import CPU, Placement
from bnn.tuning.bench import switch_ms, time_pieces
from bnn.tuning.candidates import Candidate, candidates, hybrid, uniform
from bnn.tuning.measurements import Failure, Measurement, Outcome
from bnn.tuning.races import Racer, Setup
from bnn.tuning.study import Study, each_notice_once

_NETWORK_BUDGETS = 4  # a whole network's time budget, as a multiple of a layer's
UNIFORM, HYBRID = "uniform", "hybrid"
UPLOAD, DOWNLOAD = "upload", "download"

ByBatch = dict[int, Outcome]


@dataclass(frozen=True)
class Sweep:
    """Outcomes by layer and candidate, by value and direction, and by arrangement and candidate."""

    network: Network
    gpu: str | None
    batches: list[int]
    candidates: list[Candidate]
    layers: dict[tuple[str, Candidate], ByBatch]
    copies: dict[tuple[str, str], ByBatch]
    networks: dict[tuple[str, Candidate], ByBatch]
    switch_ms: float | None
    failures: dict[str, Failure]


def moves(
    planner: PiecePlanner, gpu: str | None
) -> dict[tuple[str, str], tuple[Piece, list[Placement]]]:
    """Each copy that some placement needs, by its value's name and the device that it goes to."""
    if gpu is None:
        return {}
    ways = [(name, CPU, gpu) for name, readers in planner.network.readers.items() if readers]
    ways += [(layer.name, gpu, CPU) for layer in planner.network.layers]
    return {(name, b): (planner.move(name, a, b), [Placement(gpu)]) for name, a, b in ways}


def sweep(study: Study, batches: Sequence[int], budget_ms: float) -> Sweep:
    """A run that would take a layer longer than `budget_ms` is timed on fewer images."""
    network, batches, tried = study.network, sorted(set(batches)), candidates(study.gpu)
    planner = PiecePlanner(network, study.precision)
    by_device = {d: list(run) for d, run in groupby(tried, lambda each: each.placement.device)}
    alone = {
        (layer, device): (
            planner.group(index, index + 1, Placement(device, fuse=False)),
            [each.placement for each in its_candidates],
        )
        for index, layer in enumerate(network.run_order)
        for device, its_candidates in by_device.items()
    }
    transfers = moves(planner, study.gpu)
    with each_notice_once():
        times = time_pieces(study, alone | transfers, batches, budget_ms)
        layers = {
            (layer.name, each): times[layer, each.placement.device][each.placement]
            for layer in network.layers
            for each in tried
        }
        networks = _whole_networks(study, tried, layers, batches, _NETWORK_BUDGETS * budget_ms)
    copies = {
        (name, DOWNLOAD if target == CPU else UPLOAD): times[name, target][piece.placement]
        for (name, target), (piece, _) in transfers.items()
    }
    switch = switch_ms(study, planner) if study.gpu else None
    return Sweep(
        network, study.gpu, batches, tried, layers, copies, networks, switch, study.failures
    )


def _whole_networks(
    study: Study,
    tried: list[Candidate],
    layers: dict[tuple[str, Candidate], ByBatch],
    batches: list[int],
    budget_ms: float,
) -> dict[tuple[str, Candidate], ByBatch]:
    network = study.network
    setups = {(UNIFORM, each): Setup(uniform(network, each.placement)) for each in tried}
    on_gpu = [each for each in tried if each.placement.on_gpu]
    setups |= {(HYBRID, each): Setup(hybrid(network, each.placement)) for each in on_gpu}
    by_placement = {each.placement: each for each in tried}
    found: dict[tuple[str, Candidate], ByBatch] = {name: {} for name in setups}
    with closing(Racer(study, batches)) as racer:
        racer.expect(setups.values())
        advance = study.progress("network timings", len(setups) * len(batches))
        for name, setup in setups.items():
            placed = zip(network.layers, setup.placements, strict=True)
            parts = [layers[layer.name, by_placement[placement]] for layer, placement in placed]
            for batch in batches:
                outcomes = [part[batch] for part in parts]
                predicted = sum(each.ms for each in outcomes if isinstance(each, Measurement))
                found[name][batch] = racer.race({setup: predicted}, batch, budget_ms)[setup]
                advance()
    return found
