"""NVIDIA GPUs as a kind of device. No CUDA library is imported until one is opened."""

import os
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bnn.errors import DeviceError
from bnn.files import install_command
from bnn.kernels.cuda import probe
from bnn.kernels.device import ArrayCalls
from bnn.kernels.gpu.backend import GpuBackend
from bnn.operations import Attention

if TYPE_CHECKING:
    from bnn.kernels.cuda.device import Gpu

_DLPACK_CUDA = (2, 13)  # device and managed memory, in DLDeviceType


class Cuda(GpuBackend):
    operations = (*GpuBackend.operations, Attention)
    needs_own_host_memory = True
    usual_images, usual_bytes = 1 << 14, 4 << 30
    most_buffer_bytes = 2 << 30  # its offsets have no sign

    @cache  # noqa: B019  (there is one instance)
    def count(self) -> int:
        extra = probe.suitable_extra()
        if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
            raise DeviceError("NUMBA_ENABLE_CUDASIM is set, and a simulator is no GPU; unset it")
        if not find_spec("numba_cuda"):
            raise DeviceError(
                f"the {extra} extra is not installed; to add it, run: {install_command(extra)}"
            )
        try:
            from bnn.kernels.cuda import device
        except Exception as error:  # one built for another NumPy, say, raises more than ImportError
            raise DeviceError(f"a CUDA library fails to import: {error}") from error
        return device.device_count()

    @cache  # noqa: B019
    def open(self, ordinal: int) -> "Gpu":
        from bnn.kernels.cuda.device import open_gpu

        return open_gpu(ordinal)

    def holds(self, array: Any) -> bool:
        # Asking a tensor for its interface costs microseconds, and fails if it needs gradients.
        is_cuda: bool | None = getattr(array, "is_cuda", None)
        if is_cuda is not None:
            return is_cuda
        if hasattr(array, "__cuda_array_interface__"):
            return True
        return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA

    def array_calls(self) -> ArrayCalls:
        self.count()
        from bnn.kernels.cuda.arrays import GpuCalls

        return GpuCalls()


BACKEND = Cuda()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Cuda.open.cache_clear)  # a child can't use its parent's
