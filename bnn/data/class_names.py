"""A file of class names: one on each line, or JSON."""

import json
import os
import re
from pathlib import Path

from bnn.data.columns import cells
from bnn.data.source import reading
from bnn.errors import DataError
from bnn.files import expanded

_SUFFIXES = (".txt", ".json", ".csv", ".tsv", ".names")
_MOST_BYTES = 1 << 24
_NUMBERED = re.compile(r'"?([0-9]+)(?:\.0)?"?(?:\s*[:,;]\s*|\s+)(.+)')
_WORDNET_ID = re.compile(r"n[0-9]{8}[\s,;]+")


def names_a_file(text: str) -> bool:
    """Whether --classes means a file, and not the names themselves."""
    looks_like_one = "," not in text and text.lower().endswith(_SUFFIXES)
    return looks_like_one or os.path.isfile(expanded(text))  # noqa: PTH113  (names may be long)


def read_class_names(path: Path, score_count: int) -> list[str]:
    with reading(path), path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise DataError(f"{path} is too large for a list of class names")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    names = _from_json(path, text) if path.suffix.lower() == ".json" else _from_lines(path, text)
    if len(names) not in (score_count, max(2, score_count)):
        raise DataError(
            f"{path} holds {len(names):,} names, but the model has {score_count:,} scores; "
            "give one name on each line, with no heading"
        )
    return names


def _from_lines(path: Path, text: str) -> list[str]:
    lines = [line for raw in text.splitlines() if (line := raw.strip().rstrip(",; \t"))]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    # Names may start with a number too, as "20 km/h" does, but those don't count the lines.
    if len(numbered) == len(lines):
        lines = _in_order([(match[1], match[2]) for match in numbered]) or lines
    if all(map(_WORDNET_ID.match, lines)):
        lines = [_WORDNET_ID.sub("", line, 1) for line in lines]
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    if delimiter and (wide := [line for line in lines if len(cells(line, delimiter)) > 1]):
        raise DataError(
            f"{path} has several cells in {wide[0][:40]!r}; keep one column of names, "
            "alone or after a column that numbers them all from 0"
        )
    # A spreadsheet quotes a name that has a comma.
    return [cells(line, "\t")[0] if line[0] == line[-1] == '"' else line for line in lines]


def _from_json(path: Path, text: str) -> list[str]:
    """A list, or names by index, as Keras and Hugging Face have them, or indices by name."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} can't be read as JSON: {error}") from None
    if isinstance(found, dict) and isinstance(found := found.get("id2label", found), dict):
        pairs = [(str(v), k) if isinstance(v, int) else (k, v) for k, v in found.items()]
        found = _in_order([(k, v[-1] if isinstance(v, list) and v else v) for k, v in pairs])
    if not found or not isinstance(found, list) or not all(isinstance(x, str) for x in found):
        raise DataError(f"{path} must hold a list of names, or a name for each index")
    return found


def _in_order(pairs: list[tuple[str, str]]) -> list[str] | None:
    """The names by their numbers, if those count from 0 or from 1."""
    names = {number.lstrip("0") or "0": name for number, name in pairs}
    wanted = [str(index + ("0" not in names)) for index in range(len(pairs))]
    return [names[number] for number in wanted] if names.keys() == set(wanted) else None
