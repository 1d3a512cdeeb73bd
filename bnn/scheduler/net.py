"""A loaded network: it takes calls, and owns the executables that serve them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from bnn import pixels
from bnn.errors import BnnError, ConfigError, DataError
from bnn.kernels import devices
from bnn.kernels.device import ArrayCalls, Backend, Binding
from bnn.kernels.locking import setup_lock
from bnn.network import INPUT, Network
from bnn.plan.planner import make_plan
from bnn.profiles import CPU, Placement
from bnn.scheduler import inputs
from bnn.scheduler.executable import Executable
from bnn.scheduler.timing import Timings, layer_timings, time_steps
from bnn.scheduler.uploads import Uploaders

_CLOSED = "this net is closed; load it again"


class Net:
    """A network on its devices. Any number of threads may call it at once."""

    def __init__(
        self,
        network: Network,
        placements: Sequence[Placement],
        threads: int | None = None,
        batch: int | None = None,
        precision: str = "fp32",
    ) -> None:
        if len(placements) != len(network.layers):
            raise ConfigError(f"{len(placements)} placements for {len(network.layers)} layers")
        self.network, self.placements = network, tuple(placements)
        self.threads, self.batch, self.precision = threads, batch, precision
        self._score_count = network.score_count
        self._executables: dict[tuple[bool, str], Executable] = {}
        self._uploaders = Uploaders(threads)
        self.floats = pixels.FloatRange(network.input)
        self._byte_network = network if pixels.scaling(network.input) else network.taking_bytes()
        self._array_calls: dict[Backend, ArrayCalls] = {}
        self._calls: list[None] = []  # one entry for each call under way; lists need no lock
        self._closed = False
        self._timing_setup_seconds = 0.0
        self._executable(network.input.dtype == "uint8", CPU)

    @property
    def compile_seconds(self) -> float:
        """Time spent so far on compiling or loading kernels, and laying out weights and buffers."""
        bound = list(self._executables.values())
        return self._timing_setup_seconds + sum(each.setup_seconds for each in bound)

    @property
    def batch_limit(self) -> int:
        """The most uint8 images from the host that one run takes; longer inputs are split."""
        return self._executable(True, CPU).limit

    def predict(self, images: Any, out: Any = None) -> Any:
        """Float32 scores [N, classes], on the GPU if the images are there."""
        try:
            self._calls.append(None)
            if self._closed:  # `close` may already be freeing what this call would use
                raise BnnError(_CLOSED)
            if type(images) is not np.ndarray and (backend := devices.holder(images)):
                calls = self._array_calls.get(backend) or self._start_calls(backend)
                return calls.predict(images, out, self._binding)
            images = inputs.host_images(images, self.network.input, self.floats)
            shape = (len(images), self._score_count)
            scores = np.empty(shape, "f") if out is None else inputs.host_scores(out, shape, images)
            executable = self._executable(images.dtype.char == "B", CPU)
            if len(images) > executable.limit and executable.gpu_only:
                self._uploaders.run(executable, images, scores)
            else:
                executable.run_on_host(images, scores)
            return scores
        finally:
            self._calls.pop()
            if self._closed:
                self.close()

    def _start_calls(self, backend: Backend) -> ArrayCalls:
        with setup_lock:
            return self._array_calls.setdefault(backend, backend.array_calls())

    def _binding(self, shape: tuple[int, ...], dtype: np.dtype, device: str) -> Binding:
        count = inputs.device_image_count(shape, dtype, self.network.input)
        executable = self._executable(dtype == np.uint8, device)
        if executable.plan.inputs[INPUT].layout.element != dtype.name:
            raise DataError("this model's sums are too large for uint8 on the GPU; pass float32")
        floats = self.floats if self.floats.is_known and dtype.kind == "f" else None
        run, size = partial(executable.run_on_device, count), math.prod(shape) * dtype.itemsize
        return Binding(run, size, (count, self._score_count), floats)

    def time_layers(self, images: Any) -> Timings:
        """Time every layer, fused and alone, on one batch from the start of the images."""
        if devices.holder(images):
            raise DataError("time_layers times the copies too, so pass it images on the host")
        images = inputs.host_images(images, self.network.input, self.floats)
        if not len(images):
            raise DataError("time_layers needs at least one image")
        takes_bytes = images.dtype == np.uint8
        batch = self.batch or len(images)
        timed = []
        for fuse in (True, False) if any(p.fuse for p in self.placements) else (False,):
            executable = self.bind(takes_bytes, fuse=fuse, batch=batch)
            try:
                batch, steps = time_steps(executable, images[:batch])
            finally:
                self._timing_setup_seconds += executable.setup_seconds
                executable.close()
            timed.append(steps)
        return layer_timings(self.network, self.placements, batch, timed[0], timed[-1])

    def network_for(self, takes_bytes: bool) -> Network:
        """The network as it is planned for uint8 images, or for others."""
        return self._byte_network if takes_bytes else self.network

    def bind(
        self,
        takes_bytes: bool,
        home: str = CPU,
        fuse: bool = True,
        batch: int | None = None,
        keep_results: bool = False,
    ) -> Executable:
        """A new executable of this net, which the caller closes."""
        if self._closed:
            raise BnnError(_CLOSED)
        placements = [replace(each, fuse=each.fuse and fuse) for each in self.placements]
        network = self.network_for(takes_bytes)
        with setup_lock:
            plan = make_plan(network, placements, home, self.precision, takes_bytes)
            return Executable(plan, self.threads, batch or self.batch, keep_results)

    def _executable(self, takes_bytes: bool, home: str) -> Executable:
        key = (takes_bytes or self.network.input.dtype == "uint8", home)
        if key not in self._executables:
            with setup_lock:
                if key not in self._executables:
                    self._executables[key] = self.bind(*key)
        return self._executables[key]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For Ray Data's `map_batches`: column 'image' becomes 'scores', and the others stay."""
        if not isinstance(batch, Mapping) or "image" not in batch:
            raise DataError("calling a net takes columns with one named 'image'; else use predict")
        columns = dict(batch)
        images = columns.pop("image")
        if isinstance(images, np.ndarray) and images.dtype == object:
            images = list(images)
        return columns | {"scores": self.predict(images)}

    def close(self) -> None:
        """Free all memory, once the calls that are under way have ended."""
        self._closed = True
        if not self._calls:
            self._uploaders.close()
            for calls in self._array_calls.values():
                calls.close()
            with suppress(KeyError):  # another thread may be closing it too
                while True:
                    self._executables.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.network, self.placements, self.threads, self.batch, self.precision)
