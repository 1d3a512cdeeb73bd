"""A binary BERT-base and a binary DeiT-S at full size, in PyTorch, with seeded weights.

    python scripts/benchmarks/binary_transformers.py DIR [NAME ...]

writes each to DIR as ONNX, for `bnn import` and the benchmarks.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import modern_networks
import torch
import typer
from modern_networks import Binarize
from torch import Tensor, nn

TOKENS, VOCABULARY = 128, 30522
HEAD_CHANNELS, _BLOCKS = 64, 12


def binary_linear(inputs: int, outputs: int) -> nn.Sequential:
    """Weights as training leaves them: their signs, times each output's mean magnitude."""
    linear = nn.Linear(inputs, outputs)
    latent = linear.weight.data
    linear.weight.data = Binarize()(latent) * latent.abs().mean(dim=1, keepdim=True)
    return nn.Sequential(Binarize(), linear)


class Attention(nn.Module):
    """Queries, keys and values are +1 and -1, and each weight of a value is 1 or 0."""

    def __init__(self, channels: int, weigh: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weigh, self.output = weigh, binary_linear(channels, channels)
        self.parts = nn.ModuleList(
            binary_linear(channels, channels).append(Binarize()) for _ in range(3)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        split = (part(x).unflatten(2, (-1, HEAD_CHANNELS)) for part in self.parts)
        queries, keys, values = (each.transpose(1, 2) for each in split)
        scores = queries @ keys.transpose(2, 3) / HEAD_CHANNELS**0.5
        weights = self.weigh(scores if mask is None else scores + mask)
        return self.output((weights @ values).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, channels: int, weigh: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.attention = Attention(channels, weigh)
        self.mlp = nn.Sequential(
            binary_linear(channels, 4 * channels), nn.GELU(), binary_linear(4 * channels, channels)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)


class Bert(nn.Module):
    """As in BiBERT, attention keeps the scores from 0 up. Token 0 is padding, and is masked."""

    def __init__(self, channels: int = 768) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(VOCABULARY, channels), nn.LayerNorm(channels)
        self.positions = nn.Parameter(torch.randn(TOKENS, channels))
        self.blocks = nn.ModuleList(
            Block(channels, lambda scores: (scores >= 0).to(scores.dtype)) for _ in range(_BLOCKS)
        )
        self.head = binary_linear(channels, channels).extend([nn.Tanh(), nn.Linear(channels, 2)])

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.positions)
        mask = (ids == 0)[:, None, None].to(x.dtype) * -10000
        for block in self.blocks:
            x = block.first_norm(x + block.attention(x, mask))
            x = block.second_norm(x + block.mlp(x))
        return self.head(x[:, 0])


def _rounded_softmax(scores: Tensor) -> Tensor:
    return (scores.softmax(-1) * scores.shape[-1]).round().clamp(0, 1)


class Deit(nn.Module):
    """As in BinaryViT, attention rounds a softmax to 0 or 1."""

    def __init__(self, channels: int = 384) -> None:
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, channels, 16, 16), nn.LayerNorm(channels)
        self.token = nn.Parameter(torch.randn(1, 1, channels))
        self.positions = nn.Parameter(torch.randn(14 * 14 + 1, channels))
        self.blocks = nn.ModuleList(Block(channels, _rounded_softmax) for _ in range(_BLOCKS))
        self.head = nn.Linear(channels, modern_networks.CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        for block in self.blocks:
            x = x + block.attention(block.first_norm(x))
            x = x + block.mlp(block.second_norm(x))
        return self.head(self.norm(x[:, 0]))


NETWORKS: dict[str, Callable[[], nn.Module]] = {"bert_base": Bert, "deit_small": Deit}


def write_onnx(name: str, path: Path) -> Path:
    """Export the network for one input."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        network = NETWORKS[name]().eval()
        for norm in (module for module in network.modules() if isinstance(module, nn.LayerNorm)):
            norm.weight.data.uniform_(0.5, 1.5)
            norm.bias.data.normal_(0, 0.2)
        ids = torch.randint(VOCABULARY, (1, TOKENS))
        example = ids if isinstance(network, Bert) else modern_networks.images(1)
        torch.onnx.export(network, (example,), path, opset_version=20, dynamo=False)
    return path


def main(
    folder: Annotated[Path, typer.Argument(help="Where to put the files.")],
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(NETWORKS))] = None,
) -> None:
    """Write each network as ONNX."""
    if unknown := set(names or ()) - set(NETWORKS):
        raise typer.BadParameter(f"no network is named {unknown.pop()}; try {', '.join(NETWORKS)}")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or NETWORKS:
        print(write_onnx(name, folder / f"{name}.onnx"))


if __name__ == "__main__":
    from bnn.cli import run_script

    run_script(main)
