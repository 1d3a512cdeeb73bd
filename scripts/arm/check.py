"""Check the NEON kernels without an ARM processor.

    python scripts/arm/check.py [--only counts verify tests] [--home FOLDER]

`counts` gives the inner loops' instructions, and their cycles by llvm-mca. `verify` runs both
shipped models under qemu, compiler and all. `tests` runs the CPU's kernel tests there, on kernels
that the host compiles for it. Each emulates a core that has the dot-product extension and one that
lacks it, where qemu refuses its instructions.

It needs Linux, qemu-aarch64, llvm-mca and micromamba. The first run puts conda-forge's Python for
ARM, and PyPI's wheels for it, in the home folder.
"""

import argparse
import configparser
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import arm_compiler
import arm_loops
from tabulate import tabulate

from bnn.kernels.cpu.targets import ISA_VARIABLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WITH_DOT, WITHOUT_DOT = "cortex-a76", "cortex-a72"
PARTS = ("counts", "verify", "tests")
_GLIBC = 34  # 2.34
_KERNEL_TESTS = [
    f"tests/test_cpu_{each}.py" for each in ("kernels", "functions", "levels", "views")
]
_PIXEL_TESTS = "pixel or byte_products or all_zero"  # no other kernel differs between the cores


def program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"This needs {name}, which is not on the path.")


def install_python(home: Path) -> None:
    """The same version as this Python, whose pip can then compile the wheels' modules for it."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wheels = [*setup["options"]["install_requires"].strip().splitlines(), "pytest"]
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    receipt, wanted = home / "installed.txt", "\n".join([version, *wheels])
    if receipt.exists() and receipt.read_text() == wanted:
        return
    create = [program("micromamba"), "create", "--yes", "--quiet", "--prefix", str(home / "python")]
    source = ["--platform=linux-aarch64", "--override-channels", "--channel=conda-forge"]
    packages = [f"python={version}", f"sysroot_linux-aarch64=2.{_GLIBC}", "libstdcxx", "zlib"]
    subprocess.check_call([*create, *source, *packages])
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--upgrade",
        "--only-binary=:all:",
    ]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, _GLIBC + 1)]
    platforms.append("--platform=manylinux2014_aarch64")
    subprocess.check_call([*install, *platforms, f"--target={home / 'wheels'}", *wheels])
    receipt.write_text(wanted)


def emulate(home: Path, core: str, *arguments: str) -> None:
    """Run the ARM Python on that core, and stop if it fails."""
    print(f"\n{core}: python {' '.join(arguments)}", flush=True)
    prefix = home / "python"
    qemu = [program("qemu-aarch64"), "-cpu", core, "-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"]
    qemu += ["-L", str(prefix / "aarch64-conda-linux-gnu/sysroot")]
    ours, theirs = multiprocessing.Pipe()
    variables = {
        "PYTHONPATH": f"{ROOT}:{HERE}:{home / 'wheels'}",
        "BNN_CACHE_DIR": str(home / "cache"),
        ISA_VARIABLE: "",
        arm_compiler.PIPE_VARIABLE: str(theirs.fileno()),
    }
    command = [*qemu, str(prefix / "bin/python"), "-s", *arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()]) as python:
        theirs.close()
        with ours:
            arm_compiler.serve(ours)
    if python.returncode:
        sys.exit(f"That failed, with status {python.returncode}.")


def show_counts() -> None:
    mca = arm_loops.find_mca() or sys.exit("This needs llvm-mca, which is not on the path.")
    print(f"Instructions, and cycles by {mca.name}, for 1,024 products. None is a time.\n")
    print(tabulate(arm_loops.count_rows(mca), "keys", "github", floatfmt=".1f"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--home", type=Path, default=ROOT / "build/arm")
    options = parser.parse_args()
    home, parts = options.home.resolve(), set(options.only)

    if "counts" in parts:
        show_counts()
    if parts - {"counts"}:
        install_python(home)
    if "verify" in parts:
        for core in (WITH_DOT, WITHOUT_DOT):
            for config in ("fashion_cpu", "cifar10_cpu"):
                emulate(home, core, "-m", "bnn", "verify", config, "--data=random", "--limit=4")
    if "tests" in parts:
        pytest = [
            "-m",
            "pytest",
            "-p",
            "arm_compiler",
            "--quiet",
            "-rfE",
            "--durations=5",
            *_KERNEL_TESTS,
            "-k",
        ]
        emulate(home, WITH_DOT, *pytest, "neon-dot or not (neon or portable)")
        emulate(home, WITHOUT_DOT, *pytest, f"neon and not neon-dot and ({_PIXEL_TESTS})")


if __name__ == "__main__":
    main()
