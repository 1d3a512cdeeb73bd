"""From a model folder and labelled images to trained weights."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn import reference
from bnn.data import Hints
from bnn.errors import DeviceError, ModelError, RunError
from bnn.model_files import load_model
from bnn.network import Network
from training.binary import BinaryModel
from training.destination import Destination, write_record
from training.examples import Augmentation, Examples, load_examples, open_part
from training.loop import Loss, Schedule, accuracy, fit
from training.splits import Split, split
from training.teacher import Teacher

TEACHER_TIME = 0.12  # of the whole schedule
TEACHER_SAY = 0.75  # its part in each target; the labels have the rest
TEACHER_TEMPERATURE = 2.0
LABEL_SMOOTHING = 0.1  # stands in where there is no teacher
CHECKED_IMAGES = 16


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", *gpus) and not (gpus and name == "cuda"):
        raise DeviceError(f"--device {name}: no such GPU; choose {' or '.join([*gpus, 'cpu'])}")
    if name in gpus:
        torch.cuda.set_device(name)  # graphs are captured on the current one
    return torch.device(name)


def takes_pictures(network: Network) -> bool:
    return min(network.input.image_shape[:2]) >= Teacher.SMALLEST_SIDE


def make_loss(model: nn.Module, teacher: Teacher | None, smoothing: float) -> Loss:
    def loss(images: Tensor, shares: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            logits = model(images)
            if teacher is not None:
                opinion = (teacher(images) / TEACHER_TEMPERATURE).softmax(dim=1)
                shares = shares * (1 - TEACHER_SAY) + opinion * TEACHER_SAY
        return functional.cross_entropy(logits, shares, label_smoothing=smoothing)

    return loss


def train(
    model: BinaryModel, examples: Examples, validation: Examples, options: argparse.Namespace
) -> dict[str, Any]:
    """Train a teacher where the images suit one, and then `model`."""
    channels, classes = examples.images.shape[-1], model.network.score_count
    pictures = takes_pictures(model.network)
    augment = Augmentation(classes, options.shift, options.flip, pictures and not options.no_cutmix)
    compiled = examples.images.is_cuda if options.compile is None else options.compile
    seconds = options.minutes and options.minutes * 60
    schedule = Schedule(options.epochs, seconds, options.batch, options.rate, compiled)

    def run(name: str, learner: nn.Module, loss: Loss, share: float) -> dict[str, Any]:
        print(f"Training the {name}", file=sys.stderr, flush=True)
        learner.to(examples.images.device, memory_format=torch.channels_last)
        part = replace(schedule, epochs=options.epochs * share, seconds=seconds and seconds * share)
        record: dict[str, Any] = fit(learner, loss, examples, augment, part)
        record["validation_accuracy"] = accuracy(learner, validation)
        print(json.dumps(record), file=sys.stderr, flush=True)
        return record

    if options.no_teacher or not pictures:
        return run("binary network", model, make_loss(model, None, LABEL_SMOOTHING), 1)
    teacher = Teacher(channels, classes)
    taught = run("teacher", teacher, make_loss(teacher, None, 0), TEACHER_TIME)
    record = run("binary network", model, make_loss(model, teacher, 0), 1 - TEACHER_TIME)
    return record | {"teacher": taught}


def check_against_reference(model: BinaryModel, network: Network, images: Tensor) -> None:
    """The accuracy that PyTorch measures counts only if the saved model gives the same scores."""
    given = images.permute(0, 3, 1, 2) if network.input.planar else images
    wanted = reference.scores(network, given.cpu().numpy().reshape(-1, *network.input.shape))
    if not np.array_equal(model.scores(images).cpu().numpy(), wanted):
        raise RunError("the model was saved, but its scores differ from those in PyTorch")


def load_split(
    options: argparse.Namespace, network: Network, destination: Destination, device: torch.device
) -> Split:
    hints = Hints.parse(options.data_layout, options.picture_range)
    data = [open_part(source, network, training=True, hints=hints) for source in options.data]
    test = [open_part(source, network, training=False, hints=hints) for source in options.test]
    destination.spare(file for each in data + test for file in each.files)
    test_examples = load_examples(test) if test else None
    return split(load_examples(data), test_examples, options.validation, device)


def train_and_save(options: argparse.Namespace) -> dict[str, Any]:
    architecture = load_model(options.model, random_weights=True)
    if architecture.score_count < 2:
        raise ModelError("training needs a score for each class; give the last layer 2 or more")
    output = options.output or options.model
    destination = Destination(output, options.model, options.data + options.test, options.overwrite)
    if options.shift is None:  # shifting would mix up a row's features
        options.shift = 1 if takes_pictures(architecture) else 0
    torch.manual_seed(options.seed)
    model, device = BinaryModel(architecture), choose_device(options.device)
    parts = load_split(options, architecture, destination, device)

    record = train(model, parts.training, parts.validation, options)
    folder = destination.save(model.trained_network())
    settings = ("minutes", "shift", "flip", "no_cutmix", "no_teacher", "batch", "rate", "seed")
    record |= {
        "test_accuracy": None,
        "images": {name: len(getattr(parts, name)) for name in ("training", "validation", "test")},
        "seen_test_images": parts.seen_test_images,
        "data": [Path(source).name for source in options.data],
        "options": {name: getattr(options, name) for name in settings},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
    }
    write_record(folder, record)  # at once, so that an older model's never stays beside this one
    check_against_reference(model, load_model(folder), parts.training.images[:CHECKED_IMAGES])
    record["test_accuracy"] = accuracy(model, parts.test)
    write_record(folder, record)
    if folder != destination.folder:
        raise RunError(f"files in {output} changed during training, so the model is in {folder}")
    return record
