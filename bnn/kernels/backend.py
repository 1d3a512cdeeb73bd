"""What the scheduler asks of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bnn.kernels.steps import Buffer, Step


@dataclass(frozen=True)
class Segment:
    """An unbroken run of steps on one device.

    The caller owns the `boundary` buffers and passes their addresses, in this order, to each run.
    They hold exactly the images of that run, so no kernel may touch a byte beyond them; a caller's
    own array may be aligned only to its element. All other buffers are the back end's own.
    """

    device: str
    steps: tuple[Step, ...]
    boundary: tuple[Buffer, ...]


class Runner(Protocol):
    """A program with working memory of its own. One thread uses it at a time."""

    def kernels(self, count: int) -> list[str]:
        """The name of each step's kernel, for a run of `count` images."""

    def run(self, addresses: tuple[int, ...], count: int) -> None:
        """Run every step on `count` images, and wait for the last."""

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        """For each step, `repeats` warm measurements in milliseconds."""

    def close(self) -> None: ...


class Program(Protocol):
    """A segment whose weights are laid out on its device. Threads share it."""

    def runner(self, capacity: int) -> Runner:
        """A runner for any count from 1 to `capacity`."""

    def close(self) -> None: ...


def share_buffers(steps: Sequence[Step], boundary: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """Map each private buffer to the one whose memory it uses.

    A buffer takes over from a dead one of the same layout only, which keeps halos zero.
    """
    last_use = {tensor.buffer: step for step in steps for tensor in step.reads + step.writes}
    owners: dict[Buffer, Buffer] = {}
    dead: list[Buffer] = []
    for step in steps:
        for buffer in (tensor.buffer for tensor in step.writes):
            if buffer not in owners and buffer not in boundary:
                owners[buffer] = next((old for old in dead if old.layout == buffer.layout), buffer)
                dead = [old for old in dead if old is not owners[buffer]]
        used = dict.fromkeys(tensor.buffer for tensor in step.reads + step.writes)
        dead += [owners[buffer] for buffer in used if buffer in owners and last_use[buffer] is step]
    return owners
