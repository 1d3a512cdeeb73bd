"""Train the binary network that a model folder's model.yaml describes.

    python scripts/train.py my-model --data fashion-mnist --test fashion-mnist --flip --minutes 2

docs/training.md explains the recipe.
"""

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
from training.binary import BinaryModel
from training.examples import TORCHVISION_SETS, Augmentation, Examples, load_examples
from training.loop import Loss, Schedule, accuracy, fit
from training.teacher import Teacher

from bnn import reference
from bnn.errors import BnnError, DataError, DeviceError, ModelError, RunError
from bnn.files import whole_file
from bnn.model_files import DESCRIPTION, WEIGHTS, load_model, save_model
from bnn.network import Network

TEACHER_TIME = 0.12  # of the whole schedule
TEACHER_SAY = 0.75  # its part in each target; the labels have the rest
TEACHER_TEMPERATURE = 2.0
LABEL_SMOOTHING = 0.1  # stands in where there is no teacher
CHECKED_IMAGES = 16


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    sources = f"labelled files or folders, or one of {', '.join(TORCHVISION_SETS)}"
    add("model", type=Path, help="a folder that holds model.yaml")
    add("--data", nargs="+", required=True, help=f"training images: {sources}")
    add("--test", nargs="+", help="test images, scored once, after the model is saved")
    add("--output", type=Path, help="the folder to write (default: the model's own)")
    add("--overwrite", action="store_true", help="replace weights that are already there")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=positive, default=100, help="passes over the data (default: 100)")
    length("--minutes", type=positive, help="train by the clock instead, compile time apart")
    add("--validation", type=float, default=0.02, help="the share held out (default: 0.02)")
    add("--shift", type=int, default=1, help="move images by up to this many pixels (default: 1)")
    add("--flip", action="store_true", help="mirror images too; wrong for digits and letters")
    add("--no-cutmix", action="store_true", help="never paste one image's patch on another")
    add("--no-teacher", action="store_true", help="learn from the labels alone")
    add("--batch", type=int, default=256, help="images for each step (default: 256)")
    add("--rate", type=positive, default=0.004, help="the peak learning rate (default: 0.004)")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda[:K]")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: only on a GPU")
    options = parser.parse_args(arguments)
    if not 0 <= options.validation < 1 or options.batch < 2 or options.shift < 0:
        parser.error("--validation must be in 0..1, --batch at least 2, and --shift at least 0")
    return options


def choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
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


def main(arguments: list[str] | None = None) -> int:
    try:
        print(json.dumps(train_and_save(parse_options(arguments)), indent=2))
    except (BnnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError | OSError) else 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
