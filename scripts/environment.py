"""The clone's own virtual environment, .venv. This needs nothing but Python."""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def driver_extras() -> list[str]:
    """The CUDA extra that suits this machine's driver and cards, if it has any."""
    sys.path.insert(0, str(ROOT))
    from bnn.errors import DeviceError
    from bnn.kernels.cuda.probe import suitable_extra

    try:
        return [suitable_extra()]
    except DeviceError:
        return []


def run_in_environment(extras: list[str], arguments: list[str], cwd: Path | None = None) -> int:
    """Install whatever is still missing, then run the environment's Python."""
    try:
        return _install(extras) or subprocess.call([PYTHON, *arguments], cwd=cwd)
    except KeyboardInterrupt:
        return 130


def _install(extras: list[str]) -> int:
    target = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    wanted = f"{target}\n{(ROOT / 'setup.cfg').read_text()}"
    receipt = HOME / f"installed-{'-'.join(extras) or 'base'}.txt"
    if receipt.exists() and receipt.read_text() == wanted:
        return 0
    print(f"Installing {target} into {HOME} ...", file=sys.stderr)
    venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    install = ["-m", "pip", "install", "--quiet", "--editable", target]
    status = subprocess.call([PYTHON, *install], stdout=sys.stderr)
    if status == 0:
        receipt.write_text(wanted)
    return status


if sys.version_info < (3, 11):  # noqa: UP036  (this runs before pip can check)
    sys.exit(f"bnn needs Python 3.11 or later, and this is {sys.version.split()[0]}")
