"""Which row of a table belongs to which image, by a column of paths, file names or stems."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bnn.data.folders import is_picture_name

Parts = tuple[str, ...]


class ImageNames:
    """The images' names. Those of pictures are paths below `folder`."""

    def __init__(self, names: Sequence[str], folder: Path | None) -> None:
        self.names = names
        self._above = _parts(str(folder.resolve())) if folder else ()
        self._paths = [_parts(name) for name in names]
        forms = (form for path in set(self._paths) for form in _forms(path))
        self._uses = Counter(tail for form in forms for tail in _tails(form))

    def rows(self, keys: Sequence[str]) -> list[list[int]]:
        """For each image, the rows whose keys spell its name most fully."""
        whole: dict[Parts, list[int]] = defaultdict(list)
        ending: dict[Parts, list[int]] = defaultdict(list)
        for row, key in enumerate(map(_parts, keys)):
            whole[key].append(row)
            for tail in _tails(key):
                ending[tail].append(row)

        def matches(path: Parts) -> Iterator[list[int] | None]:
            yield whole.get(path)
            for form in _forms(path):
                # A key may start above the folder, or within it. A spelling that two images
                # share says nothing about either.
                for tail in _tails(self._above + form):
                    if self._uses[tail] <= 1:
                        yield (ending if len(tail) >= len(form) else whole).get(tail)

        return [next(filter(None, matches(path)), []) for path in self._paths]


def _parts(text: str) -> Parts:
    """Whatever system wrote the path. macOS stores accents apart from their letters."""
    parts = unicodedata.normalize("NFC", text).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".")) or ("",)


def _forms(path: Parts) -> list[Parts]:
    """With its suffix, and without."""
    *folders, name = path
    return [path, (*folders, name.rpartition(".")[0])] if is_picture_name(name) else [path]


def _tails(path: Parts) -> Iterator[Parts]:
    return (path[start:] for start in range(len(path)))
