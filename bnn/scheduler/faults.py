"""A net whose bits flip at random. The host flips them between launches, so no kernel knows."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from bnn.batches import Batch, parts_of
from bnn.errors import BnnError, ConfigError, DataError
from bnn.kernels.cores import available_cores
from bnn.kernels.launch import Tensor
from bnn.kernels.locking import setup_lock
from bnn.layers import Layer, Step, Weighted
from bnn.network import Network
from bnn.plan.planner import make_plan
from bnn.profiles import CPU
from bnn.scheduler.executable import Executable
from bnn.scheduler.flips import ActivationFlips, flipped_weights
from bnn.scheduler.inputs import any_on_device
from bnn.scheduler.net import Net
from bnn.scheduler.probes import named_layers
from bnn.scheduler.workspace import Workspace

_LISTED = 12
_WEIGHTS, _ACTIVATIONS = "binary weights", "binary activations"


def exposed_layers(
    network: Network, weights: bool, activations: bool, names: Collection[str] | None = None
) -> tuple[list[Weighted], list[Step]]:
    """The layers whose weights flip, and those whose results do: all that can, or those named."""
    chosen = network.layers if names is None else named_layers(network, names)
    if names is not None and (idle := [each for each in chosen if not _kind_of_bits(each)]):
        raise ConfigError(
            f"layer {idle[0].name} ({idle[0].type}) has no binary weights and is no step, so none "
            f"of its bits can flip; {_choices(network, _WEIGHTS, _ACTIVATIONS)}"
        )
    for kind in compress((_WEIGHTS, _ACTIVATIONS), (weights, activations)):
        if kind not in map(_kind_of_bits, chosen):
            subject = "no layer" if names is None else "no layer named"
            raise ConfigError(f"{subject} has {kind} to flip; {_choices(network, kind)}")
    return (
        [each for each in chosen if weights and isinstance(each, Weighted) and each.binary],
        [each for each in chosen if activations and isinstance(each, Step)],
    )


def _kind_of_bits(layer: Layer) -> str | None:
    if isinstance(layer, Weighted) and layer.binary:
        return _WEIGHTS
    return _ACTIVATIONS if isinstance(layer, Step) else None


def _choices(network: Network, *kinds: str) -> str:
    names = [layer.name for layer in network.layers if _kind_of_bits(layer) in kinds]
    if not names:
        return "wider values aren't flipped"
    return f"choose among {', '.join(names[:_LISTED])}" + ", ..." * (len(names) > _LISTED)


class FaultyNet:
    """`net`, with each bit of its binary weights and activations flipped at those rates.

    Weights flip once, and activations anew for each image. `seed` and `repeat` choose the flips.
    """

    def __init__(
        self,
        net: Net,
        weights: float = 0.0,
        activations: float = 0.0,
        layers: Collection[str] | None = None,
        seed: int = 0,
        repeat: int = 0,
    ) -> None:
        for name, rate in (("weights", weights), ("activations", activations)):
            if not (isinstance(rate, Real) and 0 <= float(rate) <= 1):
                raise ConfigError(f"the rate for {name} must be from 0 to 1, not {rate!r}")
        key = _whole(seed, "seed"), _whole(repeat, "repeat")
        weighted, steps = exposed_layers(net.network, weights > 0, activations > 0, layers)
        flipped: dict[Layer, Layer] = {
            x: replace(x, weights=flipped_weights((key, x.name), float(weights), x.weights))
            for x in weighted
        }
        self._net, self._layers = net, [flipped.get(each, each) for each in net.network.layers]
        self._flips = {
            x.name: ActivationFlips(
                (key, x.name), float(activations), net.network.values[x.name].shape
            )
            for x in steps
        }
        self._executables: dict[tuple[bool, ...], Executable] = {}
        self._pool = ThreadPoolExecutor(net.threads or available_cores(), "bnn-flips")
        self._closed = False

    def predict(self, images: Any, first: int = 0) -> Any:
        """As `Net.predict`, for images on the host. `first` is the first one's place in its set."""
        first = _whole(first, "first")
        if any_on_device(images):
            raise DataError(
                "bits are flipped on the host, so pass a faulty net images that are there"
            )
        batch, takes_bytes = self._net.prepared(images)
        executable, network = self._executable(takes_bytes), self._net.network
        outputs, done = network.empty_outputs(len(batch)), 0
        while done < len(batch):
            with executable.borrowed(len(batch) - done) as workspace:
                part = slice(done, done + workspace.capacity)
                self._run(executable, workspace, batch[part], outputs[part], first + done)
            done = part.stop
        return network.returned(parts_of(outputs))

    def _executable(self, takes_bytes: tuple[bool, ...]) -> Executable:
        net = self._net
        with setup_lock:
            if self._closed:
                raise BnnError("this faulty net is closed; make another")
            if takes_bytes not in self._executables:
                network = replace(net.network_for(takes_bytes), layers=self._layers)
                # Bits must reach memory to be flipped, so nothing fuses into the step before it.
                placements = [
                    replace(each, fuse=each.fuse and self._flips.keys().isdisjoint(layer.inputs))
                    for layer, each in zip(network.layers, net.placements, strict=True)
                ]
                plan = make_plan(network, placements, CPU, net.precision, takes_bytes)
                bound = Executable(plan, net.threads, net.batch, pauses=self._flips)
                self._executables[takes_bytes] = bound
            return self._executables[takes_bytes]

    def _run(
        self, executable: Executable, workspace: Workspace, images: Batch, out: Batch, first: int
    ) -> None:
        places = range(first, first + len(images))
        jobs = [(name, x) for name, flips in self._flips.items() for x in flips.pieces(places)]
        # All are drawn before any kernel starts, so that the two never compete for the cores.
        drawn = list(self._pool.map(lambda job: self._flips[job[0]].words(job[1]), jobs))
        by_tensor: dict[Tensor, list[np.ndarray]] = {}
        for (name, _), words in zip(jobs, drawn, strict=True):
            by_tensor.setdefault(executable.plan.results[name], []).append(words)
        segments = iter(executable.segments)

        def flip() -> None:
            written = next(segments).launches[-1].bits
            if written and written in by_tensor:
                workspace.flip(written, by_tensor[written])

        workspace.run_by_segments(images, out, flip)

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown()
        while self._executables:
            self._executables.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _whole(number: object, name: str) -> int:
    if not isinstance(number, Integral) or int(number) < 0:
        raise ConfigError(f"{name} must be a whole number from 0 up, not {number!r}")
    return int(number)
