"""Memory around a piece: the reference's values go in, and what comes out is checked."""

from dataclasses import replace

import numpy as np

from bnn.kernels.launch import Buffer
from bnn.plan.pieces import Piece
from bnn.profiles import CPU
from bnn.scheduler import devices
from bnn.tuning.study import Study, repeated
from bnn.verification import first_mismatch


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
        self._host = devices.host_zeros(size, user)
        for index, sample in enumerate(() if samples is None else samples):
            self._host.reshape(count, -1)[index :: len(samples)] = sample  # type: ignore[arg-type]
        self.address = self._host.ctypes.data

    def image(self, index: int) -> np.ndarray:
        start, stop = index * self._image_bytes, (index + 1) * self._image_bytes
        return self._gpu.read(start, stop) if self._gpu else self._host[start:stop]


class Rig:
    """A piece's inputs for up to `capacity` images, which serve it under every placement."""

    def __init__(self, study: Study, piece: Piece, capacity: int) -> None:
        self._study, self._piece = study, piece
        self._inputs: dict[Buffer, Memory] = {}
        self._given: dict[str, np.ndarray] = {}
        self._accepted: set[tuple[int, bytes]] = set()
        self._rows: dict[Buffer, np.ndarray] = {}
        written = {tensor.buffer for launch in piece.launches for tensor in launch.writes}
        for name, tensor in piece.inputs.items():
            rows = tensor.layout.encode(study.expected[name])
            self._given[name] = tensor.layout.decode(rows.reshape(-1))
            # A concat's inputs may be slices of one buffer, to which the piece then adds.
            self._rows[tensor.buffer] = rows | self._rows.get(tensor.buffer, 0)
        for buffer, rows in self._rows.items():
            if buffer not in written:
                self._inputs[buffer] = Memory(buffer, piece.placement.device, capacity, rows)

    def memory(self, count: int) -> dict[Buffer, Memory]:
        """The boundary buffers in order. Outputs are new, so no earlier result can pass a check."""
        segment = self._piece.segment
        return {
            buffer: self._inputs.get(buffer)
            or Memory(buffer, segment.device, count, self._rows.get(buffer))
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
