"""Dividing the examples, so that no accuracy is measured on an image that training saw."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from bnn.errors import DataError, notices
from bnn.training.examples import Examples


@dataclass(frozen=True)
class Split:
    """`seen_test_images` is how many were left out of `test`, as the training data has them too."""

    training: Examples
    validation: Examples
    test: Examples
    seen_test_images: int


def split(data: Examples, test: Examples | None, share: float, device: torch.device) -> Split:
    """Hold out a share of `data` for validation. The copies of one image stay together."""
    numbers: dict[bytes, int] = {}  # of the distinct images
    owners = [numbers.setdefault(digest, len(numbers)) for digest in _digests(data)]
    # The split ignores --seed, so that runs can be compared.
    ranks = np.random.default_rng(0).permutation(len(numbers)).argsort()[owners]
    order = torch.from_numpy(ranks.argsort(kind="stable"))
    held = np.count_nonzero(ranks < round(len(numbers) * share))
    if len(data) - held < 2:
        raise DataError("training needs at least two images, besides those of --validation")

    test = data[:0] if test is None else test
    unseen = test[torch.tensor([each not in numbers for each in _digests(test)], dtype=torch.bool)]
    if (seen := len(test) - len(unseen)) and not len(unseen):
        raise DataError(
            "every image of --test is in --data too, so it can't measure the model; give --test "
            "other images, or leave it out and let --validation hold some back"
        )
    if seen:
        notices.warning("--data has %d of the test images too, so those aren't scored.", seen)
    parts = data[order[held:]], data[order[:held]], unseen
    training, validation, unseen = (part.to(device) for part in parts)
    return Split(training, validation, unseen, seen)


def _digests(examples: Examples) -> list[bytes]:
    return [hashlib.sha256(image.tobytes()).digest() for image in examples.images.numpy()]
