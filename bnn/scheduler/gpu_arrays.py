"""Arrays that are already on a GPU, from any library with `__cuda_array_interface__`."""

import math
import sys
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from bnn.errors import DataError
from bnn.kernels.cuda.device import Gpu
from bnn.kernels.cuda.driver import Context, checked, cu
from bnn.kernels.cuda.memory import Allocation
from bnn.kernels.cuda.streams import Transfer
from bnn.network import Input
from bnn.scheduler.devices import open_gpu
from bnn.scheduler.inputs import image_count

_ALIGNMENT = 16  # kernels load and store this many bytes at once
_BYTES, _FLOATS = "|u1", "<f4"
_DEFAULT_STREAM = 1
_SPARE_BYTES = 64 << 20
_ATTRIBUTES = [
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
]

Spares = deque[tuple[tuple[Gpu, int], Allocation]]


class GpuScores:
    """Float32 scores on the GPU, complete. `torch.as_tensor` and `cupy.asarray` wrap them."""

    dtype = np.dtype(np.float32)

    def __init__(self, gpu: Gpu, stream: int, shape: tuple[int, int], spares: Spares) -> None:
        self.shape, size = shape, 4 * shape[0] * shape[1]
        # Work that still reads old scores is queued on their stream, so only it may reuse them.
        self._owner, self._spares = (gpu, stream), spares
        try:
            owner, memory = spares.pop()
            fits = owner == self._owner and size <= memory.size <= 2 * size
        except IndexError:
            fits = False
        self.memory: Allocation = memory if fits else gpu.allocate(size)

    def __del__(self) -> None:
        # Allocating and freeing each take longer than a small batch does.
        if hasattr(self, "memory") and self.memory.size <= _SPARE_BYTES:
            self._spares.append((self._owner, self.memory))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.memory.address if self.shape[0] else 0, False)
        return {"shape": self.shape, "typestr": _FLOATS, "data": data, "version": 3}

    def copy_to_host(self) -> np.ndarray:
        return self.memory.read(0, 4 * math.prod(self.shape)).view(np.float32).reshape(self.shape)


class _View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    type: str
    stream: int
    read_only: bool
    ordinal: int | None = None  # of the GPU, if the array is known to be in its primary context

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(self.type[2:])


class GpuCall:
    """The addresses for one `predict`, and the stream on which its images are being made."""

    def __init__(
        self, images: Any, out: Any, wanted: Input, score_count: int, spares: Spares
    ) -> None:
        given = _view(images, "the images")
        self.takes_bytes = given.type == _BYTES
        if not self.takes_bytes and (given.type != _FLOATS or wanted.dtype == "uint8"):
            raise DataError(
                f"the GPU array is {np.dtype(given.type)}, but the model takes {wanted.dtype}"
                f"{' pixels 0..255' * (wanted.dtype == 'uint8')}; convert it there first"
            )
        self.count = image_count(given.shape, wanted)
        self._gpu, context, usable = _home(given)
        self.device = self._gpu.name
        self.source, self.stream = given.address, given.stream
        self.image_bytes = math.prod(wanted.shape) * (1 if self.takes_bytes else 4)
        if not usable:
            _await(context, given.stream)
            self.stream = _DEFAULT_STREAM
            self._images = self._gpu.allocate(given.size)
            self.source = self._images.address
            self._gpu.service_stream.run([Transfer(self.source, given.address, given.size)])

        shape = (self.count, score_count)
        self._copy_back: list[Transfer] = []
        if out is None:
            self._result = GpuScores(self._gpu, self.stream, shape, spares)
            self.target = self._result.memory.address
        else:
            self._result = out
            self._aim_at(out, shape, given)

    def _aim_at(self, out: Any, shape: tuple[int, int], images: _View) -> None:
        view = _view(out, "out") if hasattr(out, "__cuda_array_interface__") else None
        if not view or (view.shape, view.type, view.read_only) != (shape, _FLOATS, False):
            raise DataError(f"out must be a writable float32 GPU array of shape {list(shape)}")
        if images.address - view.size < view.address < images.address + images.size:
            raise DataError("out overlaps the images; give it memory of its own")
        gpu, context, usable = _home(view)
        usable = usable and gpu is self._gpu
        if not usable or view.stream != self.stream:
            _await(context, view.stream)
        self.target = view.address
        if not usable:
            self._scores = self._gpu.allocate(view.size)
            self.target = self._scores.address
            self._copy_back.append(Transfer(view.address, self.target, view.size))

    def result(self) -> Any:
        if self._copy_back:
            self._gpu.service_stream.run(self._copy_back)
        return self._result


def _view(array: Any, role: str) -> _View:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        # Its interface names no stream, and takes several microseconds to build.
        kind = {torch.uint8: _BYTES, torch.float32: _FLOATS}.get(array.dtype)
        if not kind:
            raise DataError(f"{role} must be uint8 or float32 on the GPU, not {array.dtype}")
        ordinal, contiguous = array.get_device(), array.is_contiguous()
        stream = torch._C._cuda_getCurrentRawStream(ordinal)
        view = _View(array.data_ptr(), (*array.shape,), kind, stream, False, ordinal)
    else:
        face = array.__cuda_array_interface__
        if face.get("mask") is not None:
            raise DataError(f"{role} must have no mask")
        stream, (address, read_only) = face.get("stream") or _DEFAULT_STREAM, face["data"]
        view = _View(
            address or 0, (*face["shape"],), np.dtype(face["typestr"]).str, stream, read_only
        )
        contiguous = _is_contiguous(view, face.get("strides"))
    if not contiguous:
        raise DataError(
            f"{role} must be contiguous on the GPU; use contiguous() or ascontiguousarray()"
        )
    return view


def _is_contiguous(view: _View, strides: tuple[int, ...] | None) -> bool:
    expected = np.dtype(view.type).itemsize
    for length, stride in zip(view.shape[::-1], (strides or ())[::-1], strict=False):
        if length > 1 and stride != expected:
            return 0 in view.shape
        expected *= length
    return True


def _home(view: _View) -> tuple[Gpu, Any, bool]:
    """The array's GPU and context, and whether kernels can use it where it lies.

    They can't if it is misaligned, or belongs to a context of its own, as PyCUDA's may.
    """
    context, ordinal = 0, view.ordinal
    if ordinal is None and view.address:
        context, ordinal = checked(cu.cuPointerGetAttributes(2, _ATTRIBUTES, view.address))
        if ordinal < 0:
            raise DataError("the array's address is on no GPU")
    gpu = open_gpu(f"gpu:{ordinal or 0}")
    # Memory from a pool belongs to no context.
    if int(context) and int(context) != int(gpu.context.handle):
        return gpu, context, False
    return gpu, gpu.context.handle, view.address % _ALIGNMENT == 0


def _await(context: Any, stream: int) -> None:
    with Context(context):
        checked(cu.cuStreamSynchronize(stream))
