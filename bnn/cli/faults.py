"""The faults command."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bnn.cli import options
from bnn.errors import ConfigError, DataError

if TYPE_CHECKING:
    import numpy as np

    from bnn.batches import Batch
    from bnn.data import DataSet
    from bnn.scheduler.net import Net

_KEPT_BYTES = 1 << 30  # a larger data set is read again for each pass

Advance = Callable[[int], object]


def faults(
    net: options.NetArgument,
    weights: Annotated[
        str | None,
        Option(metavar="RATES", help="How likely a weight is to flip, such as 0,0.001,1%,10%."),
    ] = None,
    activations: Annotated[
        str | None,
        Option(metavar="RATES", help="The same for steps' bits. With both, every pair is tried."),
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="NAME,...", help="Flip bits only in these layers.")
    ] = None,
    repeats: Annotated[
        int, Option(metavar="N", min=1, max=100_000, help="Passes for each rate, with other flips.")
    ] = 5,
    seed: Annotated[int, Option(metavar="N", min=0, help="Chooses the flips.")] = 0,
    output: Annotated[
        Path | None, options.output_option("DIR", "Write faults.csv, JSON and a plot here.")
    ] = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace files there that this command didn't write.")
    ] = False,
    data: options.DataOption = None,
    labels: options.LabelsOption = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    limit: options.LimitOption = None,
    batch: options.BatchOption = None,
    device: options.DeviceOption = None,
    profile: options.ProfileOption = None,
    kernel: options.KernelOption = None,
    threads: options.ThreadsOption = None,
    precision: options.PrecisionOption = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure accuracy while weight or activation bits flip at random."""
    from dataclasses import replace

    from bnn.api import load, on_this_machine
    from bnn.cli.images import open_images
    from bnn.config import load_config, override
    from bnn.data import Hints
    from bnn.report.faults import faults_json, faults_outputs, faults_text, write_faults
    from bnn.report.output import json_text, print_text, progress_bar
    from bnn.report.paths import guard_outputs, net_files, spare_inputs
    from bnn.scheduler.faults import FaultyNet, exposed_layers

    if weights is None and activations is None:
        raise ConfigError("say what flips: give --weights or --activations, such as 0,0.01,0.1")
    rates = parse_rates("--weights", weights), parse_rates("--activations", activations)
    names = None if layers is None else [x for x in map(str.strip, layers.split(",")) if x]
    config = override(load_config(net), device, profile, kernel, threads, batch, True, precision)
    network = config.network
    if not network.gives_scores:
        raise DataError(f"accuracy needs classes, but the model gives {network.outputs_text}")
    if data is None and config.data is None:
        raise DataError(f"{net} names no {network.noun}s to classify; give some with --data")
    exposed = exposed_layers(network, weights is not None, activations is not None, names)
    config = on_this_machine(config, fall_back=device is None)
    outputs = faults_outputs(output) if output else []
    guard_outputs(outputs, net_files(config, data, labels), overwrite)
    images = open_images(config, data, Hints.parse(data_layout, picture_range), limit, labels)
    spare_inputs(outputs, images.files)
    points = list(product(*rates))
    total = len(images) * (1 + repeats * sum(map(any, points)))
    rows = []
    with (
        load(replace(config, network=images.network), kernel=kernel) as loaded,
        progress_bar(total, f"{network.noun}s") as advance,
    ):
        passes = _Passes(loaded, images, advance)
        for point, repeat in product(points, range(repeats)):
            started, classes = time.perf_counter(), passes.clean
            if any(point):
                with FaultyNet(loaded, *point, names, seed, repeat) as faulty:
                    classes = passes.classes(faulty.predict)
            row = {"weight_rate": point[0], "activation_rate": point[1], "repeat": repeat}
            seconds = round(time.perf_counter() - started, 4)
            rows.append(row | passes.judged(classes) | {"seconds": seconds})
    about = {"net": net, "clean_accuracy": passes.judged(passes.clean)["accuracy"], "seed": seed}
    about |= {"data": images.title, "images": len(images), "repeats": repeats}
    result = faults_json(about, loaded, *exposed, rows)
    if output:
        write_faults(output, result, network.noun)
    print_text(json_text(result) if as_json else faults_text(result, network.noun))


def parse_rates(option: str, text: str | None) -> list[float]:
    """Each once, from the lowest up. An option that is left out flips nothing."""
    from decimal import Decimal

    from bnn.yaml_files import brief

    if text is None:
        return [0.0]
    try:
        # As decimals, so that 0.7% is the very float that 0.007 is.
        words = text.replace(",", " ").split()
        rates = [float(Decimal(x.removesuffix("%")) / 100 ** x.endswith("%")) for x in words]
        # 0,01 is a hundredth with a decimal comma, and must not pass as 0 and 1.
        is_clear = not any(word[0] == "0" and word[1:2].isdigit() for word in words)
    except ArithmeticError:
        rates, is_clear = [math.nan], False
    if not (rates and is_clear and all(0 <= rate <= 1 for rate in rates)):
        raise ConfigError(
            f"{option} takes rates from 0 to 1, such as 0,1e-3,0.01 or 1%,5%, not {brief(text)}"
        )
    return sorted({abs(rate) for rate in rates})


class _Passes:
    """Passes over a data set. The first has no faults, and keeps the images if they are few."""

    def __init__(self, net: "Net", images: "DataSet", advance: Advance) -> None:
        self._images, self._batch, self._advance = images, net.batch_limit, advance
        is_small = images.head(1).nbytes * len(images) <= _KEPT_BYTES
        self._kept = list(images.chunks(self._batch)) if is_small else None
        self.clean = self.classes(lambda chunk, first: net.predict(chunk))

    def classes(self, predict: Callable[["Batch", int], Any]) -> "np.ndarray":
        import numpy as np

        found, done = np.empty(len(self._images), np.intp), 0
        chunks: Iterable[Batch] = self._kept or self._images.chunks(self._batch)
        for chunk in chunks:
            found[done : done + len(chunk)] = self._images.network.best_classes(
                predict(chunk, done)
            )
            done += len(chunk)
            self._advance(len(chunk))
        return found

    def judged(self, classes: "np.ndarray") -> dict[str, float | None]:
        labels = self._images.labels
        return {
            "accuracy": None if labels is None else float((classes == labels).mean()),
            "agreement": float((classes == self.clean).mean()),
        }
