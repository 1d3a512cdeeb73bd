"""The run command."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from bnn.cli import options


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
        Path | None, options.output_option("FILE", "Write the scores, as .csv or .npy.")
    ] = None,
    plot: Annotated[
        Path | None,
        options.output_option("FILE", "Draw a confusion matrix and sample predictions."),
    ] = None,
    trace: Annotated[
        Path | None, options.output_option("FILE", "Write one batch's timings as a Chrome trace.")
    ] = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Let --trace replace a file that isn't a trace.")
    ] = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Classify images; print accuracy, speed and each layer's time."""
    started = time.perf_counter()
    from dataclasses import replace

    from bnn.api import load, on_this_machine
    from bnn.cli.images import open_images
    from bnn.cli.measuring import classify, latencies
    from bnn.config import load_config, override
    from bnn.data import Hints
    from bnn.errors import DataError
    from bnn.report.output import print_json, print_text
    from bnn.report.paths import ANY_FILE, Output, guard_outputs, net_files, spare_inputs
    from bnn.report.run_plot import check_plot_path, write_plot
    from bnn.report.runs import RunReport
    from bnn.report.scores import check_scores_path, write_scores
    from bnn.report.trace import trace_output, write_trace

    config = load_config(net, random_weights)
    config = override(config, device, profile, kernel, threads, batch, not no_fuse, precision)
    if (output or plot) and data is None and config.data is None:
        raise DataError(f"{net} names no images to classify; give some with --data")
    # Bad devices, data and paths are all refused before any kernel compiles.
    config = on_this_machine(config, fall_back=device is None)
    if output:
        check_scores_path(output)
    if plot:
        check_plot_path(plot)
    outputs = [Output(path, ANY_FILE) for path in (output, plot) if path]
    outputs += [trace_output(trace)] if trace else []
    guard_outputs(outputs, net_files(config, data, labels), overwrite)
    opening_since = time.perf_counter()
    images = open_images(config, data, Hints.parse(data_layout, picture_range), limit, labels)
    opening_seconds = time.perf_counter() - opening_since  # a table is read whole as it opens
    spare_inputs(outputs, images.files)
    if random_weights:
        images.labels = None  # so that no accuracy is printed or drawn
    config = replace(config, network=images.network)
    with load(config, kernel=kernel) as loaded:
        classified = classify(loaded, images)
        if output:
            write_scores(output, classified.scores, images)
        if plot:
            write_plot(plot, classified.scores, images)
        first = classified.first_batch
        report = RunReport(
            net=net,
            data=images.title,
            images=len(images),
            accuracy=images.accuracy(classified.scores),
            random_weights=random_weights,
            seconds=classified.seconds,
            reading_seconds=opening_seconds + classified.reading_seconds,
            latencies_ms=latencies(loaded, first),
            timings=loaded.time_layers(first),
            compile_seconds=loaded.compile_seconds,
            threads=loaded.threads,
            precision=loaded.precision,
            total_seconds=time.perf_counter() - started,
        )
    if trace:
        write_trace(trace, report.timings)
    if as_json:
        print_json(report.as_json())
    else:
        print_text(report.as_text())
