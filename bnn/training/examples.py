"""Labelled images, and random variations of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bnn.data import DataSet, Hints, open_data
from bnn.data.named import DEBIAN_FASHION, FASHION, torchvision_root
from bnn.data.source import in_memory
from bnn.errors import DataError
from bnn.files import require
from bnn.network import Network

TORCHVISION_SETS = {"fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "mnist": "MNIST"}
PASTE_CHANCE = 0.5
PASTE_SIDES = (0.25, 0.65)  # the least and most, as shares of the image's side


@dataclass(frozen=True)
class Examples:
    images: Tensor  # uint8 NHWC
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Tensor | slice) -> "Examples":
        return Examples(self.images[chosen], self.labels[chosen])

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))


def load_examples(sets: Sequence[DataSet]) -> Examples:
    """Join the sets in the host's memory."""
    labels = []
    for data in sets:
        if data.labels is None:
            raise DataError(f"{data.title} has no labels, which training needs")
        labels.append(data.labels)
    images = [data.network.input.to_nhwc(chunk) for data in sets for chunk in data.chunks()]
    return Examples(
        torch.from_numpy(np.ascontiguousarray(np.concatenate(images))),
        torch.from_numpy(np.concatenate(labels)).long(),
    )


def open_part(source: str, network: Network, training: bool, hints: Hints) -> DataSet:
    """The training or the test images of a source that has both; else all that it has."""
    if source.lower() == FASHION and DEBIAN_FASHION.is_dir():
        return open_data(DEBIAN_FASHION, network, training=training)
    if source.lower() not in TORCHVISION_SETS:
        return open_data(source, network, training=training, hints=hints)
    kind = getattr(require("torchvision", "train").datasets, TORCHVISION_SETS[source.lower()])
    try:
        found = kind(torchvision_root(), train=training, download=True)
    except (OSError, RuntimeError) as error:
        raise DataError(f"can't download {source} ({error}); pass its files instead") from None
    return DataSet(in_memory(source, np.asarray(found.data), np.asarray(found.targets)), network)


@dataclass(frozen=True)
class Augmentation:
    """Shifts and pasted patches are only for runs of `shift_epochs` and `paste_epochs` or more."""

    classes: int
    shift: int
    flip: bool
    paste: bool
    shift_epochs: float = 0
    paste_epochs: float = 0

    def for_run(self, epochs: float) -> "Augmentation":
        shift = self.shift if epochs >= self.shift_epochs else 0
        return replace(self, shift=shift, paste=self.paste and epochs >= self.paste_epochs)

    def __call__(self, examples: Examples, gentle: bool) -> tuple[Tensor, Tensor]:
        """Varied images, and each class's share of each. Gentle variation pastes nothing."""
        images = self._moved(examples.images) if self.shift or self.flip else examples.images
        shares = functional.one_hot(examples.labels, self.classes).float()
        return _pasted(images, shares) if self.paste and not gentle else (images, shares)

    def _moved(self, images: Tensor) -> Tensor:
        count, height, width, _ = images.shape
        rows, columns = (self._shifted(count, side, images.device) for side in (height, width))
        if self.flip:
            mirrored = torch.rand(count, 1, device=images.device) < 0.5
            columns = torch.where(mirrored, width - 1 - columns, columns)
        each = torch.arange(count, device=images.device)
        return images[each[:, None, None], rows[:, :, None], columns[:, None, :]]

    def _shifted(self, count: int, side: int, device: torch.device) -> Tensor:
        """For each image, where its positions along one axis come from; edges reflect."""
        most, last = min(self.shift, side - 1), side - 1
        offsets = torch.randint(-most, most + 1, (count, 1), device=device)
        return last - (last - (torch.arange(side, device=device) + offsets).abs()).abs()


def _pasted(images: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """CutMix (Yun et al. 2019): a patch of the image before, whose class counts by its area."""
    count, height, width, _ = images.shape
    size, down, across, chance = torch.rand(4, count, 1, device=images.device)
    least, most = PASTE_SIDES
    half = torch.where(chance < PASTE_CHANCE, (least + size * (most - least)) / 2, 0.0)
    rows, columns = (
        (torch.linspace(0, 1, side, device=images.device) - centre).abs() < half
        for side, centre in ((height, down), (width, across))
    )
    patch = rows[:, :, None] & columns[:, None, :]
    area = patch.float().mean(dim=(1, 2))[:, None]
    return (
        torch.where(patch[..., None], images.roll(1, 0), images),
        shares * (1 - area) + shares.roll(1, 0) * area,
    )
