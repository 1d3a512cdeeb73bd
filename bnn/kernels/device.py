"""What the planner and the scheduler ask of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from bnn.kernels.flipping import Flips
from bnn.kernels.launch import Buffer, Launch
from bnn.kernels.layout import Element, Layout
from bnn.operations import Dot
from bnn.packing import round_up
from bnn.pixels import FloatRange
from bnn.values import Value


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

    def run(self, addresses: tuple[int, ...], count: int, stream: int | None = None) -> None:
        """Run every launch on `count` images, behind the caller's `stream` if any, and wait."""

    def time(self, addresses: tuple[int, ...], count: int, repeats: int) -> list[list[float]]:
        """For each launch, `repeats` warm measurements in milliseconds."""

    def close(self) -> None: ...


class Program(Protocol):
    """A segment whose weights are laid out on its device. Threads share it."""

    def runner(self, capacity: int) -> Runner:
        """A runner for any count from 1 to `capacity`."""

    def close(self) -> None: ...


class Memory(Protocol):
    """Bytes that start as zeros, and are freed with the last reference."""

    address: int

    def write(self, data: np.ndarray) -> None:
        """Replace the first bytes."""

    def read(self, start: int, stop: int) -> np.ndarray: ...


class HostMemory:
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.address = array, array.ctypes.data

    def write(self, data: np.ndarray) -> None:
        self.array[: len(data)] = data

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]


class Device(Protocol):
    """One open device. `kernel_choices` are its rivals for XYZ; 'auto' takes the last."""

    shares_host_memory: bool  # if so, its segments take the caller's arrays where they lie

    @property
    def kernel_choices(self) -> tuple[str, ...]: ...

    def describe(self) -> dict[str, object]: ...

    def allocate(self, size: int) -> Memory: ...

    def allocate_on_host(self, size: int) -> HostMemory:
        """Host memory that this device can reach."""

    def notices(self, launches: Sequence[Launch]) -> list[str]:
        """What the user should know about how these will run."""

    def program(self, segment: Segment, threads: int | None) -> Program: ...

    def precompile(self, launches: Sequence[Launch], counts: Collection[int]) -> object:
        """Load the kernels for these batch sizes together. They stay while the result is held."""

    def flip(self, flips: Flips) -> None:
        """Flip random bits in this device's memory, and wait."""


@dataclass(frozen=True, slots=True)
class Binding:
    """A net, fitted to one shape and type of each input, all of which are already on a device."""

    run: Callable[[Sequence[int], int], None]  # on the inputs' and outputs' addresses, on a stream
    input_bytes: tuple[int, ...]
    floats: tuple[FloatRange | None, ...]  # the range that each input must be checked against
    output_shapes: tuple[tuple[int, ...], ...]
    is_queued: bool  # whether `run` returns without waiting, as no other device takes part


# Given each input's shape and type, and their device.
Binder = Callable[[Sequence[tuple[tuple[int, ...], np.dtype]], str], Binding]


class ArrayCalls(Protocol):
    """One net's calls on other libraries' device arrays. An `out` of None asks for a new array."""

    def predict(self, images: Any, out: Any, bind: Binder) -> Any:
        """`predict_all` for one input and one output, in the least time."""

    def predict_all(
        self, inputs: Sequence[Any], outs: Sequence[Any], bind: Binder
    ) -> list[Any]: ...

    def close(self) -> None: ...


class Backend(ABC):
    """A kind of device. The planner reads its attributes and layouts without opening one."""

    operations: tuple[type, ...]
    floats: dict[str, Element]  # how it stores floats, by precision
    most_inputs = 4  # of a launch
    pools_after_stages = False  # whether a Pool may have `source_stages`
    needs_own_host_memory = False  # whether it reaches only what `allocate_on_host` gave
    splits_pools = False  # whether a large global pool is quicker in two launches
    compares_bands = False  # whether a Threshold may have a `span`
    most_images = 1 << 15  # of a run
    most_buffer_bytes = 1 << 30  # kernels count a batch's bytes in 32 bits
    # With no batch size given: enough images to fill the device, in a modest amount of memory.
    usual_images: int
    usual_bytes: int

    @abstractmethod
    def count(self) -> int:
        """How many such devices there are, or a DeviceError that says why none can be used."""

    @abstractmethod
    def open(self, ordinal: int) -> Device: ...

    def gpu_count(self) -> int:
        """How many of its devices are GPUs. They come first."""
        return self.count()

    def describe_all(self) -> list[dict[str, object]]:
        return [self.open(ordinal).describe() for ordinal in range(self.count())]

    def operand_layout(self, dot: Dot, value: Value, floats: Element) -> Layout:
        """What a Dot reads: whole words for each pixel, inside a halo that covers the padding."""
        if value.kind == "float" or dot.weights.dtype == np.float32:
            dense = Layout.dense(value.shape, floats)
        elif value.kind == "bits" and dot.binary:
            dense = Layout.dense(value.shape, "bit")
        elif value.high - value.low <= 255:
            dense = Layout.dense(value.shape, "uint8", offset=value.low)
        else:
            dense = Layout.dense(value.shape, "int32")
        window, span = dot.window, 1
        if dense.element == "uint8" and window.size[1] > 1 and window.dilation[1] == 1:
            span = max(1, dense.per_word // value.channels)
        slots = round_up(dense.slots, dense.per_word)
        return replace(dense, slots=slots, span=span, halo=window.padding)

    def holds(self, array: Any) -> bool:
        """Whether another library's array lies on such a device. If so, `array_calls` serves it."""
        return False

    def array_calls(self) -> ArrayCalls:
        raise NotImplementedError
