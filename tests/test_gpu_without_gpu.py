"""What can be known about the GPU kernels on a machine that has none."""

import os
import re
import subprocess
import sys
from collections import deque
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import cases
import numpy as np
import pytest
import token_cases

from bnn import layers
from bnn.errors import DeviceError
from bnn.kernels.cuda.hardware import Hardware
from bnn.kernels.cuda.merging import Mergers
from bnn.kernels.cuda.selection import KernelChoice, tensor_core_notices
from bnn.kernels.cuda.tensor_specs import CopyKernel, FlipKernel, entry_name
from bnn.operations import Attention, Dot
from bnn.plan.planner import make_plan
from bnn.profiles import PROFILES

TESTS = Path(__file__).parent
TARGETS = {
    "sm_75": Hardware((7, 5), 40, 64 << 10),
    "sm_86": Hardware((8, 6), 82, 99 << 10),
    "sm_90a": Hardware((9, 0), 132, 227 << 10),
    "sm_100": Hardware((10, 0), 148, 227 << 10),
    "sm_120": Hardware((12, 0), 170, 99 << 10),
}
INT8_INSTRUCTIONS = {
    "bit": "IMMA.16832.U8.U8",
    "uint8": "IMMA.16832.U8.S8",
    "float16": "HMMA.16816",
}
NATIVE_INSTRUCTIONS = {
    "sm_75": {"bit": "BMMA.88128.XOR", "uint8": "IMMA.8816.U8.S8", "float16": "HMMA.1688"},
    "sm_86": INT8_INSTRUCTIONS | {"bit": "BMMA.168256.AND"},
    "sm_90a": {"bit": "BGMMA", "uint8": "IGMMA", "float16": "HGMMA"},
    "sm_100": INT8_INSTRUCTIONS,
    "sm_120": INT8_INSTRUCTIONS,
}


def gpu_steps(network, profile="XYZ", kernel="auto", precision="fp32"):
    placements = cases.everywhere(network, "gpu:0", profile, kernel)
    return make_plan(network, placements, "gpu:0", precision).launches


def test_kernels_in_the_simulator():
    pytest.importorskip("numba_cuda")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulator"]
    command += ["test_gpu_kernels.py", "test_gpu_tokens.py"]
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
    gated = build.add(layers.Resize, np.arange(5) / 2, np.arange(5) / 2).last
    build.add(layers.ChannelMean).add(layers.Sigmoid).add(layers.Tanh).add(layers.Erf)
    build.add(layers.Multiply, inputs=(gated, build.last))
    build.add(layers.Quantize, np.tile(np.arange(40), (24, 1)))
    build.add(layers.Gather, [0, 120], [-1, 0, 24], [3, 2, 1], fill=1).add(layers.Exp)
    build.add(layers.Sqrt).add(layers.Log)
    build.add(layers.AvgPool).flatten().gemm(10, "float").add(layers.Softmax)
    return build.done()[0]


@pytest.fixture
def disassemble(tmp_path):
    """A spec's machine code for a target, once it is known to keep all its numbers in registers."""
    pytest.importorskip("numba_cuda")
    from bnn.kernels.cuda import compiler

    program = next(f for f in metadata.files("nvidia-cuda-nvdisasm") if f.stem == "nvdisasm")

    def run(spec, target):
        (tmp_path / "kernel").write_bytes(compiler.to_cubin(spec, TARGETS[target].capability))
        text = subprocess.check_output([program.locate(), tmp_path / "kernel"], text=True)
        assert target.removesuffix("a") in text
        assert not re.search(r"\b(STL|LDL)\b", text), spec
        return text

    return run


