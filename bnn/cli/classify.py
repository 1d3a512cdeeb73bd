"""The classify command."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bnn.cli import options
from bnn.errors import DataError, notices
from bnn.files import whole_file


def classify(
    net: options.NetArgument,
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="Pictures, folders, arrays, CSV or Parquet files."),
    ],
    top: Annotated[int, Option(metavar="K", min=1, help="Classes for each image.")] = 3,
    output: Annotated[
        Path | None, options.output_option("FILE", "Write the results: .csv, .json or .parquet.")
    ] = None,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="List the pictures that can't be read, and go on.")
    ] = False,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Run on this many Ray workers.")
    ] = None,
    address: Annotated[
        str | None, Option(metavar="A", help="Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
    batch: options.BatchOption = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace a file that isn't an earlier result.")
    ] = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Say what each picture or row is, with probabilities."""
    from bnn import classifying, cluster
    from bnn.api import load
    from bnn.classifying.job import Job
    from bnn.classifying.parts import Origin, Reading, Rows
    from bnn.config import load_config, override
    from bnn.data import Hints
    from bnn.report import classes
    from bnn.report.output import print_text, progress_bar
    from bnn.report.paths import guard_outputs, net_files, spare_inputs
    from bnn.values import counted

    config = override(load_config(net), device, threads=threads, batch=batch)
    network, on_ray = config.network, workers is not None or address is not None
    classifying.check_classifier(network)
    outputs = [classes.result_file(output)] if output else []
    guard_outputs(outputs, net_files(config, *paths), overwrite)
    reading = Reading(network, Hints.parse(data_layout, picture_range), skip_bad)
    job = Job(paths, reading, (cluster if on_ray else classifying).PICTURES_IN_A_PART)
    spare_inputs(outputs, job.files)
    skipped: list[tuple[Origin, str]] = []
    count = 0

    def tallied(parts: Iterable[Rows]) -> Iterator[Rows]:
        nonlocal count
        with progress_bar(job.count) as advance:
            for rows in parts:
                count += len(rows.origins)
                skipped.extend(rows.skipped)
                advance(len(rows.origins) + len(rows.skipped))
                yield rows
        if not count:
            raise DataError(f"{', '.join(paths[:3])}: there is no image that can be read")

    with ExitStack() as stack:
        draft = stack.enter_context(whole_file(output)) if output else None
        if on_ray:
            stack.enter_context(cluster.running_ray(address, workers))
            parts = cluster.score_on_ray(config, job, workers)
        else:
            loaded = stack.enter_context(load(config, device))
            parts = classifying.score_here(job, loaded.predict)
        results = classifying.ranked(network, tallied(parts), top, set())
        shown = list(results) if as_json or not draft else []
        if draft:
            classes.write_results(draft, network, job.keys, chain(shown, results), skipped)
    if skipped:
        notices.warning("Skipped %s of %s.", f"{len(skipped):,}", f"{len(skipped) + count:,}")
    if as_json:
        print_text("".join(classes.json_pieces(network, shown, skipped)))
    elif output:
        print_text(f"Wrote {counted(count, 'row')} to {output}")
    else:
        print_text(classes.table_text(network, job.keys, shown))
