"""The full study of profiles: sweep both shipped networks at batches 1 to 1024.

Each gets a folder of tables and pictures, with what `bnn sweep` printed as sweep.txt.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from bnn.cli import run_app
from bnn.files import whole_file

NETWORKS = ("fashion", "cifar10")
BATCHES = ",".join(str(1 << power) for power in range(11))

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(help=__doc__)
def main(
    output: Annotated[Path, typer.Option(metavar="DIR")] = Path("study"),
    batch: Annotated[str, typer.Option(metavar="N,...")] = BATCHES,
) -> None:
    worst = 0
    for name in NETWORKS:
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
    run_app(app)
