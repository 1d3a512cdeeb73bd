"""A batch of a network's inputs or outputs: one array, or several that are cut together."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Arrays:
    """An array for each input or output, in order. Its length and index count images."""

    parts: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, images: Any) -> "Arrays":
        return Arrays(tuple(part[images] for part in self.parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def copy(self) -> "Arrays":
        return Arrays(tuple(part.copy() for part in self.parts))


Batch = np.ndarray | Arrays


def batch_of(parts: Iterable[np.ndarray]) -> Batch:
    first, *others = parts
    return Arrays((first, *others)) if others else first


def parts_of(batch: Batch) -> tuple[np.ndarray, ...]:
    return batch.parts if isinstance(batch, Arrays) else (batch,)


def concatenated(batches: Iterable[Batch]) -> Batch:
    return batch_of(map(np.concatenate, zip(*map(parts_of, batches), strict=True)))


def each_part(convert: Callable[..., np.ndarray], batch: Batch, ends: Iterable[Any]) -> Batch:
    """Convert each array, given the description of its input or output."""
    return batch_of(convert(*pair) for pair in zip(parts_of(batch), ends, strict=True))
