"""Results go to standard output; notices and progress go to standard error."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from bnn.errors import notices

LONG_TABLE = 40  # layers, past which a table of them takes its short form
SHORT_TABLE = 10  # the layers that a short form still shows one by one


def print_text(text: str) -> None:
    print(text, flush=True)


def json_text(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def show_notices() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    notices.handlers = [handler]
    notices.propagate = False


@contextmanager
def progress_bar(total: int, unit: str = "images") -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar, which shows only on a terminal, after a second."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", delay=1, leave=False) as bar:
        yield bar.update


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    """The first `text_columns` are aligned left, and the rest right. Cells are printed as given."""
    from tabulate import tabulate

    alignments = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    return tabulate(rows, headers, disable_numparse=True, colalign=alignments)


def short_note(layers: int) -> str:
    return f"This is the short form; --all-layers lists all {layers:,} layers."


def facts(rows: Iterable[tuple[str, str]]) -> str:
    """Lines of a label and its value."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:{width}}{value}" for label, value in rows)


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def with_prefix(number: float) -> str:
    """Three digits and an SI prefix, to go before a unit: '1.23 G'."""
    rounded = float(f"{number:.3g}")
    power = min(max(len(str(int(rounded))) - 1, 0) // 3, 6)
    return f"{rounded / 1000**power:.3g} {' kMGTPE'[power].strip()}"


def three_digits(number: float) -> str:
    """At least three significant digits, with at most four decimals and never an exponent."""
    places = 2 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{number:,.{min(max(places, 0), 4)}f}"


def milliseconds(ms: float) -> str:
    return f"{ms:.4f}" if ms < 1 else f"{ms:.3f}"
