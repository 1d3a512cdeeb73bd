"""Whole networks as PyTorch modules: on bnn's kernels, or in PyTorch's own operations.

Both take their inputs in order, by name or as a dict, and return what `predict` does, as tensors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bnn import pixels
from bnn.errors import DataError
from bnn.network import Input, Network
from bnn.pytorch.layers import as_rows, layer_module
from bnn.scheduler.inputs import image_count, in_order
from bnn.scheduler.net import Net

_WHOLE_IN_16_BITS = 256  # larger token ids would be rounded
_INT32 = -(1 << 31), (1 << 31) - 1


class NetModule(nn.Module):
    """The layers run where the net has them, and the results lie where the inputs do."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net, self.input_names = net, [taken.name for taken in net.network.inputs]

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Tensor) -> Any:
        tensors = [x.detach() for x in _arguments(self.input_names, args, kwargs)]
        # Autocast gives 16-bit floats, which float32 holds exactly.
        given = [(x.float() if x.is_floating_point() else x).contiguous() for x in tensors]
        for place, taken in enumerate(self.net.network.inputs):
            if taken.range and given[place].is_cuda and not given[place].is_floating_point():
                # Clamped first, so that an id out of range can't wrap into it.
                given[place] = given[place].long().clamp(*_INT32).int()
        named = dict(zip(self.input_names, given, strict=True))
        found = self.net.predict(named if given[1:] else given[0])
        if isinstance(found, dict):
            return {name: torch.as_tensor(output) for name, output in found.items()}
        return torch.as_tensor(found)

    def extra_repr(self) -> str:
        return f"{len(self.net.network.layers)} layers, giving {self.net.network.outputs_text}"


class NetworkModule(nn.Module):
    """All values are in `dtype`, until `to` changes that."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.input_names = [taken.name for taken in network.inputs]
        self.inputs = nn.ModuleList(_Entry(taken, dtype) for taken in network.inputs)
        self.layers = nn.ModuleList(layer_module(layer, dtype) for layer in network.layers)
        self.wiring = [(layer.name, layer.inputs) for layer in network.layers]
        self.outputs = list(zip(network.output_names, network.output_shapes.items(), strict=True))
        # Each value is let go after its last reader, so that a deep network fits in memory.
        self.last_readers = {source: name for name, sources in self.wiring for source in sources}
        for name in network.output_shapes:
            self.last_readers.pop(name, None)

    def forward(self, *args: Any, **kwargs: Tensor) -> Any:
        given = _arguments(self.input_names, args, kwargs)
        entries = zip(self.input_names, self.inputs, given, strict=True)
        values = {name: enter(images) for name, enter, images in entries}
        if len({len(x) for x in values.values()}) > 1:
            raise DataError("the inputs must hold equally many images")
        for (name, sources), layer in zip(self.wiring, self.layers, strict=True):
            values[name] = layer(*[values[source] for source in sources])
            for source in sources:
                if self.last_readers.get(source) == name:
                    values.pop(source, None)
        found = {
            name: as_rows(values[layer]).reshape(-1, *shape)
            for name, (layer, shape) in self.outputs
        }
        return found if len(found) > 1 else found[self.outputs[0][0]]


class _Entry(nn.Module):
    """From images as `predict` takes them to NCHW values on the first layer's scale."""

    def __init__(self, taken: Input, dtype: torch.dtype) -> None:
        super().__init__()
        self.taken, self.image_shape, self.planar = taken, taken.image_shape, taken.planar
        self.has_large_ids = taken.value.magnitude > _WHOLE_IN_16_BITS
        scaling = pixels.scaling(taken)
        self.operations = [operation.__name__ for operation, _ in scaling]
        operands = torch.empty(len(scaling), self.image_shape[2], 1, 1)
        for row, (_, operand) in zip(operands, scaling, strict=True):
            row[:, 0, 0] = torch.tensor(operand)
        self.register_buffer("operands", operands.to(dtype))

    def forward(self, images: Tensor) -> Tensor:
        count, (height, width, channels) = image_count(images.shape, self.taken), self.image_shape
        if self.taken.dtype == "uint8" and images.dtype != torch.uint8:
            raise DataError(f"the model takes pixels 0..255 as uint8, not {images.dtype}")
        if self.planar:
            x = images.reshape(count, channels, height, width)
        else:
            x = images.reshape(count, height, width, channels).permute(0, 3, 1, 2)
        if self.has_large_ids:
            return x.float()
        if not images.is_floating_point():
            for place, operation in enumerate(self.operations):
                x = getattr(torch, operation)(x, self.operands[place].float())
        return x.to(self.operands.dtype)


def _arguments(names: list[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]:
    if len(args) == 1 and isinstance(args[0], Mapping) and not kwargs:
        return _arguments(names, (), dict(args[0]))
    if len(args) + len(kwargs) != len(names):
        raise DataError(f"the module takes a tensor for each of {names}")
    tensors = in_order(dict(zip(names, args, strict=False)) | kwargs, names, "the inputs")
    for each in tensors:
        if not isinstance(each, Tensor):
            raise DataError(f"the module takes tensors, not {type(each).__name__}")
    return tensors