@pytest.mark.parametrize("target", ["sm_75", "sm_90a", "sm_120"])
def test_kernels_assemble_and_stay_in_registers(target, disassemble):
    if target != "sm_90a" and not cases.seeds(0):
        pytest.skip("slow to build; BNN_TEST_SEEDS asks for it")
    found = {"copy": CopyKernel(), "flip": FlipKernel()}
    for precision in ("fp32", "fp16"):
        for step in gpu_steps(every_family(), precision=precision):
            for wide in (False, True) if cases.seeds(0) else (False,):
                spec, _ = KernelChoice(step, TARGETS[target]).build(wide)
                stages = tuple(getattr(x, "expression", "levels") for x in spec.epilogue.stages)
                found.setdefault((entry_name(spec), step.source.layout.element), spec)
                found.setdefault(stages, spec)
    for spec in set(found.values()):
        disassemble(spec, target)


def test_the_kernels_for_tokens_assemble_and_stay_in_registers(disassemble):
    launches = gpu_steps(token_cases.every_kernel()[0], precision="fp16")
    specs = (KernelChoice(each, TARGETS["sm_90a"]).build(wide=False)[0] for each in launches[::-1])
    firsts = {entry_name(spec): spec for spec in specs}
    for name in ("bnn_embedding", "bnn_multiplying", "bnn_norm"):
        disassemble(firsts[name], "sm_90a")


@pytest.mark.parametrize("target", TARGETS if cases.seeds(0) else ["sm_90a"])
def test_attention_assembles_and_stays_in_registers(target, disassemble):
    network, _ = token_cases.binary_attention(70, 2, 64, 64, extras=["softmax"])
    (launch,) = (x for x in gpu_steps(network) if isinstance(x.operation, Attention))
    text = disassemble(KernelChoice(launch, TARGETS[target]).build(wide=False)[0], target)
    assert re.search(r"[BI]MMA", text) and not re.search(r"CALL\S* `\((?!\.L_)", text)


@pytest.mark.parametrize("target", TARGETS)
def test_each_card_multiplies_by_its_native_instructions(target, disassemble):
    if target == "sm_100" and not cases.seeds(0):
        pytest.skip("much like sm_120, and slow to build; BNN_TEST_SEEDS asks for it")
    build = cases.Builder(0, (8, 8, 3)).conv(128).step().conv(256).maxpool().step().conv(512).step()
    network, _ = build.conv(64).scale().conv(64, kind="float").done()
    products = [x for x in gpu_steps(network, precision="fp16") if isinstance(x.operation, Dot)]
    assert {x.source.layout.element for x in products} == set(NATIVE_INSTRUCTIONS[target])
    for launch in products:
        spec, _ = KernelChoice(launch, TARGETS[target]).build(wide=True)
        text = disassemble(spec, target)
        assert spec.tiling.staged and spec.shared_bytes <= TARGETS[target].shared_bytes
        assert NATIVE_INSTRUCTIONS[target][launch.source.layout.element] in text
        # An emulated one calls a function, as a shuffle does only if its warp has diverged.
        assert not re.search(r"CALL\S* `\((?!\.L_|\S*shflsync)", text)


@pytest.mark.parametrize(("target", "name"), [("sm_90a", "HGMMA"), ("sm_100", "HMMA")])
def test_large_cards_multiply_float32_as_tf32(target, name, disassemble):
    network, _ = cases.Builder(0, (8, 8, 16), "float32").conv(64, kind="float").done()
    (launch,) = (x for x in gpu_steps(network) if isinstance(x.operation, Dot))
    spec, _ = KernelChoice(launch, TARGETS[target]).build(wide=True)
    assert re.search(rf"{name}\S*TF32", disassemble(spec, target))


@pytest.mark.parametrize(
    ("capability", "name", "family", "kilobytes"),
    [
        ((7, 0), "", None, 227),
        ((8, 9), "", "ampere", 227),
        ((12, 1), "", "blackwell", 227),
        ((9, 0), " Turing", "turing", 64),
        ((9, 0), "blackwell", "blackwell", 99),
        ((10, 0), "blackwell", "blackwell", 227),
    ],
)
def test_the_family_is_the_cards_or_the_one_named(monkeypatch, capability, name, family, kilobytes):
    monkeypatch.setenv("BNN_GPU_KERNELS", name)
    hardware = Hardware(capability, 1, 227 << 10).as_chosen()
    assert (hardware.family, hardware.shared_bytes >> 10) == (family, kilobytes)


