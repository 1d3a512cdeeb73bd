"""Devices by name. This is the only way from the rest of bnn to a back end."""

import platform
import re
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from typing import Any

from bnn.errors import DeviceError
from bnn.kernels.cache import expect_misfit, warmed_for
from bnn.kernels.device import Backend, Device, Memory
from bnn.kernels.launch import Buffer, Launch
from bnn.profiles import BACKENDS, CPU, GPU, OPENCL, gpu_ordinal

_ACCELERATORS = [kind for kind in BACKENDS if kind != CPU]


@cache
def backend(device: str) -> Backend:
    found: Backend = import_module(f"bnn.kernels.{BACKENDS[_kind(device)]}.backend").BACKEND
    return found


def _kind(device: str) -> str:
    return device.partition(":")[0]


def open_device(device: str) -> Device:
    """The device, or a DeviceError that gives the real cause."""
    _check_present(device, backend(device).count())
    return backend(device).open(gpu_ordinal(device))


def _check_present(device: str, count: int) -> None:
    if gpu_ordinal(device) >= count:
        present = ", ".join(f"{_kind(device)}:{ordinal}" for ordinal in range(count)) or "none"
        raise DeviceError(f"there is no {device}; this machine has {present}")


def gpu_problem(device: str = GPU) -> str | None:
    """Why this device can't be used, or None. For one that is missing, the first stands in."""
    try:
        is_present = gpu_ordinal(device) < backend(device).count()
        open_device(device if is_present else f"{_kind(device)}:0")
    except DeviceError as error:
        also = _kind(device) == GPU and backend(OPENCL).gpu_count() and gpu_problem(OPENCL)
        return f"{error}; as for OpenCL, {also}" if also else str(error)
    return None


def resolved(device: str) -> str:
    """The device that a user's name stands for. Without CUDA, the GPUs are OpenCL's."""
    if _kind(device) != GPU or not gpu_problem(GPU):
        return device
    if not (count := backend(OPENCL).gpu_count()) or gpu_problem(OPENCL):
        return device
    _check_present(device, count)
    return f"{OPENCL}:{gpu_ordinal(device)}"


def describe_gpus(kind: str = GPU) -> list[dict[str, object]]:
    try:
        return backend(kind).describe_all()
    except DeviceError:
        return []


def processor(device: str) -> str:
    """What the device's kernels are compiled for, such as cpu-x86_64-avx2. It suits a file name."""
    about = open_device(device).describe()
    parts = (platform.machine(), about["isa"]) if device == CPU else (about["name"],)
    return re.sub(r"\W+", "-", " ".join(map(str, (_kind(device), *parts))).lower()).strip("-")


def check_cache(device: str) -> None:
    """Prepare a notice if the cache was warmed for this kind of device, but for other ones."""
    warmed = [each for each in warmed_for() if each.startswith(f"{_kind(device)}-")]
    if warmed and (own := processor(device)) not in warmed:
        expect_misfit(own, warmed)


def holder(array: Any) -> Backend | None:
    """The back end whose device has this array, unless it is on the host."""
    for kind in _ACCELERATORS:
        if (found := backend(kind)).holds(array):
            return found
    return None


def allocate(buffer: Buffer, count: int, user: str) -> Memory:
    """Memory for `count` images. On the host, it is of a sort that the device `user` can reach."""
    size = count * buffer.layout.image_bytes
    if buffer.device == CPU:
        return open_device(user).allocate_on_host(size)
    return open_device(buffer.device).allocate(size)


def precompile(launches: Iterable[Launch], counts: Collection[int]) -> list[object]:
    """Compile many plans' kernels in one go, on all cores. They stay while the result is held."""
    wanted: dict[str, list[Launch]] = {}
    for launch in launches:
        wanted.setdefault(launch.placement.device, []).append(launch)
    return [open_device(device).precompile(own, counts) for device, own in wanted.items()]
