"""The instruction sets that kernels are compiled for, and the processor that we run on."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bnn.errors import DeviceError

ISA_VARIABLE = "BNN_CPU_ISA"


@dataclass(frozen=True)
class Target:
    """Kernels use the architecture's base instructions and `features` (LLVM's names), no others."""

    name: str
    register_bytes: int
    machines: tuple[str, ...] = ()  # the architecture's names in `platform.machine`; none for any
    features: tuple[str, ...] = ()


_X86 = ("x86_64", "amd64")
PORTABLE = Target("portable", 16)
AVX2 = Target("avx2", 32, _X86, ("avx2", "fma", "bmi", "bmi2", "popcnt"))
_AVX512_PARTS = ("f", "vl", "bw", "dq", "vnni", "vpopcntdq", "bitalg", "vbmi2")
AVX512 = Target("avx512", 64, _X86, (*AVX2.features, *(f"avx512{x}" for x in _AVX512_PARTS)))
TARGETS = (AVX512, AVX2, PORTABLE)


@cache
def supported_targets() -> tuple[Target, ...]:
    """The targets that this processor runs, fastest first."""
    from llvmlite.binding import get_host_cpu_features

    native = [t for t in TARGETS if not t.machines or platform.machine().lower() in t.machines]
    return tuple(t for t in native if all(get_host_cpu_features().get(x) for x in t.features))


def chosen_target() -> Target:
    """The fastest target, unless the environment names another."""
    supported = {target.name: target for target in supported_targets()}
    name = os.environ.get(ISA_VARIABLE, "").strip().lower() or next(iter(supported))
    if name not in supported:
        raise DeviceError(
            f"{ISA_VARIABLE} is {name!r}, but this processor runs {', '.join(supported)}; "
            "choose one of those, or unset it"
        )
    return supported[name]


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
