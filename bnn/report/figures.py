"""What all pictures share: their style, and how they are saved."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bnn.errors import BnnError
from bnn.files import PathLike, require, whole_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK, FAINT = "#1f2933", "#6b7785"
PNG_SIGNATURE = rb"\x89PNG.*tEXtSoftware\x00bnn, with Matplotlib"
_PNG_METADATA = {"Software": "bnn, with Matplotlib"}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": FAINT,
    "text.parse_math": False,  # a dollar in a name is a dollar
    "text.usetex": False,
}


@contextmanager
def drawing(path: PathLike) -> Iterator["Figure"]:
    """Yield an empty figure, which is written to `path` if the block succeeds."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), whole_file(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        yield figure
        metadata = _PNG_METADATA if draft.suffix.lower() == ".png" else None
        figure.savefig(draft, dpi=130, bbox_inches="tight", pad_inches=0.2, metadata=metadata)


def plotting_problem() -> str | None:
    try:
        require("matplotlib", "plot")
    except BnnError as error:
        return str(error)
    return None


def short(text: str, most: int) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"
