"""The full study of profiles: sweep both shipped networks at batches 1 to 1024.

Each gets a folder of tables and pictures, with what `bnn sweep` printed as sweep.txt.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from bnn.cli import options, run_script
from bnn.files import whole_file
from bnn.report.paths import Output, guard_outputs

SHIPPED = ("fashion", "cifar10")
BATCHES = ",".join(str(1 << power) for power in range(11))
PRINTED, PRINTED_START = "sweep.txt", rb"Batch of [0-9,]+: median ms for each layer alone"


def main(
    output: Annotated[Path, options.output_option("DIR", "Where the folders go.")] = Path("study"),
    batch: Annotated[str, typer.Option(metavar="N,...")] = BATCHES,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace files there that no study wrote.")
    ] = False,
) -> None:
    printed = [Output(output / name / PRINTED, PRINTED_START) for name in SHIPPED]
    guard_outputs(printed, (), overwrite)
    worst = 0
    for name in SHIPPED:
        folder, started = output / name, time.perf_counter()
        sweep = ["sweep", f"{name}_xyz", "--batch", batch, "--output", str(folder)]
        sweep += ["--overwrite"] if overwrite else []
        done = subprocess.run([sys.executable, "-m", "bnn", *sweep], stdout=subprocess.PIPE)
        if done.stdout:
            with whole_file(folder / PRINTED) as draft:
                draft.write_bytes(done.stdout)
        print(f"{folder}: exit {done.returncode} after {time.perf_counter() - started:.0f} s")
        worst = max(worst, abs(done.returncode))
    raise typer.Exit(worst)


if __name__ == "__main__":
    run_script(main, __doc__)
