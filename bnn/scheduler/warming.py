"""Filling the disk cache ahead of time, so that no later call waits for a compiler."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import product

from bnn.errors import RunError
from bnn.files import cache_dir
from bnn.kernels import cache, devices
from bnn.kernels.device import Backend
from bnn.kernels.locking import setup_lock
from bnn.plan.planner import Plan
from bnn.profiles import CPU
from bnn.scheduler.executable import Executable
from bnn.scheduler.net import Net

_COUNTS = [1 << power for power in range(Backend.most_images.bit_length())]
_CAPACITY = 16  # enough for every kernel that a device chooses only as it prepares a run
_MOST_MIXED_INPUTS = 3  # float inputs for which each mix of uint8 and floats is compiled


@dataclass(frozen=True)
class Warmed:
    """How many kernels this process has `compiled` into the `cache`, and `found` there."""

    cache: str
    processors: list[str]
    compiled: int
    found: int


def warm(net: Net, progress: Callable[[int], object] | None = None) -> Warmed:
    """Compile the net's kernels for every batch size, or raise RunError if they can't be kept."""
    cache.usage.misfits.clear()  # these notices only advise warming the cache
    for make in variants(net):
        _check_kept()
        with setup_lock:
            plan = make()
            held = devices.precompile(plan.launches, _COUNTS)
            executable = Executable(plan, net.threads, _CAPACITY)
        with closing(executable), executable.borrowed(_CAPACITY) as workspace:
            for count in range(1, workspace.capacity + 1):
                workspace.kernels(count)
        del held
        if progress:
            progress(1)
    processors = sorted({devices.processor(each.device) for each in net.placements})
    _check_kept()
    for processor in processors:
        cache.mark_warm(processor)
    usage = cache.usage
    return Warmed(str(cache_dir()), processors, len(usage.compiled), len(usage.found))


def variants(net: Net) -> list[Callable[[], Plan]]:
    """Every plan that `predict` or `bnn run` may ask for.

    Images may be uint8 or floats, on the host or on a GPU, and a data set may hold them as planes.
    The table of times also runs each layer alone.
    """
    types = [(True, False) if each.dtype == "float32" else (True,) for each in net.network.inputs]
    if sum(len(each) > 1 for each in types) <= _MOST_MIXED_INPUTS:
        mixes = list(product(*types))
    else:
        mixes = [tuple(each[end] for each in types) for end in (0, -1)]
    gpus = dict.fromkeys(each.device for each in net.placements if each.on_gpu)
    ways = [(False, CPU, True), (False, CPU, False), *((False, gpu, True) for gpu in gpus)]
    if net.network.taking_planes().input != net.network.input:
        ways += [(True, CPU, True), (True, CPU, False)]

    def plan(takes_bytes: tuple[bool, ...], as_planes: bool, home: str, fuse: bool) -> Plan:
        network = net.network_for(takes_bytes)
        return net.plan(network.taking_planes() if as_planes else network, takes_bytes, home, fuse)

    return [partial(plan, mix, *way) for mix in mixes for way in ways]


def _check_kept() -> None:
    if reason := cache.usage.unwritable:
        raise RunError(
            f"can't warm the cache in {cache_dir()}: {reason}; "
            "set BNN_CACHE_DIR to a folder that can be written"
        )
