"""The train command."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from bnn.cli import options
from bnn.files import expanded, require


class TrainCommand(TyperCommand):
    """After MODEL, --data and --test each take several values, so that `--data *.npz` works."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread = args[:2]
        for word in args[2:]:
            is_further = spread[-2] in ("--data", "--test") and not word.startswith("-")
            spread += [spread[-2], word] if is_further and args[0][:1] != "-" else [word]
        return super().parse_args(ctx, spread)


def train(
    model: Annotated[Path, Argument(metavar="MODEL", help="A folder that holds model.yaml.")],
    data: Annotated[
        list[str],
        Option(
            metavar="NAME|PATH...",
            help="Labelled images: files, folders, fashion-mnist, cifar10 or mnist.",
        ),
    ],
    test: Annotated[
        list[str] | None,
        Option(metavar="NAME|PATH...", help="Images to score once, after the model is saved."),
    ] = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    output: Annotated[
        Path | None, options.output_option("DIR", "The folder to write. By default, MODEL.")
    ] = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace a model and a record that are in the folder.")
    ] = False,
    epochs: Annotated[
        float | None,
        Option(metavar="N", help="Passes over the data. By default 100, or 2 minutes of a CPU."),
    ] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Train by the clock.")] = None,
    validation: Annotated[
        float, Option(metavar="SHARE", help="The share of the images to hold out.")
    ] = 0.02,
    shift: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Move images up to N pixels. By default 1 in long runs."),
    ] = None,
    flip: Annotated[
        bool, Option("--flip", help="Mirror images too; wrong for digits and letters.")
    ] = False,
    cutmix: Annotated[
        bool | None, Option(help="Paste patches of other images. By default, in long runs.")
    ] = None,
    teacher: Annotated[
        bool | None, Option(help="Learn from a float network. By default, in long runs on a GPU.")
    ] = None,
    batch: Annotated[
        int | None,
        Option(metavar="N", min=2, help="Images for each step. By default 64, or 256 on a GPU."),
    ] = None,
    rate: Annotated[float, Option(metavar="R", help="The peak learning rate.")] = 0.004,
    seed: Annotated[
        int,
        Option(metavar="N", min=0, max=2**32 - 1, help="For all that is random."),
    ] = 0,
    device: Annotated[
        str | None, Option(metavar="D", help="cpu, gpu or gpu:K. By default a GPU, if any.")
    ] = None,
    threads: options.ThreadsOption = None,
    compiled: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Use torch.compile. By default, on a GPU."),
    ] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Train the binary network that a model folder describes."""
    from bnn.data import Hints
    from bnn.report.output import json_text, print_text
    from bnn.report.trainings import training_text
    from bnn.training.options import Options

    asked = Options(
        model=expanded(model),
        data=data,
        test=test or [],
        hints=Hints.parse(data_layout, picture_range),
        output=output or expanded(model),
        overwrite=overwrite,
        epochs=epochs,
        minutes=minutes,
        validation=validation,
        shift=shift,
        flip=flip,
        cutmix=cutmix,
        teacher=teacher,
        batch=batch,
        rate=rate,
        seed=seed,
        device=device,
        threads=threads,
        compiled=compiled,
    )
    require("torch", "train")
    from bnn.training.recipe import train_and_save

    record = train_and_save(asked, lambda line: print(line, file=sys.stderr, flush=True))
    record["output"] = str(asked.output)
    print_text(json_text(record) if as_json else training_text(record))
