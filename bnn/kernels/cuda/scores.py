"""Scores in bnn's own GPU memory, for libraries that can't lend it theirs."""

import math
from collections import deque
from typing import Any

import numpy as np

from bnn.kernels.cuda.device import Gpu
from bnn.kernels.cuda.memory import Allocation
from bnn.profiles import gpu_ordinal

_SPARE_BYTES = 64 << 20
_DLPACK_CUDA = 2

# Allocating and freeing each take longer than a small batch does, so dead scores leave their memory
# here, with their GPU and whether another library has seen it.
Spares = deque[tuple[Allocation, Gpu, bool]]


class GpuScores:
    """Float32 scores on the GPU, complete. They offer DLPack and `__cuda_array_interface__`."""

    dtype = np.dtype(np.float32)

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], spares: Spares) -> None:
        self.shape, size = shape, 4 * math.prod(shape)
        self._gpu, self._spares, self._is_shared = gpu, spares, False
        try:
            memory, owner, was_shared = spares.pop()
            fits = owner is gpu and size <= memory.size <= 2 * size
        except IndexError:
            fits = False
        if fits and was_shared:
            gpu.synchronize()  # any stream may still have work queued that reads the old scores
        self.memory: Allocation = memory if fits else gpu.allocate(size)

    def __del__(self) -> None:
        if hasattr(self, "memory") and self.memory.size <= _SPARE_BYTES:
            self._spares.append((self.memory, self._gpu, self._is_shared))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._is_shared = True
        data = (self.memory.address if self.shape[0] else 0, False)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, gpu_ordinal(self._gpu.name)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        """The scores are complete, so the reader's stream has nothing to wait for."""
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        self._is_shared = True
        with self._gpu.context:
            whole = Buffer.from_handle(self.memory.address, self.memory.size, owner=self)
            view = StridedMemoryView.from_buffer(whole, self.shape, dtype=self.dtype)
            return view.__dlpack__(**options)

    def copy_to_host(self) -> np.ndarray:
        return self.memory.read(0, 4 * math.prod(self.shape)).view(np.float32).reshape(self.shape)
