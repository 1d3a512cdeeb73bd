"""The sweep command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bnn.cli import options, studies
from bnn.report.output import json_text, print_text

_SWEPT_BATCHES = [1, 64, 1024]

BatchesOption = Annotated[
    str | None, Option("--batch", metavar="N,...", help="Batch sizes, such as 1,64,1024.")
]


def sweep(
    net: options.NetArgument,
    batch: BatchesOption = None,
    output: Annotated[
        Path | None, options.output_option("DIR", "Write sweep.csv, JSON and pictures here.")
    ] = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace files there that no sweep wrote.")
    ] = False,
    budget: Annotated[
        float, Option(metavar="MS", help="Time a slower layer on fewer images, and scale.")
    ] = 50.0,
    device: studies.DeviceOption = None,
    threads: options.ThreadsOption = None,
    precision: options.PrecisionOption = None,
    data: studies.DataOption = "random",
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    fresh: studies.FreshFlag = False,
    random_weights: options.RandomWeightsFlag = False,
    all_layers: options.AllLayersFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Time every layer on the CPU and under every profile."""
    from bnn.config import load_config, override
    from bnn.data import Hints
    from bnn.report.sweep_files import sweep_outputs, write_sweep
    from bnn.report.sweeps import sweep_json, sweep_text
    from bnn.tuning import sweep as sweeping

    studies.check_positive("--budget", budget)
    config = override(load_config(net, random_weights), threads=threads, precision=precision)
    batches = studies.parse_batches(batch) or ([config.batch] if config.batch else _SWEPT_BATCHES)
    outputs = sweep_outputs(output) if output else []
    hints = Hints.parse(data_layout, picture_range)
    with studies.open_study(config, device, data, hints, fresh, outputs, overwrite) as study:
        found = sweeping.sweep(study, batches, budget)
    result = studies.study_json(net, study, random_weights) | sweep_json(found)
    if output:
        write_sweep(output, found, result, config.model_dir.name if config.model_dir else net)
    print_text(json_text(result) if as_json else sweep_text(found, all_layers))
    studies.exit_if_wrong(study)
