"""Whether there is a driver at all, found without any CUDA package."""

import ctypes
import sys

from bnn.errors import DeviceError

OLDEST_DRIVER, NEWEST_EXTRA = 12, 13


def driver_major_version() -> int:
    """The CUDA generation whose extra suits this machine's driver."""
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(name).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        raise DeviceError(f"no NVIDIA driver was found ({name} doesn't load)") from None
    if status:
        raise DeviceError(f"{name} is no working driver (CUDA error {status})")
    major = version.value // 1000
    if major < OLDEST_DRIVER:
        raise DeviceError(
            f"the driver supports CUDA {major}; update it to {OLDEST_DRIVER} or later"
        )
    return min(major, NEWEST_EXTRA)
