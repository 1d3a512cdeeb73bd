"""From labels as people write them to the indices of a network's scores."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bnn.errors import DataError, notices
from bnn.network import Network

# In order of preference: beside `label`, a column `y` is a coordinate.
HEADINGS = ("label", "labels", "class", "classname", "target", "category", "y")
UNKNOWN = -1


def plain(name: str) -> str:
    """Drop case and punctuation, so that a folder `t-shirt_top` is the class `T-shirt/top`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


class Classes:
    def __init__(self, network: Network) -> None:
        self.count = network.class_count
        self.names = network.class_names if network.classes else ()
        # A single score that has no name may be a measurement, and not a choice of two classes.
        self.may_be_none = network.score_count == 1 and len(network.classes) < 2
        self._exact = {name: index for index, name in enumerate(self.names)}
        self._loose: dict[str, int] = {}
        for index, name in enumerate(self.names):
            self._loose[plain(name)] = UNKNOWN if plain(name) in self._loose else index
        self._loose.pop("", None)
        if self.count == 2:
            self._loose = {"false": 0, "true": 1} | self._loose

    def index(self, label: str) -> int:
        """The class that this text stands for, or UNKNOWN."""
        label = label.strip()
        if label in self._exact:
            return self._exact[label]
        try:
            number = float(label)
        except ValueError:
            return self._loose.get(plain(label), UNKNOWN)
        if not number.is_integer():
            return UNKNOWN
        if any(name.isdecimal() for name in self.names):  # then "1" is a name, not a position
            return self._exact.get(str(int(number)), UNKNOWN)
        return int(number) if 0 <= number < self.count else UNKNOWN

    def lookup(self, labels: np.ndarray) -> np.ndarray:
        """The class of each label, or UNKNOWN."""
        if labels.dtype.kind in "biuf":
            known = (labels >= 0) & (labels < self.count) & (labels == np.floor(labels))
            return np.where(known, labels, np.int32(UNKNOWN)).astype(np.int32)
        distinct, places = np.unique(labels, return_inverse=True)
        texts = (t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in distinct)
        return np.array([self.index(text) for text in texts], np.int32)[places]

    def indices(self, labels: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
        """Like `lookup`, but an unknown label is an error at `place(its position)`."""
        found = self.lookup(labels)
        if found.min() == UNKNOWN:
            first = int(found.argmin())
            label = str(labels[first])[:40]
            raise DataError(f"{place(first)}: the label {label!r} is none of {self.described()}")
        return found

    def of_images(self, labels: np.ndarray, title: str) -> np.ndarray | None:
        """The classes of a whole set's labels, unless the model turns out to have no classes."""
        if self.may_be_none and self.lookup(labels).min() == UNKNOWN:
            with suppress(ValueError):
                if set(signs := labels.astype(float)) == {-1, 1}:  # as a hinge loss has them
                    return (signs > 0).astype(np.int32)
            notices.warning(
                "%s: there is no accuracy, because the model gives a single score, and the labels "
                "aren't 0 and 1; if they are two classes, name both in model.yaml",
                title,
            )
            return None
        found = self.indices(labels, lambda at: f"{title}, image {at}")
        if labels.dtype.kind in "iuf" and any(name.isdecimal() for name in self.names):
            positions = np.unique(found)
            as_names = self.lookup(positions.astype(str))
            if as_names.min() != UNKNOWN and (as_names != positions).any():
                notices.warning(
                    "%s: labels in an array of numbers are positions among %s; "
                    "if they are the classes' names, save them as text, with astype(str)",
                    title,
                    self.described(),
                )
        return found

    def described(self) -> str:
        if not self.names:
            return f"the model's classes, 0 to {self.count - 1}"
        more = ", ..." if self.count > 12 else ""
        return f"the model's {self.count} classes ({', '.join(self.names[:12])}{more})"


def one_each(labels: np.ndarray, count: int, title: str) -> np.ndarray:
    """Accept a list, a column, or one-hot rows."""
    if labels.size == count:
        return labels.reshape(count)
    if len(labels) != count:
        raise DataError(f"{title}: there are {count:,} images but {len(labels):,} labels")
    if labels.ndim == 2 and labels.dtype.kind in "biuf" and ((labels != 0).sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    raise DataError(f"{title}: the labels have shape {list(labels.shape)}; give one for each image")
