"""OpenCL devices as a kind of device. pyopencl is imported only when one is asked about."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bnn.errors import DeviceError
from bnn.files import install_command
from bnn.kernels.gpu.backend import GpuBackend
from bnn.kernels.locking import setup_lock
from bnn.kernels.opencl import probe
from bnn.profiles import OPENCL

if TYPE_CHECKING:
    from bnn.kernels.opencl.device import ClDevice


class OpenCl(GpuBackend):
    # Such a GPU often draws the screen too, and its driver ends a kernel that takes seconds.
    usual_images, usual_bytes = 1 << 10, 512 << 20

    def __init__(self) -> None:
        self._listed: list[Any] | None = None
        self._process = 0  # the one that started the drivers
        self._opened: dict[int, ClDevice | str] = {}  # or why it is refused

    def _devices(self) -> list[Any]:
        if self._listed is None:
            if not find_spec("pyopencl"):
                raise DeviceError(
                    f"the opencl extra is not installed; to add it, run: {install_command(OPENCL)}"
                )
            # pyopencl's own cache fails where the home folder is read-only, as in many containers.
            os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
            try:
                from bnn.kernels.opencl.listing import list_devices
            except ImportError as error:
                raise DeviceError(f"pyopencl fails to import: {error}") from error
            self._process = os.getpid()
            self._listed = list_devices()
        if not self._listed:
            raise DeviceError("no OpenCL driver with a device was found")
        if self._process != os.getpid():
            raise DeviceError(
                "OpenCL can't be used in a process that was forked after it started; "
                "start processes with multiprocessing's 'spawn' method"
            )
        return self._listed

    def count(self) -> int:
        return len(self._devices())

    def gpu_count(self) -> int:
        try:
            return sum(bool(each["is_gpu"]) for each in self.describe_all())
        except DeviceError:
            return 0 if find_spec("pyopencl") else probe.gpu_count()

    def describe_all(self) -> list[dict[str, object]]:
        """This opens none of them, which would take seconds."""
        found = self._devices()
        from bnn.kernels.opencl.listing import describe

        return list(map(describe, found))

    def open(self, ordinal: int) -> "ClDevice":
        device = self._devices()[ordinal]
        if ordinal not in self._opened:
            from bnn.kernels.opencl.trial import open_checked

            with setup_lock:
                try:
                    if ordinal not in self._opened:
                        self._opened[ordinal] = open_checked(f"{OPENCL}:{ordinal}", device)
                except DeviceError as error:
                    self._opened[ordinal] = str(error)
        if isinstance(opened := self._opened[ordinal], str):
            raise DeviceError(opened)
        return opened


BACKEND = OpenCl()
