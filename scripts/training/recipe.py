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
from bnn.errors import DataError, DeviceError, ModelError, RunError
from bnn.files import whole_file
from bnn.model_files import DESCRIPTION, WEIGHTS, load_model, save_model
from bnn.network import Network
from training.binary import BinaryModel
from training.examples import Augmentation, Examples, load_examples
from training.loop import Loss, Schedule, accuracy, fit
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
    _, height, width, channels = examples.images.shape
    classes = model.network.score_count
    pictures = min(height, width) >= Teacher.SMALLEST_SIDE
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


def train_and_save(options: argparse.Namespace) -> dict[str, Any]:
    output = options.output or options.model
    architecture = load_model(options.model, random_weights=True)
    in_place = output.resolve() == options.model.resolve()
    taken = [output / WEIGHTS] if in_place else [output / WEIGHTS, output / DESCRIPTION]
    if any(path.exists() for path in taken) and not options.overwrite:
        raise ModelError(f"{output} already holds a model; pass --overwrite or another --output")
    torch.manual_seed(options.seed)
    model, device = BinaryModel(architecture), choose_device(options.device)
    examples = load_examples(options.data, architecture, device, training=True)
    test = options.test and load_examples(options.test, architecture, device, training=False)
    # The split ignores --seed, so that runs can be compared.
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(examples))).to(device)
    held = round(len(examples) * options.validation)
    validation, examples = examples[order[:held]], examples[order[held:]]
    if len(examples) < 2:
        raise DataError("training needs at least two images")
    output.mkdir(parents=True, exist_ok=True)  # a folder that can't be made should fail early

    record = train(model, examples, validation, options)
    network = model.trained_network()
    save_model(network, output, overwrite=True)
    settings = ("minutes", "shift", "flip", "no_cutmix", "no_teacher", "batch", "rate", "seed")
    record |= {
        "test_accuracy": accuracy(model, test) if test else None,
        "images": {"training": len(examples), "validation": held, "test": len(test or ())},
        "data": [Path(source).name for source in options.data],
        "options": {name: getattr(options, name) for name in settings},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
    }
    with whole_file(output / "training.json") as temporary:
        temporary.write_text(json.dumps(record, indent=2) + "\n")
    check_against_reference(model, load_model(output), examples.images[:CHECKED_IMAGES])
    return record
