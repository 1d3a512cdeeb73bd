"""What the scheduler asks of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bnn.kernels.launch import Buffer, Launch


@dataclass(frozen=True)
class Segment:
    """An unbroken run of launches on one device.

    The caller owns the `boundary` buffers and passes their addresses, in this order, to each run.
    They hold exactly the images of that run, so no kernel may touch a byte beyond them; a caller's
    own array may be aligned only to its element. All other buffers are the back end's own.
    """

    device: str
    launches: tuple[Launch, ...]
    boundary: tuple[Buffer, ...]


class Runner(Protocol):
    """A program with working memory of its own. One thread uses it at a time."""

    def kernels(self, count: int) -> list[str]:
        """The name of each launch's kernel, for a run of `count` images."""

    def run(self, addresses: tuple[int, ...], count: int) -> None:
        """Run every launch on `count` images, and wait for the last."""

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        """For each launch, `repeats` warm measurements in milliseconds."""

    def close(self) -> None: ...


class Program(Protocol):
    """A segment whose weights are laid out on its device. Threads share it."""

    def runner(self, capacity: int) -> Runner:
        """A runner for any count from 1 to `capacity`."""

    def close(self) -> None: ...


def share_buffers(launches: Sequence[Launch], boundary: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """Map each private buffer to the one whose memory it uses.

    A buffer takes over from a dead one of the same layout only, which keeps halos zero.
    """
    last_use = {
        tensor.buffer: launch for launch in launches for tensor in launch.reads + launch.writes
    }
    owners: dict[Buffer, Buffer] = {}
    dead: list[Buffer] = []
    for launch in launches:
        for buffer in (tensor.buffer for tensor in launch.writes):
            if buffer not in owners and buffer not in boundary:
                owners[buffer] = next((old for old in dead if old.layout == buffer.layout), buffer)
                dead = [old for old in dead if old is not owners[buffer]]
        used = dict.fromkeys(tensor.buffer for tensor in launch.reads + launch.writes)
        dead += [
            owners[buffer] for buffer in used if buffer in owners and last_use[buffer] is launch
        ]
    return owners
