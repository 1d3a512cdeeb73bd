"""Memory around a piece: the reference's values go in, and what comes out is checked."""

from dataclasses import replace

import numpy as np

from bnn.kernels.layout import Layout
from bnn.kernels.steps import Buffer
from bnn.packing import pack_bits
from bnn.plan.pieces import Piece
from bnn.profiles import CPU
from bnn.scheduler import devices
from bnn.tuning.study import Study, repeated
from bnn.verification import first_mismatch

_CACHE_LINE = 64


class Memory:
    """`count` images of a buffer: zeros, or the encoded `samples` over and over."""

    def __init__(
        self, buffer: Buffer, user: str, count: int, samples: np.ndarray | None = None
    ) -> None:
        self._image_bytes = buffer.layout.image_bytes
        size = count * self._image_bytes
        self._gpu = None
        if buffer.device != CPU:
            self._gpu = devices.open_gpu(buffer.device).allocate(size)
            if samples is not None:
                self._gpu.write(repeated(samples, count).reshape(-1).data)  # type: ignore[arg-type]
            self.address = self._gpu.address
            return
        if user == CPU:
            block = np.zeros(size + _CACHE_LINE, np.uint8)
            self._host = block[-block.ctypes.data % _CACHE_LINE :][:size]
        else:
            self._host = devices.open_gpu(user).allocate_pinned(size)
        for index, sample in enumerate(() if samples is None else samples):
            self._host.reshape(count, -1)[index :: len(samples)] = sample  # type: ignore[arg-type]
        self.address = self._host.ctypes.data

    def image(self, index: int) -> np.ndarray:
        start, stop = index * self._image_bytes, (index + 1) * self._image_bytes
        return self._gpu.read(start, stop) if self._gpu else self._host[start:stop]


def encode(layout: Layout, values: np.ndarray) -> np.ndarray:
    """A row of bytes for each NHWC image, in a layout that a layer's result can have."""
    (top, left, _, _), (height, width, channels) = layout.halo, layout.shape
    is_bits = layout.element == "bit"
    stored = np.zeros((len(values), *layout.stored_shape), "int8" if is_bits else layout.element)
    stored[:, top : top + height, left : left + width, :channels] = values - layout.offset
    if layout.planar:
        stored = stored.transpose(0, 3, 1, 2)
    stored = pack_bits(stored) if is_bits else np.ascontiguousarray(stored)
    return stored.reshape(len(values), -1).view(np.uint8)


class Rig:
    """A piece's inputs for up to `capacity` images, which serve it under every placement."""

    def __init__(self, study: Study, piece: Piece, capacity: int) -> None:
        self._study, self._piece = study, piece
        self._inputs: dict[Buffer, Memory] = {}
        self._given: dict[str, np.ndarray] = {}
        self._accepted: set[tuple[int, bytes]] = set()
        for name, tensor in piece.inputs.items():
            rows = encode(tensor.layout, study.expected[name])
            self._given[name] = tensor.layout.decode(rows.reshape(-1))
            device = piece.placement.device
            self._inputs[tensor.buffer] = Memory(tensor.buffer, device, capacity, rows)

    def memory(self, count: int) -> dict[Buffer, Memory]:
        """The boundary buffers in order. Outputs are new, so no earlier result can pass a check."""
        segment = self._piece.segment
        return {
            buffer: self._inputs.get(buffer) or Memory(buffer, segment.device, count)
            for buffer in segment.boundary
        }

    def mismatch(self, memory: dict[Buffer, Memory], count: int) -> str | None:
        """Check the first images of a run, the middle one and the last."""
        samples, outputs = len(self._study.samples), self._piece.outputs
        for image in sorted({*range(min(count, samples)), count // 2, count - 1}):
            raw = {name: memory[tensor.buffer].image(image) for name, tensor in outputs.items()}
            result = image % samples, b"".join(part.tobytes() for part in raw.values())
            if result not in self._accepted:
                found = {name: outputs[name].layout.decode(part) for name, part in raw.items()}
                if fault := self._judge(found, image):
                    return fault
                self._accepted.add(result)
        return None

    def _judge(self, found: dict[str, np.ndarray], image: int) -> str | None:
        study, piece = self._study, self._piece
        sample = [image % len(study.samples)]
        given = {name: values[sample] for name, values in self._given.items()}
        if not piece.layers:
            intact = all(np.array_equal(found[name], given[name]) for name in found)
            return None if intact else f"the copy changes image {image}"
        if all(np.array_equal(found[name], study.expected[name][sample]) for name in found):
            return None
        inner = [layer.name for layer in piece.layers[:-1]]
        fault = first_mismatch(study.network, given | found, study.precision, inner, piece.layers)
        return str(replace(fault, image=image)) if fault else None
