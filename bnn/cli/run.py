"""The run command."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from bnn.cli import options
from bnn.files import require


def run(
    net: options.NetArgument,
    batch: options.BatchOption = None,
    data: options.DataOption = None,
    labels: options.LabelsOption = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    limit: options.LimitOption = None,
    device: options.DeviceOption = None,
    profile: options.ProfileOption = None,
    kernel: options.KernelOption = None,
    threads: options.ThreadsOption = None,
    precision: options.PrecisionOption = None,
    no_fuse: Annotated[bool, Option("--no-fuse", help="Run each layer on its own.")] = False,
    random_weights: options.RandomWeightsFlag = False,
    output: Annotated[
        Path | None,
        options.output_option("PATH", "Write the outputs: .csv, .npy, .npz, .png or a folder."),
    ] = None,
    output_range: Annotated[
        str | None,
        Option(metavar="LO,HI", help="The outputs that are black and white in pictures."),
    ] = None,
    plot: Annotated[
        Path | None,
        options.output_option("FILE", "Draw a confusion matrix and sample predictions."),
    ] = None,
    trace: Annotated[
        Path | None, options.output_option("FILE", "Write one batch's timings as a Chrome trace.")
    ] = None,
    overwrite: Annotated[
        bool,
        options.overwrite_option("Let a trace or a picture replace a file that run didn't write."),
    ] = False,
    all_layers: options.AllLayersFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Run a net on images; print accuracy, speed and each layer's time."""
    started = time.perf_counter()
    from dataclasses import replace

    from bnn.api import load, on_this_machine
    from bnn.cli.images import open_images
    from bnn.cli.measuring import classify, latencies
    from bnn.config import load_config, override
    from bnn.data import Hints
    from bnn.data.hints import parse_range
    from bnn.errors import DataError
    from bnn.kernels.cores import available_cores
    from bnn.report.output import json_text, print_text
    from bnn.report.paths import ANY_FILE, Output, guard_outputs, net_files, spare_inputs
    from bnn.report.pictures import Pictures, names_pictures
    from bnn.report.run_plot import PLOT_SUFFIXES, write_plot
    from bnn.report.runs import run_json, run_text
    from bnn.report.scores import suffixes_for, write_scores
    from bnn.report.trace import trace_output, write_trace

    config = load_config(net, random_weights)
    config = override(config, device, profile, kernel, threads, batch, not no_fuse, precision)
    if (output or plot) and data is None and config.data is None:
        raise DataError(f"{net} names no {config.network.noun}s to classify; give some with --data")
    # Bad devices, data and paths are all refused before any kernel compiles.
    config = on_this_machine(config, fall_back=device is None)
    network, span = config.network, parse_range("--output-range", output_range)
    if plot and not network.gives_scores:
        raise DataError(f"--plot draws classes, but the model gives {network.outputs_text}")
    pictures = Pictures(network, span) if output and names_pictures(output, network) else None
    if span and not pictures:
        raise DataError("--output-range is for pictures: an --output that is a .png or a folder")
    outputs = [Output(output, ANY_FILE, suffixes_for(network))] if output and not pictures else []
    outputs += [Output(plot, ANY_FILE, PLOT_SUFFIXES)] if plot else []
    outputs += [trace_output(trace)] if trace else []
    guard_outputs(outputs, net_files(config, data, labels), overwrite)
    if plot:
        require("matplotlib", "plot")
    opening_since = time.perf_counter()
    images = open_images(config, data, Hints.parse(data_layout, picture_range), limit, labels)
    opening_seconds = time.perf_counter() - opening_since  # a table is read whole as it opens
    if picture_files := pictures.files(output, images) if pictures and output else []:
        outputs += picture_files
        guard_outputs(outputs, net_files(config, data, labels), overwrite)
    spare_inputs(outputs, images.files)
    if random_weights:
        images.labels = None  # so that no accuracy is printed or drawn
    config = replace(config, network=images.network)
    with load(config, kernel=kernel) as loaded:
        classified = classify(loaded, images, keep=bool(output) or network.gives_scores)
        if pictures:
            pictures.write(picture_files, classified.scores)
        elif output:
            write_scores(output, classified.scores, images)
        if plot:
            write_plot(plot, classified.scores, images)
        latencies_ms = latencies(loaded, classified.first_batch)
        timings = loaded.time_layers(classified.first_batch)
        recorded = {
            "net": net,
            "data": images.title,
            "random_weights": random_weights,
            "images": len(images),
            "accuracy": images.accuracy(classified.scores),
            "threads": loaded.threads or available_cores(),
            "precision": loaded.precision,
            "seconds": classified.seconds,
            "reading_seconds": opening_seconds + classified.reading_seconds,
            "compile_seconds": loaded.compile_seconds,
            "total_seconds": time.perf_counter() - started,
        }
    if trace:
        write_trace(trace, timings)
    about = run_json(recorded, latencies_ms, timings)
    print_text(json_text(about) if as_json else run_text(about, timings, network.noun, all_layers))
