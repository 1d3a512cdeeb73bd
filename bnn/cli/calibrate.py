"""The calibrate command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bnn.cli import options
from bnn.errors import DataError
from bnn.files import expanded

_TEST_PART = re.compile(r"(?<![a-z])(test|testing|t10k)(?![a-z])", re.IGNORECASE)


def calibrate(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model folder.")],
    data: Annotated[
        str,
        Option(metavar="PATH", help="Labelled images: neither trained on, nor the test set."),
    ],
    labels: options.LabelsOption = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    device: options.DeviceOption = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Fit the temperature that makes a model's probabilities honest, and record it."""
    import numpy as np

    from bnn.api import load
    from bnn.classifying import check_classifier
    from bnn.data import NAMES, Hints, open_data
    from bnn.model_files import DESCRIPTION, load_model, save_model
    from bnn.probabilities import calibration_error, fit_temperature, logits, probabilities
    from bnn.report.output import facts, json_text, print_text, progress_bar
    from bnn.report.paths import ANY_FILE, Output, guard_outputs

    folder = expanded(model)
    network = load_model(folder)
    check_classifier(network)
    guard_outputs([Output(folder / DESCRIPTION, ANY_FILE)], (), overwrite=False)
    fix = "give labelled images that were held out from training"
    if data.lower() in NAMES:
        raise DataError(f"{data} is for testing, so nothing may be fitted on it; {fix}")
    images = open_data(data, network, labels=labels, hints=Hints.parse(data_layout, picture_range))
    if any(_TEST_PART.search(path.name) for path in (Path(images.title), *images.files)):
        raise DataError(f"{images.title} is a test set, by its name; {fix}")
    if (truth := images.labels) is None:
        raise DataError(f"{images.title} has no labels; give them with --labels")
    pieces = []
    with load(network, device) as net, progress_bar(len(images)) as advance:
        for chunk in images.chunks():
            pieces.append(net.predict(chunk))
            advance(len(chunk))
    scores = np.concatenate(pieces)
    fitted = replace(network, temperature=fit_temperature(network, scores, truth))
    save_model(fitted, folder, overwrite=True)
    values = logits(network, scores)
    before, after = (calibration_error(probabilities(x, values), truth) for x in (network, fitted))
    accuracy = float(np.mean(values.argmax(axis=1) == truth))
    about = {"temperature": fitted.temperature, "images": len(images), "accuracy": accuracy}
    rows = [
        ("images", f"{len(images):,}, of which {accuracy:.2%} are classified rightly"),
        ("temperature", f"{fitted.temperature}, now in {folder / DESCRIPTION}"),
        ("calibration error", f"{after:.2%} on these images, from {before:.2%}"),
    ]
    errors = {"calibration_error": after, "calibration_error_before": before}
    print_text(json_text(about | errors) if as_json else facts(rows))
