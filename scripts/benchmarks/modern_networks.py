"""Residual and dense binary networks at 224x224, in PyTorch, with seeded weights.

    python scripts/benchmarks/modern_networks.py --device cpu [--keep DIR] [NAME ...]

exports each to ONNX, imports it, and checks it against onnxruntime layer by layer.
Benchmarks take their networks from `build` and `write_onnx`.
"""

import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn

IMAGE_SHAPE = (3, 224, 224)
CLASSES = 1000


class Binarize(nn.Module):
    """+1 from zero upwards, else -1."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x >= 0, 1.0, -1.0).to(x.dtype)


class Bias(nn.Module):
    """ReActNet's learned shift of each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(0.1 * torch.randn(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class Residual(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


class Joined(nn.ModuleList):
    """The branches' channels, side by side."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def float_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def binary_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    """Weights as training leaves them: their signs, times each channel's mean magnitude."""
    conv = float_conv(inputs, outputs, size, stride)
    latent = conv.weight.data
    conv.weight.data = Binarize()(latent) * latent.abs().mean(dim=(1, 2, 3), keepdim=True)
    return conv


def head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


def bireal18() -> nn.Sequential:
    """Liu et al., "Bi-Real Net" (2018): ResNet-18 with a shortcut round every binary conv."""
    blocks: list[nn.Module] = [float_conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for outputs in [64] * 4 + [128] * 4 + [256] * 4 + [512] * 4:
        stride = outputs // inputs
        shortcut = nn.Sequential()
        if stride > 1:
            shortcut.extend(
                [nn.AvgPool2d(2), float_conv(inputs, outputs, 1), nn.BatchNorm2d(outputs)]
            )
        main = [Binarize(), binary_conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)]
        blocks.append(Residual(nn.Sequential(*main), shortcut))
        inputs = outputs
    return nn.Sequential(*blocks, *head(inputs))


class ReActBlock(nn.Module):
    """A shifted sign, binary convs with shortcuts, and a shifted PReLU.

    Two convs over the same bits, side by side, double the channels.
    """

    def __init__(self, channels: int, size: int, stride: int = 1, copies: int = 1) -> None:
        super().__init__()
        self.sign = nn.Sequential(Bias(channels), Binarize())
        self.shortcut = nn.AvgPool2d(2) if stride > 1 else nn.Identity()
        self.convs = nn.ModuleList(
            nn.Sequential(binary_conv(channels, channels, size, stride), nn.BatchNorm2d(channels))
            for _ in range(copies)
        )
        outputs = channels * copies
        self.activation = nn.Sequential(Bias(outputs), nn.PReLU(outputs), Bias(outputs))

    def forward(self, x: Tensor) -> Tensor:
        bits, shortcut = self.sign(x), self.shortcut(x)
        parts = [conv(bits) + shortcut for conv in self.convs]
        return self.activation(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])


