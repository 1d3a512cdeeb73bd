"""A loaded network: it takes calls, and owns the executables that serve them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, Self

import numpy as np

from bnn import pixels
from bnn.batches import Arrays, Batch, parts_of
from bnn.errors import BnnError, ConfigError, DataError
from bnn.kernels import devices
from bnn.kernels.device import ArrayCalls, Backend, Binding
from bnn.kernels.locking import setup_lock
from bnn.layers import Layer
from bnn.network import SCORES, Network, TakesBytes
from bnn.plan.fusion import by_name
from bnn.plan.planner import Plan, make_plan
from bnn.profiles import CPU, Placement
from bnn.scheduler import inputs, probes
from bnn.scheduler.executable import Executable
from bnn.scheduler.lanes import Lanes
from bnn.scheduler.timing import Timings, layer_timings, time_steps

_CLOSED = "this net is closed; load it again"
_KEPT_PROBES = 4


class Net:
    """A network on its devices. Any number of threads may call it at once."""

    def __init__(
        self,
        network: Network,
        placements: Sequence[Placement],
        threads: int | None = None,
        batch: int | None = None,
        precision: str = "fp32",
        *,
        announce: bool = True,
    ) -> None:
        if len(placements) != len(network.layers):
            raise ConfigError(f"{len(placements)} placements for {len(network.layers)} layers")
        self.network, self.placements = network, tuple(placements)
        self.threads, self.batch, self.precision = threads, batch, precision
        self._floats = [pixels.range_of(taken) for taken in network.inputs]
        self._shape, *other_shapes = network.output_shapes.values()
        self._has_several_ends = bool(network.other_inputs or other_shapes)
        self._executables: dict[tuple[tuple[bool, ...], str], Executable] = {}
        self._for_one_array: dict[bool, Executable] = {}  # on the host, by whether it is uint8
        self._lanes = Lanes(threads)
        self._array_calls: dict[Backend, ArrayCalls] = {}
        self._calls: list[None] = []  # one entry for each call under way; lists need no lock
        self._closed = False
        self._told: set[str] = set()  # the notices that `classify` has given
        self._timing_setup_seconds = 0.0
        self._probes: dict[tuple[str, ...], Net] = {}  # by the layers that each returns
        self._pausing: dict[object, Executable] = {}
        if announce:
            self._executable(False, CPU).announce()

    @property
    def compile_seconds(self) -> float:
        """Time spent so far on compiling or loading kernels, and laying out weights and buffers."""
        bound = list(self._executables.values())
        return self._timing_setup_seconds + sum(each.all_setup_seconds for each in bound)

    @property
    def batch_limit(self) -> int:
        """The most uint8 images from the host that one run takes; longer inputs are split."""
        return self._executable(True, CPU).limit

    def predict(self, images: Any, out: Any = None) -> Any:
        """Float32 outputs, on the GPU if the images are there. Several of either go by name."""
        try:
            self._calls.append(None)
            if self._closed:  # `close` may already be freeing what this call would use
                raise BnnError(_CLOSED)
            if self._has_several_ends:
                return self._predict_all(images, out)
            # The rest is the same for two arrays, without loops, which would slow a short call.
            if type(images) is not np.ndarray:
                if backend := devices.holder(images):
                    calls = self._array_calls.get(backend) or self._start_calls(backend)
                    return calls.predict(images, out, self._binding)
                if isinstance(images, Mapping):
                    return self._predict_all(images, out)
            images = inputs.host_images(images, self.network.input, self._floats[0], self.threads)
            shape = (len(images),) + self._shape  # noqa: RUF005  (unpacking is slower)
            scores = np.empty(shape, "f") if out is None else inputs.host_scores(out, shape, images)
            is_bytes = images.dtype.char == "B"
            if not (executable := self._for_one_array.get(is_bytes)):
                executable = self._for_one_array[is_bytes] = self._executable(is_bytes, CPU)
            if len(images) > executable.limit:
                self._lanes.run(executable, images, scores)
            else:
                executable.run_on_host(images, scores)
            return scores
        finally:
            self._calls.pop()
            if self._closed:
                self.close()

    def _predict_all(self, images: Any, out: Any) -> Any:
        network, names = self.network, self.network.output_names
        arrays = inputs.in_order(images, [taken.name for taken in network.inputs], "the images")
        outs = [None] * len(names) if out is None else inputs.in_order(out, names, "out")
        backend, *others = {None if type(x) is np.ndarray else devices.holder(x) for x in arrays}
        if others:
            raise DataError("some inputs are on the host and some on a GPU; move them to one place")
        if backend:
            calls = self._array_calls.get(backend) or self._start_calls(backend)
            return network.returned(calls.predict_all(arrays, outs, self._binding))
        batch, takes_bytes = self.prepared(Arrays(tuple(arrays)))
        if out is None:
            outputs = network.empty_outputs(len(batch))
        else:
            outputs = inputs.host_outputs(outs, network, batch)
        executable = self._executable(takes_bytes, CPU)
        if len(batch) > executable.limit:
            self._lanes.run(executable, batch, outputs)
        else:
            executable.run_on_host(batch, outputs)
        return network.returned(parts_of(outputs))

    def activations(self, images: Any, layers: Iterable[str] | None = None) -> dict[str, Any]:
        """These layers' values, or every layer's, by name: float32 NHWC, with bits as +1 and -1."""
        network = self.network
        chosen = network.layers if layers is None else probes.named_layers(network, layers)
        names = tuple(layer.name for layer in chosen)
        found = (self._probes.get(names) or self._new_probe(names)).predict(images)
        return found if names[1:] else {names[0]: found}

    def _new_probe(self, names: tuple[str, ...]) -> "Net":
        network = probes.returning(self.network, names)
        placed = by_name(self.network, self.placements)
        placements = [placed[layer.name] for layer in network.layers]
        probe = Net(network, placements, self.threads, self.batch, self.precision, announce=False)
        with setup_lock:
            if self._closed:
                raise BnnError(_CLOSED)
            # The oldest is only dropped, as a call may be using it. Its memory goes after that.
            self._probes = dict([*self._probes.items(), (names, probe)][-_KEPT_PROBES:])
        return probe

    def classify(
        self, images: Any, top: int = 3, skip_bad: bool = False, hints: Any = None
    ) -> list[dict[str, Any]]:
        """The best classes of paths, Pillow images, encoded pictures or arrays, as `bnn classify`.

        With `skip_bad`, what can't be read is left out, with a notice. `hints` are `open_data`'s.
        """
        from bnn.classifying import classify  # most programs never need Pillow

        if devices.holder(images):
            raise DataError("classify takes images on the host; for those on a GPU, use predict")
        return classify(self.network, self.predict, images, top, skip_bad, hints, self._told)

    def prepared(self, images: Any) -> tuple[Batch, tuple[bool, ...]]:
        """Checked images on the host, and whether each input's are uint8."""
        batch = inputs.host_batch(images, self.network, self._floats, self.threads)
        return batch, tuple(part.dtype == np.uint8 for part in parts_of(batch))

    def _start_calls(self, backend: Backend) -> ArrayCalls:
        with setup_lock:
            return self._array_calls.setdefault(backend, backend.array_calls())

    def _binding(self, arrays: Sequence[tuple[tuple[int, ...], np.dtype]], device: str) -> Binding:
        network, counts, checks = self.network, [], []
        for (shape, dtype), taken, floats in zip(arrays, network.inputs, self._floats, strict=True):
            with inputs.naming(taken):
                counts.append(inputs.device_image_count(shape, dtype, taken))
            checks.append(floats if floats.is_known and dtype == floats.dtype else None)
        count = inputs.common_count(network, counts)
        executable = self._executable(tuple(dtype == np.uint8 for _, dtype in arrays), device)
        layouts = [buffer.layout for buffer in executable.plan.inputs.values()]
        if [layout.element for layout in layouts] != [dtype.name for _, dtype in arrays]:
            raise DataError("this model's sums are too large for uint8 on the GPU; pass float32")
        return Binding(
            partial(executable.run_on_device, count),
            tuple(count * layout.image_bytes for layout in layouts),
            tuple(checks),
            tuple((count, *shape) for shape in network.output_shapes.values()),
            all(segment.device == device for segment in executable.segments),
        )

    def time_layers(self, images: Any) -> Timings:
        """Time every layer, fused and alone, on one batch from the start of the images."""
        if inputs.any_on_device(images):
            raise DataError("time_layers times the copies too, so pass it images on the host")
        images, takes_bytes = self.prepared(images)
        if not len(images):
            raise DataError("time_layers needs at least one image")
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

    def network_for(self, takes_bytes: TakesBytes) -> Network:
        """The network as it is planned for uint8 images, or for others."""
        given = self.network.byte_inputs(takes_bytes)
        unscaled = [x for x in given if x.dtype != "uint8" and not pixels.scaling(x)]
        return self.network.taking_bytes(unscaled) if unscaled else self.network

    def plan(
        self,
        network: Network,
        takes_bytes: TakesBytes,
        home: str = CPU,
        fuse: bool = True,
        stored: Collection[str] = (),
    ) -> Plan:
        """A variant of `network_for`, placed as this net is. Nothing fuses onto `stored` layers."""
        if self._closed:
            raise BnnError(_CLOSED)
        placements = [
            replace(each, fuse=each.fuse and fuse and not any(x in stored for x in layer.inputs))
            for layer, each in zip(network.layers, self.placements, strict=True)
        ]
        return make_plan(network, placements, home, self.precision, takes_bytes)

    def bind(
        self,
        takes_bytes: TakesBytes,
        home: str = CPU,
        fuse: bool = True,
        batch: int | None = None,
        keep_results: bool = False,
    ) -> Executable:
        """A new executable of this net, which the caller closes."""
        with setup_lock:
            plan = self.plan(self.network_for(takes_bytes), takes_bytes, home, fuse)
            return Executable(plan, self.threads, batch or self.batch, keep_results)

    def pausing(
        self, takes_bytes: tuple[bool, ...], steps: tuple[str, ...], layers: Sequence[Layer] = ()
    ) -> Executable:
        """An executable with a segment's end after each of these steps, and perhaps other `layers`.

        The latest one with the net's own layers is kept, as a study asks for it again and again.
        """
        with setup_lock:
            if not layers and (kept := self._pausing.get((takes_bytes, steps))):
                return kept
            network = self.network_for(takes_bytes)
            network = replace(network, layers=layers) if layers else network
            plan = self.plan(network, takes_bytes, stored=steps)
            bound = Executable(plan, self.threads, self.batch, pauses=steps)
            if not layers:
                self._pausing = {(takes_bytes, steps): bound}
            return bound

    def _executable(self, takes_bytes: TakesBytes, home: str) -> Executable:
        each = takes_bytes if isinstance(takes_bytes, tuple) else repeat(takes_bytes)
        pairs = zip(each, self.network.inputs, strict=False)
        key = tuple(is_bytes or taken.dtype != "float32" for is_bytes, taken in pairs), home
        if key not in self._executables:
            with setup_lock:
                if key not in self._executables:
                    self._executables[key] = self.bind(*key)
        return self._executables[key]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For Ray Data's `map_batches`: column 'image' becomes 'scores', and the others stay.

        Several inputs, or several outputs, have columns of their own names.
        """
        network = self.network
        names = [taken.name for taken in network.inputs] if network.other_inputs else ["image"]
        if not isinstance(batch, Mapping) or not batch.keys() >= set(names):
            wanted = " and ".join(f"one named {name!r}" for name in names)
            raise DataError(f"calling a net takes columns with {wanted}; else use predict")
        columns = dict(batch)
        arrays = {name: _stackable(columns.pop(name)) for name in names}
        outputs = self.predict(arrays if network.other_inputs else arrays["image"])
        return columns | (outputs if isinstance(outputs, dict) else {SCORES: outputs})

    def close(self) -> None:
        """Free all memory, once the calls that are under way have ended."""
        self._closed = True
        probed, self._probes, self._pausing = self._probes, {}, {}
        for probe in probed.values():
            probe.close()
        if not self._calls:
            self._lanes.close()
            self._for_one_array.clear()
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


def _stackable(column: Any) -> Any:
    """Ray may hold a column of images as objects."""
    return list(column) if isinstance(column, np.ndarray) and column.dtype == object else column
