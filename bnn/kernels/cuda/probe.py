"""Whether there is a driver at all, and which extra suits it, found without any CUDA package."""

import ctypes
import sys

from bnn.errors import DeviceError

OLDEST_DRIVER, NEWEST_EXTRA = 12, 13
OLDEST_CUDA_13_CARD = (7, 5)  # it dropped Volta, Pascal and Maxwell, which its driver still runs
_CAPABILITY_ATTRIBUTES = (75, 76)  # the major and the minor number, in CUdevice_attribute


def suitable_extra() -> str:
    """The CUDA extra that suits this machine's driver and all of its cards."""
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL(name)
        status = driver.cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        raise DeviceError(f"no NVIDIA driver was found ({name} doesn't load)") from None
    if status:
        raise DeviceError(f"{name} is no working driver (CUDA error {status})")
    major = version.value // 1000
    if major < OLDEST_DRIVER:
        raise DeviceError(
            f"the driver supports CUDA {major}; update it to {OLDEST_DRIVER} or later"
        )
    has_old_card = any(card < OLDEST_CUDA_13_CARD for card in _capabilities(driver))
    return f"cuda{OLDEST_DRIVER if has_old_card else min(major, NEWEST_EXTRA)}"


def _capabilities(driver: ctypes.CDLL) -> list[tuple[int, ...]]:
    """Each card's compute capability. A driver that doesn't start has no cards."""

    def asked(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    cards = [asked("cuDeviceGet", ordinal) for ordinal in range(asked("cuDeviceGetCount"))]
    return [
        tuple(asked("cuDeviceGetAttribute", each, card) for each in _CAPABILITY_ATTRIBUTES)
        for card in cards
    ]
