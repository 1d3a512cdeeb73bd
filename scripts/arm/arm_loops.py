"""The innermost loops of the CPU's kernels, compiled for 64-bit ARM on any machine, and counted."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bnn.kernels.cpu.jit.compiler import compile_kernel
from bnn.kernels.cpu.jit.selection import AT_ONCE
from bnn.kernels.cpu.loader import target_machine
from bnn.kernels.cpu.microkernels import Microkernel, choices
from bnn.kernels.cpu.targets import NEON_DOT, PORTABLE, Target

CORES = {"A76": "cortex-a76", "N1": "neoverse-n1", "V2": "neoverse-v2"}
_ITERATIONS = 1000
_PER_WORD = {"bit": 32, "masked": 32, "uint8": 4}  # inputs, for each kind of operand
_WORDS_AT_ONCE = {"pair counts": 2, "float octets": 8}
# A label, instructions that don't branch, and a branch back to that label.
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t(?!b[.\t]|[ct]bn?z).*\n)+\t.*\s\1\n)", re.MULTILINE)


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    @property
    def vector_count(self) -> int:
        """The instructions on vector registers, copies included, but not loads and stores."""
        return sum(bool(re.match(r"(?!ld|st).*\bv\d+\.", each)) for each in self.instructions)

    @property
    def spills(self) -> bool:
        return any("[sp" in each for each in self.instructions)

    def cycles(self, mca: Path, core: str) -> float:
        """For one turn of the loop, by llvm-mca's model of that core."""
        command = [str(mca), "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
        report = subprocess.check_output(command, input="\n".join(self.instructions), text=True)
        return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / _ITERATIONS


def inner_loop(target: Target, name: str, *constants: object) -> Loop:
    """Of a kernel's innermost loops, the one that does most with vectors."""
    machine = target_machine(target, "aarch64-unknown-linux-gnu")
    assembly = machine.emit_assembly(compile_kernel(name, target, constants, machine, "kernel"))
    loops = [Loop(list(map(str.strip, body.splitlines()))) for _, body in _LOOP.findall(assembly)]
    return max(loops, key=lambda loop: loop.vector_count)


def microkernel_loop(target: Target, micro: Microkernel) -> Loop:
    """With borders and a pool, which leave the loop the fewest registers."""
    return inner_loop(target, "dot.dot", micro, True, True)


def products(kind: str, micro: Microkernel) -> int:
    """How many inputs meet a weight in one turn of the microkernel's loop."""
    return micro.rows * micro.lanes * _PER_WORD.get(kind, 1) * _WORDS_AT_ONCE.get(micro.name, 1)


def find_mca() -> Path | None:
    """The newest on the path. Debian adds the version to the program's name."""
    found = [each for folder in os.get_exec_path() for each in Path(folder).glob("llvm-mca*")]
    return max(found, key=lambda each: (len(each.name), each.name), default=None)


def count_rows(mca: Path) -> Iterator[dict[str, object]]:
    """NEON's kernels beside the portable ones. Each figure is for 1,024 products."""

    def row(kind: str, name: str, target: Target, loop: Loop, size: int) -> dict[str, object]:
        counts = {"Vector": loop.vector_count, "All": len(loop.instructions)}
        cycles = {title: loop.cycles(mca, core) for title, core in CORES.items()}
        figures = {title: 1024 * count / size for title, count in (counts | cycles).items()}
        return {"Inputs": kind, "Kernel": name, "Set": target.name, **figures}

    for kind in choices(PORTABLE):
        for target in (PORTABLE, NEON_DOT):
            for micro in choices(target)[kind]:
                name = f"{micro.name}, {micro.rows}x{micro.lanes}"
                yield row(
                    kind, name, target, microkernel_loop(target, micro), products(kind, micro)
                )
    for target in (PORTABLE, NEON_DOT):
        loop, weights = inner_loop(target, "selection.select"), 8 * target.register_bytes * AT_ONCE
        yield row("changed bits", "selection", target, loop, weights)
