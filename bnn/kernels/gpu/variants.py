"""A segment's narrow and wide kernels, each loaded with its weights when a count first needs it."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from bnn.kernels.device import Memory
from bnn.kernels.launch import Launch
from bnn.kernels.locking import setup_lock


class Choice(Protocol):
    def is_wide(self, count: int) -> bool: ...

    def build(self, wide: bool) -> tuple[Any, np.ndarray]: ...


class Variants[Kernel, Tables: Memory]:
    """`load` gives a kernel for each spec. It gets many at once, to compile them together."""

    def __init__(
        self,
        choices: Mapping[Launch, Choice],
        load: Callable[[Sequence[Any]], Sequence[Kernel]],
        allocate: Callable[[int], Tables],
    ) -> None:
        self._choices, self._load, self._allocate = choices, load, allocate
        self._loaded: dict[tuple[Launch, bool], tuple[Kernel, Tables]] = {}

    def for_count(
        self, count: int, but: Container[Launch] = ()
    ) -> dict[Launch, tuple[Kernel, Tables]]:
        keys = [(x, choice.is_wide(count)) for x, choice in self._choices.items() if x not in but]
        if not all(key in self._loaded for key in keys):
            with setup_lock:
                self._add([key for key in keys if key not in self._loaded])
        return {key[0]: self._loaded[key] for key in keys}

    def _add(self, keys: Sequence[tuple[Launch, bool]]) -> None:
        built = [self._choices[launch].build(wide) for launch, wide in keys]
        kernels = self._load([spec for spec, _ in built])
        for key, kernel, (_, contents) in zip(keys, kernels, built, strict=True):
            tables = self._allocate(contents.nbytes)
            tables.write(contents)
            self._loaded[key] = kernel, tables

    def clear(self) -> None:
        self._loaded.clear()