def reactnet() -> nn.Sequential:
    """Liu et al., "ReActNet" (2020): MobileNet's widths, with 3x3 and 1x1 binary blocks."""
    blocks: list[nn.Module] = [float_conv(3, 32, 3, 2), nn.BatchNorm2d(32)]
    inputs = 32
    for outputs in [64] + [128] * 2 + [256] * 2 + [512] * 6 + [1024] * 2:
        stride = 2 if outputs > inputs > 32 else 1
        blocks += [ReActBlock(inputs, 3, stride), ReActBlock(inputs, 1, copies=outputs // inputs)]
        inputs = outputs
    return nn.Sequential(*blocks, *head(inputs))


def densenet28() -> nn.Sequential:
    """Bethge et al., "BinaryDenseNet" (2019): every binary conv adds 64 channels."""
    growth = channels = 64
    blocks = [float_conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for count, reduced in ((6, 160), (6, 192), (6, 256), (5, 0)):
        for _ in range(count):
            new = [nn.BatchNorm2d(channels), Binarize(), binary_conv(channels, growth, 3)]
            blocks.append(Joined([nn.Identity(), nn.Sequential(*new)]))
            channels += growth
        if reduced:
            blocks += [nn.BatchNorm2d(channels), nn.MaxPool2d(2), nn.ReLU()]
            blocks.append(float_conv(channels, reduced, 1))
            channels = reduced
    return nn.Sequential(*blocks, nn.BatchNorm2d(channels), nn.ReLU(), *head(channels))


NETWORKS: dict[str, Callable[[], nn.Sequential]] = {
    "bireal18": bireal18,
    "reactnet": reactnet,
    "densenet28": densenet28,
}


def images(count: int, seed: int = 0) -> Tensor:
    """Seeded inputs with the spread of normalised photographs: smooth shapes under noise."""
    generator = torch.Generator().manual_seed(seed)
    shapes = torch.randn(count, 3, 14, 14, generator=generator)
    smooth = nn.functional.interpolate(shapes, IMAGE_SHAPE[1:], mode="bilinear")
    return smooth + 0.5 * torch.randn(count, *IMAGE_SHAPE, generator=generator)


def build(name: str, seed: int = 0) -> nn.Module:
    """The float32 network in eval mode. Its batch norms hold the statistics of its own values."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = NETWORKS[name]()
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0  # keep the statistics of the one batch below
                module.weight.uniform_(0.5, 1.5)
                module.weight[torch.rand(module.num_features) < 0.05] *= -1
                module.bias.normal_(0, 0.2)
            elif isinstance(module, nn.PReLU):
                module.weight.normal_(0.25, 0.15)
        network(images(4, seed))
    return network.eval().requires_grad_(False)


def write_onnx(name: str, path: Path, seed: int = 0) -> Path:
    """Export the network with a dynamic batch size."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            build(name, seed),
            (images(1),),
            path,
            input_names=["images"],
            output_names=["scores"],
            dynamic_axes={"images": {0: "N"}, "scores": {0: "N"}},
            opset_version=17,
            dynamo=False,
        )
    return path


def onnxruntime_source(path: Path) -> Callable[[np.ndarray, Collection[str]], dict]:
    """A function that gives any of the file's tensors, each computed as its node is written."""
    import onnx

    from bnn.onnx import runtime

    onnxruntime, model = runtime.onnxruntime(), onnx.load(path)
    inner = [node.output[0] for node in model.graph.node if node.output[0] != "scores"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x, names: dict(zip(names, session.run([*names], {"images": x}), strict=True))


def check_file(path: Path, count: int, device: str, precision: str) -> str:
    """The imported layers must give onnxruntime's values, and the device the layers' values."""
    import bnn
    from bnn.errors import RunError
    from bnn.onnx.check import check
    from bnn.onnx.conversion import convert
    from bnn.onnx.files import read_model
    from bnn.verification import verify

    conversion, inputs = convert(read_model(path)), images(count, seed=1).numpy()
    check(conversion, inputs, onnxruntime_source(path))
    with bnn.load(conversion.network, device, precision=precision, fall_back=False) as net:
        if mismatch := verify(net, inputs).mismatch:
            raise RunError(f"{path.stem}: {mismatch}")
    return (
        f"{path.stem}: {len(conversion.network.layers)} layers agree on {device} in {precision}, "
        f"and with {len(conversion.landmarks)} of onnxruntime's tensors, on {count} images"
    )


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(NETWORKS))] = None,
    device: Annotated[str, typer.Option(help="cpu, gpu or gpu:K.")] = "cpu",
    precision: Annotated[str, typer.Option(help="fp32 or fp16.")] = "fp32",
    count: Annotated[int, typer.Option("--images", min=1, help="How many to check.")] = 2,
    keep: Annotated[Path | None, typer.Option(help="A folder for the ONNX files.")] = None,
) -> None:
    """Export, import and check each network, layer by layer."""
    if unknown := set(names or ()) - set(NETWORKS):
        raise typer.BadParameter(f"no network is named {unknown.pop()}; try {', '.join(NETWORKS)}")
    with TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names or NETWORKS:
            print(check_file(write_onnx(name, folder / f"{name}.onnx"), count, device, precision))


if __name__ == "__main__":
    from bnn.cli import run_script

    run_script(main)
