"""The full study of profiles: sweep both shipped networks at batches 1 to 1024.

Each gets a folder of tables and pictures, with what `bnn sweep` printed as sweep.txt.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from networks import SHIPPED

from bnn.cli import run_script
from bnn.files import whole_file

BATCHES = ",".join(str(1 << power) for power in range(11))


def main(
    output: Annotated[Path, typer.Option(metavar="DIR")] = Path("study"),
    batch: Annotated[str, typer.Option(metavar="N,...")] = BATCHES,
) -> None:
    worst = 0
    for name in SHIPPED:
        folder, started = output / name, time.perf_counter()
        sweep = ["sweep", f"{name}_xyz", "--batch", batch, "--output", str(folder)]
        done = subprocess.run([sys.executable, "-m", "bnn", *sweep], stdout=subprocess.PIPE)
        if done.stdout:
            with whole_file(folder / "sweep.txt") as draft:
                draft.write_bytes(done.stdout)
        print(f"{folder}: exit {done.returncode} after {time.perf_counter() - started:.0f} s")
        worst = max(worst, abs(done.returncode))
    raise typer.Exit(worst)


if __name__ == "__main__":
    run_script(main, __doc__)