@pytest.mark.parametrize(
    ("capability", "name"), [((7, 5), "ampere"), ((12, 0), "hopper"), ((9, 0), "volta")]
)
def test_a_family_that_the_card_cannot_run_is_refused(monkeypatch, capability, name):
    monkeypatch.setenv("BNN_GPU_KERNELS", name)
    with pytest.raises(DeviceError, match=f"is '{name}', but this GPU runs turing"):
        Hardware(capability, 1, 64 << 10).as_chosen()


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_spreads_its_own_axes_over_the_blocks(profile):
    network, _ = cases.Builder(0, (40, 40, 1)).conv(128).step().done()
    _repack, conv, _scores = gpu_steps(network, profile, "popcount")
    choice = KernelChoice(conv, TARGETS["sm_86"])
    windows, words, images = choice.grid(choice.build(False)[0], 6, 1).blocks
    assert images == (6 if "X" in profile else 1)
    assert words == (4 if "Z" in profile else 1)
    assert windows == (25 if profile == "XYZ" else 1600 if "Y" in profile else 1)


def test_a_row_of_zeros_never_shares_its_register_with_a_sum():
    pytest.importorskip("numba_cuda")
    from bnn.kernels.cuda import compiler

    network, _ = cases.Builder(0, (96,)).step().gemm(8).done()
    spec, _ = KernelChoice(gpu_steps(network)[-1], TARGETS["sm_75"]).build(wide=False)
    products = re.findall(r"xor.popc {(\S+), (\S+)}, {(\S+)}", compiler.to_ptx(spec, (7, 5)))
    assert len(products) == 32
    assert not {row for *_, row in products} & {each for *sums, _ in products for each in sums}


def test_a_product_that_does_a_pool_keeps_its_own_kernel():
    build = cases.Builder(0, (28, 28, 8), count=1).step().conv(32)
    network, _ = build.maxpool((3, 3), stride=(2, 2), padding=(1, 1, 1, 1)).done()
    placements = cases.everywhere(network, "gpu:0")
    placements[2] = replace(placements[2], kernel="popcount")
    launches = make_plan(network, placements, "gpu:0").launches
    mergers = Mergers(launches, {x: KernelChoice(x, TARGETS["sm_90a"]) for x in launches})
    (merged,) = mergers.choices.values()
    assert merged.build(wide=True)[0].pool_after
    assert not mergers.stand_ins(1) and mergers.stand_ins(4096)[launches[-1]] is None


def test_tensor_kernels_are_refused_before_turing():
    network, _ = cases.Builder(0, (4, 4, 1)).conv(8).done()
    with pytest.raises(DeviceError, match="use 'auto' or 'popcount'"):
        KernelChoice(gpu_steps(network, kernel="tensor")[-1], Hardware((7, 0), 40, 64 << 10))


def test_leaving_the_tensor_cores_is_announced():
    build = cases.Builder(0, (4, 4, 1)).conv(8).step().conv(8, groups=2).conv(8).conv(8)
    network, _ = build.scale().conv(8).done()
    assert tensor_core_notices(gpu_steps(network), TARGETS["sm_120"]) == [
        "The tensor cores don't run L3, as they have no kernel for groups.",
        "The tensor cores don't run L5, as the inputs span more than 8 bits.",
        "The tensor cores don't run L7, as this card's are too slow for float32 (precision fp16 "
        "uses them).",
    ]
    assert tensor_core_notices(gpu_steps(network), Hardware((6, 1), 20, 48 << 10)) == [
        "The tensor cores don't run L1, L3, L4, L5 and 1 more, as the card is older than Turing."
    ]
    assert not tensor_core_notices(gpu_steps(network, kernel="popcount"), TARGETS["sm_120"])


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
