"""The command line. Commands import NumPy and the engine only when they run, so help is quick."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from io import TextIOWrapper
from typing import Annotated, NoReturn

import typer

from bnn.cli import (
    calibrate,
    classify,
    exporting,
    faults,
    importing,
    info,
    run,
    sweep,
    train,
    tune,
    verify,
    warm,
)
from bnn.errors import BnnError, RunError
from bnn.report.output import print_text, show_notices

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("classify")(classify.classify)
app.command("run")(run.run)
app.command("verify")(verify.verify)
app.command("sweep")(sweep.sweep)
app.command("tune")(tune.tune)
app.command("train", cls=train.TrainCommand)(train.train)
app.command("faults")(faults.faults)
app.command("warm")(warm.warm)
app.command("import")(importing.import_command)
app.command("export")(exporting.export_command)
app.command("calibrate")(calibrate.calibrate)
app.command("info")(info.info)


def _print_version(asked: bool) -> None:
    if asked:
        from bnn.report.machine import own_version

        print_text(f"bnn {own_version()}")
        raise typer.Exit


@app.callback()
def _all_commands(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Run binary neural networks on CPUs and GPUs.

    Try: bnn run fashion_xyz --batch 64
    """


def main() -> NoReturn:
    _run_app(app, "bnn")


def run_script(command: Callable[..., None], help_text: str | None = None) -> NoReturn:
    """Run a script's one command, which then fails as bnn's own do."""
    script = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    script.command(help=help_text)(command)
    _run_app(script)


def _run_app(commands: typer.Typer, name: str | None = None) -> NoReturn:
    """Run a command, and turn its failure into a short message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Unwinding removes any half-written file, which the default for this signal wouldn't.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    show_notices()
    # Pillow warns of odd EXIF tags, which change no pixel.
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
    try:
        commands(prog_name=name)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except RunError as error:
        _fail(str(error), FAILED)
    except OSError as error:
        _fail(f"{error.filename or 'input or output failed'}: {error.strerror or error}", FAILED)
    except MemoryError:
        _fail("out of memory; try a smaller --batch or --limit", FAILED)
    except BnnError as error:
        _fail(str(error), BAD_INPUT)
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr, flush=True)
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
