"""NEON on any processor: what is chosen, its code, and its microkernels' arithmetic, simulated.

`scripts/arm/check.py` runs the real instructions under qemu, which takes too long for this suite.
"""

import ctypes
from types import SimpleNamespace

import arm_loops
import numpy as np
import pytest
import stand_in_neon
from cases import Builder
from llvmlite import binding as llvm
from test_cpu_kernels import check, extreme_pixels, favour, opposite_bits

from bnn.errors import DeviceError
from bnn.kernels.cpu import loader, microkernels, selection, targets
from bnn.kernels.cpu.jit import primitives
from bnn.kernels.cpu.microkernels import choices
from bnn.kernels.cpu.targets import NEON, NEON_DOT, PORTABLE


@pytest.fixture
def arm_system(monkeypatch):
    def pretend(system, machine, has_dot):
        # AT_HWCAP of a Cortex-A76 and of a Cortex-A72
        libc = SimpleNamespace(
            getauxval=lambda key: {16: 0x119FFF if has_dot else 0x887}[key.value]
        )
        kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda key: {43: has_dot}[key])
        windll = SimpleNamespace(kernel32=kernel32)
        library = SimpleNamespace(CDLL=lambda _: libc, c_ulong=ctypes.c_ulong, windll=windll)
        monkeypatch.setattr(targets, "ctypes", library)
        monkeypatch.setattr(targets, "sys", SimpleNamespace(platform=system))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: f"{machine}-unknown-{system}")

    monkeypatch.delenv(targets.ISA_VARIABLE, raising=False)
    monkeypatch.setattr(targets, "supported_targets", targets.supported_targets.__wrapped__)
    return pretend


@pytest.mark.parametrize(
    ("system", "machine", "has_dot"),
    [
        ("linux", "aarch64", True),
        ("linux", "aarch64", False),
        ("darwin", "arm64", True),
        ("win32", "aarch64", True),
        ("win32", "aarch64", False),
        ("freebsd14", "aarch64", False),
    ],
)
def test_arm_gets_the_dot_product_only_if_it_has_it(
    arm_system, monkeypatch, system, machine, has_dot
):
    arm_system(system, machine, has_dot)
    for name in ("", "neon"):
        monkeypatch.setenv(targets.ISA_VARIABLE, name)
        assert targets.chosen_target() == (NEON_DOT if has_dot else NEON)
    assert ("sdot" in [each.name for each in choices(targets.chosen_target())["uint8"]]) == has_dot
    monkeypatch.setenv(targets.ISA_VARIABLE, "avx2")
    with pytest.raises(DeviceError, match="this processor runs neon, portable;"):
        targets.chosen_target()


def test_a_32_bit_python_gets_the_portable_kernels(arm_system, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    arm_system("linux", "armv7l", True)
    assert targets.chosen_target() == PORTABLE


def test_code_for_the_dot_product_is_cached_apart(monkeypatch):
    keys = []
    monkeypatch.setattr(loader, "_engines", {})
    monkeypatch.setattr(
        loader, "_disk", lambda: SimpleNamespace(get=lambda k: keys.append(k) or b"")
    )
    monkeypatch.setattr(loader, "_link", lambda *_: SimpleNamespace(get_function_address=len))
    for target in (NEON_DOT, NEON):
        loader.kernel_address("stages.softmax", target)
    assert len(set(keys)) == 2


def named(kind, name):
    return next(each for each in choices(NEON_DOT)[kind] if each.name == name)


@pytest.mark.parametrize(
    ("kind", "name", "instruction", "most"),
    [
        ("bit", "pair counts", "bsl", 18),
        ("uint8", "sdot", "sdot", 80),
        ("uint8", "long products", "smlal", 144),
        ("float32", "float", "fmla", 256),
    ],
)
def test_vector_instructions_for_1024_products(kind, name, instruction, most):
    micro = named(kind, name)
    loop = arm_loops.microkernel_loop(NEON_DOT if micro.needs else NEON, micro)
    assert any(each.startswith(f"{instruction}\t") for each in loop.instructions)
    assert 1024 * loop.vector_count <= most * arm_loops.products(kind, micro)
    assert not loop.spills


def test_selection_takes_about_three_instructions_for_a_row():
    assert arm_loops.inner_loop(NEON, "selection.select").vector_count <= 3.25 * 16


@pytest.fixture
def simulated(monkeypatch):
    """The portable target, with NEON's microkernels."""
    monkeypatch.setenv(targets.ISA_VARIABLE, PORTABLE.name)
    monkeypatch.setattr(microkernels, "choices", lambda _: choices(NEON_DOT))
    monkeypatch.setattr(selection, "_cost", lambda *_: np.inf)
    monkeypatch.setattr(primitives, "_call", stand_in_neon.call)


@pytest.mark.parametrize("name", ["pair counts", "byte counts"])
def test_simulated_bits(simulated, monkeypatch, name):
    favour(monkeypatch, named("bit", name))
    for seed, channels in enumerate([1, 33, 96, 300]):
        build = Builder(seed, (4, 5 + seed % 2, channels)).step()
        assert name in check(*build.conv(19, pad_value=seed % 3 - 1).done())
    assert name in check(*opposite_bits())


@pytest.mark.parametrize("name", ["sdot", "long products", "wide long products"])
def test_simulated_pixels(simulated, monkeypatch, name):
    favour(monkeypatch, named("uint8", name))
    for seed, (channels, groups) in enumerate([(1, 1), (3, 1), (70, 2)]):
        build = Builder(seed, (4, 5, channels))
        assert name in check(*build.conv(18, kind=(-31, 31), groups=groups, pad_value=1).done())
    for heaviest in (1, 31, 32, 128):
        kernels = check(*extreme_pixels(heaviest))
        assert (name in kernels) == (name != "long products" or heaviest < 32)
