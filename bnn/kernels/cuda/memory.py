"""Memory on the GPU, and pinned memory on the host. Each is freed with its last reference."""

import ctypes

import numpy as np

from bnn.kernels.cuda.driver import Context, checked, cu
from bnn.kernels.cuda.streams import Stream, Transfer


class Allocation:
    """Bytes on the GPU, which start as zeros."""

    def __init__(self, context: Context, stream: Stream, size: int) -> None:
        self.size, self._stream = size, stream
        with context:
            pointer = checked(cu.cuMemAlloc(max(size, 1)))
            context.release_with(self, cu.cuMemFree, pointer)
            checked(cu.cuMemsetD8Async(pointer, 0, max(size, 1), stream.handle))
        stream.run([])
        self.address = int(pointer)

    def write(self, data: np.ndarray) -> None:
        self._stream.run([Transfer(self.address, data.ctypes.data, data.nbytes)])

    def read(self, start: int, stop: int) -> np.ndarray:
        copy = np.empty(stop - start, np.uint8)
        self._stream.run([Transfer(copy.ctypes.data, self.address + start, len(copy))])
        return copy


def pinned_zeros(context: Context, size: int) -> np.ndarray:
    """Host bytes that every GPU can read and write, at the same address."""
    with context:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(checked(cu.cuMemHostAlloc(size, flags)))
    block = (ctypes.c_uint8 * size).from_address(address)
    context.release_with(block, cu.cuMemFreeHost, address)
    array = np.ctypeslib.as_array(block)
    array[:] = 0
    return array
