"""The verify command."""

from typing import Annotated

import typer

from bnn.cli import options

_DEFAULT_IMAGES = 256  # the reference takes about a minute for a thousand CIFAR-10 images


def verify(
    net: options.NetArgument,
    device: options.DeviceOption = None,
    data: options.DataOption = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help=f"Check only the first N images. By default: all of --data, or {_DEFAULT_IMAGES}.",
        ),
    ] = None,
    profile: options.ProfileOption = None,
    kernel: options.KernelOption = None,
    threads: options.ThreadsOption = None,
    batch: options.BatchOption = None,
    precision: options.PrecisionOption = None,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Compare every layer, unfused and fused, with the NumPy reference."""
    from dataclasses import replace

    from bnn import verification
    from bnn.api import load, on_this_machine
    from bnn.cli.images import open_images
    from bnn.config import DATA_NAMES, load_config, override
    from bnn.data import Hints
    from bnn.errors import DataError, notices
    from bnn.report.output import json_text, print_text, progress_bar
    from bnn.report.verdicts import verdict_json, verdict_text

    config = load_config(net, random_weights)
    config = override(config, device, profile, kernel, threads, batch, precision=precision)
    config = on_this_machine(config, fall_back=False)
    if limit is None and (data or "random").lower() == "random":
        limit = _DEFAULT_IMAGES
    hints = Hints.parse(data_layout, picture_range)
    try:
        images = open_images(config, data, hints, limit)
    except DataError as error:
        if data is not None or config.data not in DATA_NAMES:
            raise
        notices.warning("%s\nChecking random images instead.", error)
        images = open_images(config, "random", hints, limit)
    done, unit = 0, f"{config.network.noun}s"
    config = replace(config, network=images.network)
    with load(config, kernel=kernel) as loaded, progress_bar(len(images), unit) as advance:
        for chunk in images.chunks():
            verdict = verification.verify(loaded, chunk, advance)
            if found := verdict.mismatch:
                verdict = replace(verdict, mismatch=replace(found, image=done + found.image))
                break
            done += len(chunk)
    verdict = replace(verdict, images=len(images))
    about = verdict_json(net, images.title, loaded, verdict) | {"random_weights": random_weights}
    text = verdict_text(about, loaded, verdict, images.is_random)
    print_text(json_text(about) if as_json else text)
    raise typer.Exit(1 if verdict.mismatch else 0)
