"""A launch: one run of one kernel, described without reference to any device.

Every launch has the same outline. Its operation yields a number for each output element. Its
epilogue transforms that number in float32, stage by stage, and then stores it in `value`, compares
it with `threshold` and stores the result in `bits`, or both.
"""

from dataclasses import dataclass, replace

import numpy as np

from bnn import operations as ops
from bnn.kernels.layout import Layout
from bnn.profiles import Placement
from bnn.values import Shape, is_small_integer


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for a batch of one value, on one device."""

    device: str
    layout: Layout


@dataclass(frozen=True)
class Tensor:
    """A buffer as a kernel sees it: perhaps flattened, perhaps a slice of its channels."""

    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(device: str, layout: Layout) -> "Tensor":
        """All of a buffer of its own."""
        return Tensor(Buffer(device, layout), layout)


@dataclass(frozen=True, eq=False)
class Threshold:
    """A channel's bit is (x >= bound) XOR flip.

    Bounds are int32, within one of the range of x, where x is an integer that met no stage.
    Otherwise they are float32. With a `span`, which only a Dot's whole sums may have, x must also
    be less than bound + span.
    """

    bound: np.ndarray
    flip: np.ndarray
    span: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Launch:
    """The operation reads the first of the `inputs`, or a MatMul two. Stages may read the others.

    `layers` are the network's layers that it computes: none for a copy or a repack.
    A Pool passes each element that it reads through the `source_stages`. If those read other
    inputs, its `stages` read none.
    """

    operation: ops.Operation
    placement: Placement
    inputs: tuple[Tensor, ...]
    value: Tensor | None = None
    bits: Tensor | None = None
    stages: tuple[ops.Stage, ...] = ()
    threshold: Threshold | None = None
    layers: tuple[str, ...] = ()
    source_stages: tuple[ops.Stage, ...] = ()

    @property
    def source(self) -> Tensor:
        return self.inputs[0]

    def reading(self, source: Tensor) -> "Launch":
        return replace(self, inputs=(source, *self.inputs[1:]))

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(tensor.buffer for tensor in (*self.inputs, *self.writes)))

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in (self.value, self.bits) if tensor]

    @property
    def updates_in_place(self) -> bool:
        """Whether a stage reads the element that is then replaced, so none may be done twice."""
        return self.value in self.inputs

    @property
    def shape(self) -> Shape:
        """The shape of one image's output."""
        return self.writes[0].layout.shape

    @property
    def yields_floats(self) -> bool:
        """Whether the operation's numbers, before any stage, are floats and not integers."""
        match self.operation:
            case ops.Softmax() | ops.LayerNorm() | ops.Lookup() | ops.Interpolate():
                return True
            case ops.Pool(mean=True) | ops.ChannelPool(mean=True):
                return True
            case ops.MatMul():
                return self.inputs[1].layout.is_float
            case ops.Gather():
                return self.source.layout.is_float or not is_small_integer(self.operation.fill)
        return self.source.layout.is_float or bool(self.source_stages)

    def comparison(self, of_floats: bool) -> Threshold:
        """What sets the launch's bits: its `threshold`, or else being positive."""
        least_positive = np.finfo(np.float32).smallest_subnormal if of_floats else 1
        channels = self.shape[2]
        positive = Threshold(np.full(channels, least_positive), np.zeros(channels, bool))
        return self.threshold or positive
