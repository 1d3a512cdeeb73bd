"""What can be known about the GPU kernels on a machine that has none."""

import os
import subprocess
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import cases
import pytest

from bnn import layers
from bnn.errors import DeviceError
from bnn.kernels.cuda import specs
from bnn.kernels.cuda.choice import KernelChoice
from bnn.kernels.cuda.hardware import Hardware
from bnn.plan.planner import make_plan
from bnn.profiles import PROFILES

TESTS = Path(__file__).parent
TARGETS = {
    "sm_75": Hardware((7, 5), 40, 64 << 10),
    "sm_80": Hardware((8, 0), 108, 163 << 10),
    "sm_90a": Hardware((9, 0), 132, 227 << 10),
}


def gpu_steps(network, profile="XYZ", kernel="auto", precision="fp32"):
    placements = cases.everywhere(network, "gpu:0", profile, kernel)
    return make_plan(network, placements, "gpu:0", precision).launches


def test_kernels_in_the_simulator():
    pytest.importorskip("numba_cuda")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulator", "test_gpu_kernels.py"]
    settings = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": str(TESTS)}
    done = subprocess.run(command, cwd=TESTS, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    assert "no usable GPU" not in done.stdout


def every_family():
    """One network whose steps take every kernel, element and stage."""
    build = cases.Builder(0, (3, 12, 12), layout="NCHW").conv(64).maxpool().step()
    build.conv(128).step().conv(16, groups=4).quantize().conv(8, (1, 1))
    trunk = build.conv(24, kind="float").scale().last
    build.step().conv(24).scale().add(layers.Add, inputs=(trunk, build.last)).prelu().clip()
    build.add(layers.AvgPool).flatten().gemm(10, "float").add(layers.Softmax)
    return build.done()[0]


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_assemble_and_stay_in_registers(target):
    pytest.importorskip("numba_cuda")
    from bnn.kernels.cuda import compiler

    hardware = TARGETS[target]
    found = {"copy": specs.CopyKernel()}
    for precision in ("fp32", "fp16"):
        for step in gpu_steps(every_family(), precision=precision):
            for wide in (False, True):
                spec, _ = KernelChoice(step, hardware).build(wide)
                stages = tuple(
                    getattr(stage, "expression", "levels") for stage in spec.epilogue.stages
                )
                found.setdefault((specs.entry_name(spec), step.source.layout.element), spec)
                found.setdefault(stages, spec)
    names = {specs.entry_name(spec) for spec in found.values()}
    assert ("bnn_mma_bit" in names) == hardware.has_tensor_bits
    assert ("bnn_wgmma_bit" in names) == hardware.has_wgmma
    for spec in set(found.values()):
        text = compiler.to_ptx(spec, hardware.capability)
        assert f".target {target}" in text
        assert ".local" not in text, spec
        assert compiler.assemble(text, hardware.capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_spreads_its_own_axes_over_the_blocks(profile):
    network, _ = cases.Builder(0, (40, 40, 1)).conv(128).step().done()
    _repack, conv, _scores = gpu_steps(network, profile, "popcount")
    choice = KernelChoice(conv, TARGETS["sm_80"])
    windows, words, images = choice.grid(choice.build(False)[0], 6, 1).blocks
    assert images == (6 if "X" in profile else 1)
    assert words == (4 if "Z" in profile else 1)
    assert windows == (25 if profile == "XYZ" else 1600 if "Y" in profile else 1)


@pytest.mark.parametrize("capability", [(7, 5), (10, 0)])
def test_tensor_kernels_are_refused_where_they_are_not_native(capability):
    network, _ = cases.Builder(0, (4, 4, 1)).conv(8).done()
    with pytest.raises(DeviceError, match="use 'auto' or 'popcount'"):
        KernelChoice(gpu_steps(network, kernel="tensor")[-1], Hardware(capability, 40, 64 << 10))


def test_leaving_the_tensor_cores_is_announced(caplog):
    network, _ = cases.Builder(0, (4, 4, 1)).conv(8).step().conv(8, groups=2).done()
    KernelChoice(gpu_steps(network)[-1], TARGETS["sm_90a"])
    assert "Layer L3 runs off the tensor cores, as it has groups" in caplog.text


def test_scores_that_another_library_saw_are_reused_only_once_every_stream_is_done():
    pytest.importorskip("cuda.bindings")
    from bnn.kernels.cuda.scores import GpuScores

    waits, spares = [], deque(maxlen=2)
    gpu = SimpleNamespace(
        allocate=lambda size: SimpleNamespace(size=size, address=256),
        synchronize=lambda: waits.append(None),
    )
    first = GpuScores(gpu, (4, 10), spares).memory
    assert GpuScores(gpu, (4, 10), spares).__cuda_array_interface__["data"] == (256, False)
    assert not waits
    assert GpuScores(gpu, (4, 10), spares).memory is first
    assert len(waits) == 1


def test_code_declares_no_newer_ptx_than_it_needs_and_avoids_what_a_p100_lacks():
    pytest.importorskip("numba_cuda")
    from bnn.kernels.cuda import compiler, ptx

    network, _ = cases.Builder(0, (4, 4, 1)).conv(8).done()
    step = gpu_steps(network, kernel="popcount")[-1]
    text = compiler.to_ptx(KernelChoice(step, TARGETS["sm_75"]).build(False)[0], (7, 5))
    assert ".version 8.4" in text
    assert "dp4a.u32" in ptx.retargeted(text, (6, 1))
    assert "dp4a.u32" not in ptx.retargeted(text, (6, 0))
    assert compiler.assemble(ptx.retargeted(text, (6, 0)), (7, 5)).startswith(b"\x7fELF")
