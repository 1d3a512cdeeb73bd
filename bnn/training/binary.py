"""A trainable twin of a binary network, and the way back from it to exact integers."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bnn import layers
from bnn.errors import ModelError
from bnn.network import Network
from bnn.pytorch.layers import as_rows, convolution, gemm, layer_module, step
from bnn.values import Value

INITIAL_SPREAD = 0.03


def _sign(x: Tensor) -> Tensor:
    """+1 where x is positive, else -1. On a CPU, this is several times faster than a `where`."""
    return x.detach().sign().sub_(0.5).sign_()


class _WeightSign(torch.autograd.Function):
    """Gradients pass straight through."""

    @staticmethod
    def forward(_: Any, latent: Tensor) -> Tensor:
        return _sign(latent)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


class _StepSign(torch.autograd.Function):
    """The gradient is that of a parabolic ramp from -1 to 1 (Bi-Real Net, Liu et al. 2018)."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return _sign(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        return x.abs().mul_(-2).add_(2).relu_().mul_(gradient)


class Twin(nn.Module):
    """Stands in for one layer. Values are NCHW, on the engine's own scale."""

    def __init__(self, layer: layers.Layer, source: Value) -> None:
        super().__init__()
        self.layer = layer

    def trained_layer(self) -> layers.Layer:
        return self.layer


class WeightedTwin(Twin):
    """Each binary weight is the sign of a float, which collects the weight's gradients."""

    def __init__(self, layer: layers.Weighted, source: Value) -> None:
        super().__init__(layer, source)
        shape = layer.weights.shape
        self.latent = nn.Parameter((torch.randn(shape) * INITIAL_SPREAD).movedim(-1, 1))

    def signs(self) -> Tensor:
        return _WeightSign.apply(self.latent)

    def whole(self, sums: Tensor) -> Tensor:
        # Winograd and FFT convolutions land beside the integer.
        return sums if self.training else sums.round()

    def trained_layer(self) -> layers.Layer:
        weights = _sign(self.latent).movedim(1, -1).to(torch.int8).cpu().numpy()
        return replace(self.layer, weights=weights)  # type: ignore[call-arg]


class ConvTwin(WeightedTwin):
    def __init__(self, layer: layers.Conv, source: Value) -> None:
        super().__init__(layer, source)
        self.convolve = convolution(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.whole(self.convolve(x, self.signs()))


class GemmTwin(WeightedTwin):
    def forward(self, x: Tensor) -> Tensor:
        return self.whole(gemm(x, self.signs()))


class FixedTwin(Twin):
    """For a layer with nothing to learn."""

    def __init__(self, layer: layers.Layer, source: Value) -> None:
        super().__init__(layer, source)
        self.fixed = layer_module(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.fixed(x)


class StepTwin(Twin):
    """Batch norm and a sign while it trains; the folded integer comparison afterwards."""

    def __init__(self, layer: layers.Step, source: Value) -> None:
        super().__init__(layer, source)
        self.norm = nn.BatchNorm2d(source.channels)
        self.reach = source.magnitude

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            thresholds, below = (part[:, None, None] for part in self.folded())
            signs = torch.where(below, -1, 1)
            return step(x, signs, thresholds * signs)
        return _StepSign.apply(self.norm(x))

    def folded(self) -> tuple[Tensor, Tensor]:
        """The thresholds and directions that pass just the sums whose batch norm is positive."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        gain = norm.weight.detach().double() / (norm.running_var.double() + norm.eps).sqrt()
        bias = norm.bias.detach().double()
        # With no gain, the bias alone decides: every sum passes, or none.
        offset = torch.where(gain == 0, torch.where(bias > 0, math.inf, -math.inf), bias / gain)
        crossing = (norm.running_mean.double() - offset).clamp(-self.reach - 1, self.reach + 1)
        below = gain < 0
        return torch.where(below, crossing.ceil() - 1, crossing.floor() + 1).int(), below

    def trained_layer(self) -> layers.Layer:
        thresholds, below = (part.cpu().numpy() for part in self.folded())
        return replace(self.layer, thresholds=thresholds, below=below)  # type: ignore[call-arg]


TWINS: dict[str, type[Twin]] = {
    "conv": ConvTwin,
    "maxpool": FixedTwin,
    "step": StepTwin,
    "flatten": FixedTwin,
    "gemm": GemmTwin,
}


class BinaryModel(nn.Module):
    """Takes uint8 NHWC images. In evaluation mode, `scores` are those of the engine."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.twins = nn.Sequential(
            *(TWINS[layer.type](layer, network.values[layer.inputs[0]]) for layer in network.layers)
        )
        # Only the loss sees this factor: it can't change which score is the highest.
        reach = network.values[network.layers[-1].name].magnitude
        self.log_gain = nn.Parameter(torch.tensor(-math.log(reach) / 2))

    def scores(self, images: Tensor) -> Tensor:
        return as_rows(self.twins(images.permute(0, 3, 1, 2).float())).float()

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(images) * self.log_gain.exp()

    def trained_network(self) -> Network:
        twins = [twin for twin in self.twins if isinstance(twin, Twin)]
        return replace(self.network, layers=[twin.trained_layer() for twin in twins])


def check_trainable(network: Network) -> None:
    if network.input.dtype != "uint8":
        raise ModelError("training takes pixels; set the input's dtype to uint8")
    if network.other_inputs or not network.gives_scores:
        raise ModelError("training takes a classifier: one input, and one row of scores")
    before = network.input.name
    for layer in network.layers:
        if layer.type not in TWINS or layer.inputs != (before,):
            raise ModelError(
                f"layer {layer.name} ({layer.type}): training takes a plain chain of "
                f"{', '.join(TWINS)}; train other networks elsewhere, and use `bnn import`"
            )
        if isinstance(layer, layers.Weighted) and not layer.binary:
            raise ModelError(f"layer {layer.name}: training gives binary weights only")
        before = layer.name
