"""Calling the CUDA driver."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from bnn.errors import DeviceError, OutOfMemoryError, RunError

__all__ = ["Context", "checked", "cu"]


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, or its error raised."""
    status = result[0]
    if not status:
        return result[-1]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory; free some, or use --device cpu")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(
            "CUDA doesn't work in a process that was forked after its parent had started CUDA; "
            "start workers with multiprocessing's 'spawn' method, or load the net with device='cpu'"
        )
    raise RunError(f"CUDA failed: {cu.cuGetErrorString(status)[1].decode()} ({status.name})")


class Context:
    """A GPU's primary context, which other libraries share. `with` leaves the caller's in place."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def __enter__(self) -> None:
        cu.cuCtxPushCurrent(self.handle)

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], object], resource: Any) -> None:
        """Free a resource once its owner is gone. At exit, the driver frees everything itself."""
        maker = os.getpid()

        def finalize() -> None:
            if os.getpid() == maker:  # in a forked child, the driver would crash
                with self:
                    release(resource)

        weakref.finalize(owner, finalize).atexit = False
