"""The sweep command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bnn.cli import options, studies
from bnn.errors import BnnError, notices
from bnn.report.output import print_json, print_text

if TYPE_CHECKING:
    from bnn.tuning.sweep import Sweep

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
    budget: Annotated[
        float, Option(metavar="MS", help="Time a slower layer on fewer images, and scale.")
    ] = 50.0,
    device: studies.DeviceOption = None,
    threads: options.ThreadsOption = None,
    precision: options.PrecisionOption = None,
    data: studies.DataOption = "random",
    fresh: studies.FreshFlag = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Time every layer on the CPU and under every profile."""
    from bnn.config import load_config, override
    from bnn.report.paths import check_output_path
    from bnn.report.sweeps import sweep_json, sweep_text
    from bnn.tuning import sweep as sweeping

    studies.check_positive("--budget", budget)
    config = override(load_config(net, random_weights), threads=threads, precision=precision)
    batches = studies.parse_batches(batch) or ([config.batch] if config.batch else _SWEPT_BATCHES)
    if output:
        check_output_path(output / "sweep.csv", [".csv"], None)
    with studies.open_study(config, device, data, fresh) as study:
        found = sweeping.sweep(study, batches, budget)
    result = studies.study_json(net, study, random_weights) | sweep_json(found)
    if output:
        _write_sweep(output, found, result, config.model_dir.name if config.model_dir else net)
    if as_json:
        print_json(result)
    else:
        print_text(sweep_text(found))
    studies.exit_if_wrong(study)


def _write_sweep(folder: Path, found: "Sweep", result: dict[str, Any], model: str) -> None:
    import json

    from bnn.files import require, whole_file
    from bnn.profiles import gpu_ordinal
    from bnn.report.sweeps import LAYER_COLUMNS, NETWORK_COLUMNS, write_csv

    write_csv(folder / "sweep.csv", LAYER_COLUMNS, result["layers"] + result["copies"])
    write_csv(folder / "networks.csv", NETWORK_COLUMNS, result["networks"])
    with whole_file(folder / "sweep.json") as draft:
        draft.write_text(json.dumps(result, indent=1) + "\n")
    try:
        require("matplotlib", "plot")
    except BnnError as error:
        notices.warning("There are no pictures, as %s", error)
        return
    from bnn.report.sweep_plots import write_plots
    from bnn.values import counted

    hardware, threads = result["hardware"], result["threads"]
    machine = counted(threads, "CPU thread")
    if found.gpu:
        machine = f"{hardware['gpus'][gpu_ordinal(found.gpu)]['name']} and {machine}"
    write_plots(folder, found, f"{model} on {machine}")
