"""A launch: one launch of one kernel family, described without reference to any device.

Every launch has the same outline. Its operation yields a number for each output element. The
stages, if any, transform it in float32. It is then stored in `value`, compared with `threshold`
and stored in `bits`, or both.
"""

from dataclasses import dataclass

import numpy as np

from bnn.kernels.layout import Layout
from bnn.operations import Operation, Pool, Softmax, Stage, Threshold
from bnn.profiles import Placement
from bnn.values import Shape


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
class Launch:
    """`layers` are the network's layers that it computes: none for a copy or a repack."""

    operation: Operation
    placement: Placement
    source: Tensor
    value: Tensor | None = None
    bits: Tensor | None = None
    stages: tuple[Stage, ...] = ()
    addend: Tensor | None = None
    threshold: Threshold | None = None
    layers: tuple[str, ...] = ()

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in (self.source, self.addend) if tensor]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in (self.value, self.bits) if tensor]

    @property
    def shape(self) -> Shape:
        """The shape of one image's output."""
        return self.writes[0].layout.shape

    @property
    def yields_floats(self) -> bool:
        """Whether the operation's numbers, before any stage, are floats and not integers."""
        is_mean = isinstance(self.operation, Pool) and self.operation.mean
        return self.source.layout.is_float or is_mean or isinstance(self.operation, Softmax)

    def comparison(self, of_floats: bool) -> Threshold:
        """What sets the launch's bits: its `threshold`, or else being positive."""
        least_positive = np.finfo(np.float32).smallest_subnormal if of_floats else 1
        channels = self.shape[2]
        positive = Threshold(np.full(channels, least_positive), np.zeros(channels, bool))
        return self.threshold or positive
