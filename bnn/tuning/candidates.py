"""The placements that are worth trying, for a layer and for a whole network."""

from dataclasses import dataclass, replace

from bnn import layers
from bnn.kernels import devices
from bnn.network import Network
from bnn.operations import Dot
from bnn.plan.pieces import Piece
from bnn.profiles import CPU, PROFILES, Placement


@dataclass(frozen=True)
class Candidate:
    """`kernel` spells out what `placement` may leave to 'auto'."""

    label: str
    placement: Placement
    kernel: str


def candidates(gpu: str | None) -> list[Candidate]:
    """The CPU and the GPU's profiles and kernels, or else the CPU's profiles."""
    if gpu is None:
        return [Candidate(profile, Placement(CPU, profile), "auto") for profile in PROFILES]
    found = [Candidate("CPU", Placement(), "auto")]
    *rivals, usual = kernels = devices.open_device(gpu).kernel_choices
    found += [Candidate(profile, Placement(gpu, profile), kernels[0]) for profile in PROFILES]
    if rivals:
        found[-1:] = [Candidate(f"XYZ {k}", Placement(gpu, kernel=k), k) for k in rivals]
        found.append(Candidate(f"XYZ {usual}", Placement(gpu), usual))
    return found


def plainest(piece: Piece, placement: Placement) -> Placement:
    """The simplest placement that runs the piece in the same way, so that it is measured once."""
    if not piece.launches:
        return Placement(placement.device)
    if not any(isinstance(launch.operation, Dot) for launch in piece.launches):
        placement = replace(placement, kernel="auto")
    one_window = all(launch.shape[:2] == (1, 1) for launch in piece.launches)
    if one_window and placement.profile in ("XY", "YZ"):
        placement = replace(placement, profile=placement.profile.replace("Y", ""))
    return placement


def uniform(network: Network, placement: Placement) -> tuple[Placement, ...]:
    return (placement,) * len(network.layers)


def hybrid(network: Network, placement: Placement) -> tuple[Placement, ...]:
    """As bnn_on_gpu places layers: step and flatten on the CPU, and the rest on the GPU."""
    on_cpu = layers.Step | layers.Flatten
    return tuple(Placement() if isinstance(each, on_cpu) else placement for each in network.layers)
