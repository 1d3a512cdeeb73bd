"""The training loop, which serves the teacher and the binary network alike."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bnn.errors import RunError
from bnn.training.examples import Augmentation, Examples

Loss = Callable[[Tensor, Tensor], Tensor]
Report = Callable[[str], None]  # takes a line of progress

WEIGHT_DECAY = 0.075
# Points of the schedule, as shares of its length.
WARM_UNTIL = 0.02
GENTLE_FROM = 0.88
# Binary weights keep flipping at any learning rate. They stop early, so that thresholds can settle.
WEIGHTS_UNTIL = 0.98

BATCHES_A_ROUND = 20  # augmented together; the clock waits for the GPU between rounds
CALIBRATION_IMAGES = 50_000
CALIBRATION_SHARE = 0.1  # of the images that training saw
EVALUATION_BATCH = 500


@dataclass(frozen=True)
class Schedule:
    """Lasts `epochs`, or `seconds` by the clock if those end first. Either may be infinite."""

    epochs: float
    seconds: float
    share: float  # of the whole run
    batch: int
    rate: float
    compiled: bool

    def __str__(self) -> str:
        limits = {"epoch" if self.epochs == 1 else "epochs": self.epochs, "s": self.seconds}
        return ", or at most ".join(f"{x:g} {unit}" for unit, x in limits.items() if x < math.inf)


class Stepper:
    """One optimiser step on fixed buffers, so that a GPU can replay it as a CUDA graph."""

    def __init__(
        self, model: nn.Module, loss: Loss, images: Tensor, shares: Tensor, compiled: bool
    ) -> None:
        self.images, self.shares = images.clone(), shares.clone()
        self.last_loss = torch.zeros((), device=images.device)
        self.loss = torch.compile(loss, dynamic=False) if compiled else loss
        self.on_gpu = images.is_cuda
        self.weight_rate, self.other_rate = (torch.zeros((), device=images.device) for _ in "wo")
        weights = [p for p in model.parameters() if p.ndim > 1]
        others = [p for p in model.parameters() if p.ndim <= 1]
        self.optimiser = torch.optim.AdamW(
            [
                {"params": weights, "lr": self.weight_rate, "weight_decay": WEIGHT_DECAY},
                {"params": others, "lr": self.other_rate, "weight_decay": 0.0},
            ],
            lr=self.weight_rate,
            fused=True,
            capturable=self.on_gpu,
        )
        self.step = self._captured() if self.on_gpu else self._step
        self.step()  # at a rate of zero: whatever is left to compile stays off the clock

    def __call__(self, images: Tensor, shares: Tensor, rate: float, progress: float) -> None:
        self.images.copy_(images)
        self.shares.copy_(shares)
        self.weight_rate.fill_(rate * _rate_factor(progress / WEIGHTS_UNTIL))
        self.other_rate.fill_(rate * _rate_factor(progress))
        self.step()

    def _step(self) -> None:
        self.optimiser.zero_grad(set_to_none=True)
        loss = self.loss(self.images, self.shares)
        loss.backward()
        self.optimiser.step()
        self.last_loss.copy_(loss.detach())

    def _captured(self) -> Callable[[], None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(3):
                self._step()
        torch.cuda.synchronize()
        self.optimiser.zero_grad(set_to_none=True)
        gc.collect()  # freeing an earlier graph in the midst of a capture would spoil it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay


def _rate_factor(progress: float) -> float:
    return min(1.0, progress / WARM_UNTIL) * (1 + math.cos(math.pi * min(progress, 1.0))) / 2


def _rounds(examples: Examples, batch: int) -> Iterator[Examples]:
    """Whole batches, shuffled anew for each epoch, without end."""
    while True:
        order = torch.randperm(len(examples), device=examples.labels.device)
        for chosen in order[: len(order) // batch * batch].split(batch * BATCHES_A_ROUND):
            yield examples[chosen]


def fit(
    model: nn.Module,
    loss: Loss,
    examples: Examples,
    augment: Augmentation,
    schedule: Schedule,
    report: Report,
) -> dict[str, float]:
    """Train `model`, leave it ready to evaluate, and say how long that took."""
    batch = min(schedule.batch, len(examples))
    model.train()
    torch.backends.cudnn.benchmark = True
    opened = time.monotonic()
    stepper = Stepper(model, loss, *augment(examples[:batch], False), schedule.compiled)
    started, seen, tenths = time.monotonic(), 0, 0

    def time_used() -> float:
        return (time.monotonic() - started) / schedule.seconds

    def progress() -> float:
        return max(time_used(), seen / (schedule.epochs * len(examples)))

    def expected_epochs() -> float:
        """Those of the whole run, at the speed so far."""
        if math.isinf(schedule.seconds):
            return schedule.epochs / schedule.share
        return min(schedule.epochs, seen / len(examples) / max(time_used(), 1e-9)) / schedule.share

    rounds = _rounds(examples, batch)
    while not seen or progress() < 1:
        images, shares = augment.for_run(expected_epochs())(next(rounds), progress() >= GENTLE_FROM)
        for pair in zip(images.split(batch), shares.split(batch), strict=True):
            seen += batch
            stepper(*pair, schedule.rate, progress())
            if progress() >= 1:
                break
        last_loss = stepper.last_loss.item()
        # A sign hides an infinite weight from the loss.
        if not (math.isfinite(last_loss) and all(p.sum().isfinite() for p in model.parameters())):
            raise RunError("training diverged, so nothing was saved; lower --rate")
        if (reached := min(10, int(progress() * 10))) > tenths:
            tenths = reached
            report(f"{tenths * 10:4}%  epoch {seen / len(examples):.1f}  loss {last_loss:.3f}")
    finished = time.monotonic()
    # A short run's calibration is short too, or on a CPU it would outlast the training.
    enough = max(EVALUATION_BATCH, round(seen * CALIBRATION_SHARE))
    _calibrate(model, examples.images[: min(enough, CALIBRATION_IMAGES)])
    return {
        "epochs": round(seen / len(examples), 2),
        "steps": seen // batch,
        "seconds": round(finished - started, 1),
        "compile_seconds": round(started - opened, 1),
    }


def _calibrate(model: nn.Module, images: Tensor) -> None:
    """Measure batch-norm statistics again: with the final weights, on unvaried images."""
    torch.backends.cudnn.benchmark = False  # too few batches are left to repay a search
    batches = images.tensor_split(math.ceil(len(images) / EVALUATION_BATCH))
    torch.optim.swa_utils.update_bn(batches, model)
    model.eval().requires_grad_(False)


def accuracy(model: nn.Module, examples: Examples) -> float | None:
    if not len(examples):
        return None
    guesses = [model(images).argmax(1) for images in examples.images.split(EVALUATION_BATCH)]
    return int((torch.cat(guesses) == examples.labels).sum()) / len(examples)
