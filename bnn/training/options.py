"""What the user asks of a training run, and the defaults for what is left open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bnn.data import Hints
from bnn.errors import ConfigError

EPOCHS = 100
CPU_MINUTES = 2  # of a run with no stated length
CPU_BATCH, GPU_BATCH = 64, 256  # a CPU gains more from many steps than from large ones
# A run of fewer epochs has no time to overfit, so it gains nothing from these.
SHIFT_EPOCHS, CUTMIX_EPOCHS, TEACHER_EPOCHS = 10, 50, 50
TEACHER_MINUTES = 1


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the recipe."""

    model: Path
    data: Sequence[str]
    test: Sequence[str]
    hints: Hints
    output: Path
    overwrite: bool
    epochs: float | None
    minutes: float | None
    validation: float
    shift: int | None
    flip: bool
    cutmix: bool | None
    teacher: bool | None
    batch: int | None
    rate: float
    seed: int
    device: str | None
    threads: int | None
    compiled: bool | None

    def __post_init__(self) -> None:
        for name in ("epochs", "minutes", "rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"--{name} must be a positive number, not {value:g}")
        if self.threads is not None and self.threads < 1:
            raise ConfigError(f"--threads must be at least 1, not {self.threads}")
        if self.epochs and self.minutes:
            raise ConfigError("give the length as --epochs or as --minutes, not both")
        if not 0 <= self.validation < 1:
            raise ConfigError(f"--validation is a share, such as 0.1, not {self.validation:g}")

    def length(self, on_gpu: bool) -> tuple[float, float]:
        """Epochs and seconds. Training ends at whichever comes first."""
        if self.epochs or self.minutes:
            return self.epochs or math.inf, (self.minutes or math.inf) * 60
        return EPOCHS, math.inf if on_gpu else CPU_MINUTES * 60

    def has_teacher(self, on_gpu: bool) -> bool:
        """On a CPU, one step of the teacher costs as much as dozens of a small binary network's."""
        epochs, seconds = self.length(on_gpu)
        is_long = epochs >= TEACHER_EPOCHS and seconds >= TEACHER_MINUTES * 60
        return on_gpu and is_long if self.teacher is None else self.teacher
