"""Memory around a piece: the reference's values go in, and what comes out is checked."""

from dataclasses import replace

import numpy as np

from bnn.kernels import devices
from bnn.kernels.device import Memory
from bnn.kernels.launch import Buffer, Tensor
from bnn.plan.pieces import Piece
from bnn.tuning.study import Study, repeated
from bnn.verification import first_mismatch


def _filled(buffer: Buffer, user: str, count: int, samples: np.ndarray | None) -> Memory:
    """`count` images of a buffer: zeros, or the encoded `samples` over and over."""
    memory = devices.allocate(buffer, count, user)
    if samples is not None:
        memory.write(repeated(samples, count).reshape(-1))
    return memory


def _image(memory: Memory, tensor: Tensor, index: int) -> np.ndarray:
    size = tensor.buffer.layout.image_bytes
    return memory.read(index * size, (index + 1) * size)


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
                self._inputs[buffer] = _filled(buffer, piece.placement.device, capacity, rows)

    def memory(self, count: int) -> dict[Buffer, Memory]:
        """The boundary buffers in order. Outputs are new, so no earlier result can pass a check."""
        segment = self._piece.segment
        return {
            buffer: self._inputs.get(buffer)
            or _filled(buffer, segment.device, count, self._rows.get(buffer))
            for buffer in segment.boundary
        }

    def mismatch(self, memory: dict[Buffer, Memory], count: int) -> str | None:
        """Check the first images of a run, the middle one and the last."""
        samples, outputs = len(self._study.samples), self._piece.outputs
        for image in sorted({*range(min(count, samples)), count // 2, count - 1}):
            raw = {name: _image(memory[t.buffer], t, image) for name, t in outputs.items()}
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
