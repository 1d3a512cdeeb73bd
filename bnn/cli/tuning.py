"""The sweep and tune commands."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from bnn.cli import options
from bnn.errors import BnnError, ConfigError, notices
from bnn.report.output import print_json, print_text, progress_bar

if TYPE_CHECKING:
    from bnn.config import Config
    from bnn.tuning.study import Study
    from bnn.tuning.sweep import Sweep

_SWEPT_BATCHES = [1, 64, 1024]
_MOST_BATCHES = 64
_OBJECTIVES = ("latency", "throughput")

BatchesOption = Annotated[
    str | None, Option("--batch", metavar="N,...", help="Batch sizes, such as 1,64,1024.")
]
DeviceOption = Annotated[
    str | None,
    Option(
        "--device", metavar="D", help="The GPU to try beside the CPU, or cpu for the CPU alone."
    ),
]
DataOption = Annotated[
    str, Option("--data", metavar="NAME|PATH", help="The images that results are checked on.")
]
FreshFlag = Annotated[bool, Option("--fresh", help="Measure again what is already cached.")]


def sweep(
    net: options.NetArgument,
    batch: BatchesOption = None,
    output: Annotated[
        Path | None, options.output_option("DIR", "Write sweep.csv, JSON and pictures here.")
    ] = None,
    budget: Annotated[
        float, Option(metavar="MS", help="Time a slower layer on fewer images, and scale.")
    ] = 50.0,
    device: DeviceOption = None,
    threads: options.ThreadsOption = None,
    precision: options.PrecisionOption = None,
    data: DataOption = "random",
    fresh: FreshFlag = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Time every layer on the CPU and under every profile."""
    from bnn.config import load_config, override
    from bnn.data.scores import check_output_path
    from bnn.report.sweeps import sweep_json, sweep_text
    from bnn.tuning import sweep as sweeping

    _check_positive("--budget", budget)
    config = override(load_config(net, random_weights), threads=threads, precision=precision)
    batches = _batches(batch) or ([config.batch] if config.batch else _SWEPT_BATCHES)
    if output:
        check_output_path(output / "sweep.csv", [".csv"], None)
    with _study(config, device, data, fresh) as study:
        found = sweeping.sweep(study, batches, budget)
    result = _context(net, study, random_weights) | sweep_json(found)
    if output:
        _write_sweep(output, found, result, config.model_dir.name if config.model_dir else net)
    print_json(result) if as_json else print_text(sweep_text(found))
    _exit_if_wrong(study)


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


def tune(
    net: options.NetArgument,
    batch: Annotated[
        str | None,
        Option(metavar="N", help="The batch size; for throughput, a list to choose from."),
    ] = None,
    output: Annotated[
        Path | None, options.output_option("FILE.yaml", "Write the fastest placement as a config.")
    ] = None,
    objective: Annotated[
        str | None,
        Option(metavar="O", help="latency (the default), or throughput, which picks the batch."),
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="For throughput: the most that a batch may take.")
    ] = None,
    device: DeviceOption = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="CPU threads. By default, they are tuned too.")
    ] = None,
    precision: options.PrecisionOption = None,
    data: DataOption = "random",
    fresh: FreshFlag = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Find the fastest placement, and write it as a config."""
    from dataclasses import replace

    from bnn.config import load_config, override, write_config
    from bnn.data.scores import check_output_path
    from bnn.model_files import DESCRIPTION
    from bnn.report.machine import own_version
    from bnn.report.tunings import tuning_json, tuning_text, verdict
    from bnn.tuning import tuner

    config = override(load_config(net, random_weights), threads=threads, precision=precision)
    objective = _objective(objective, max_latency)
    usual = [config.batch or 1] if objective == "latency" else list(tuner.THROUGHPUT_BATCHES)
    batches = _batches(batch) or usual
    if objective == "latency" and len(batches) > 1:
        raise ConfigError(
            "latency is tuned at one --batch; for several, use --objective throughput"
        )
    if output:
        check_output_path(output, (".yaml", ".yml"), None)
        if DESCRIPTION in (output.name.lower(), output.resolve().name.lower()):
            raise ConfigError(f"{DESCRIPTION} describes a model; give the config another name")
    with _study(config, device, data, fresh) as study:
        found = tuner.tune(study, batches, max_latency)
    setup = found.chosen.winner.setup
    threads = setup.threads or config.threads
    if output:
        limit = f" within {max_latency:g} ms" if max_latency else ""
        comment = [f"Tuned for {objective}{limit} by bnn {own_version()}, on:"]
        comment += [f"  {study.hardware(each, threads)}" for each in ("cpu", study.gpu) if each]
        comment += ["Measured with --random-weights."] * random_weights
        tuned = replace(config, placements=setup.placements, batch=found.chosen.batch)
        write_config(replace(tuned, threads=threads), output, "\n".join(comment + verdict(found)))
    if as_json:
        result = _context(net, replace(study, threads=threads), random_weights)
        result |= {"objective": objective, "output": output and str(output)}
        print_json(result | tuning_json(config.network, found))
    else:
        print_text(tuning_text(config.network, found) + (f"\nWrote {output}." if output else ""))
    _exit_if_wrong(study)


def _objective(given: str | None, max_latency: float | None) -> str:
    from bnn.yaml_files import choose

    if max_latency is None:
        return choose("objective", given or "latency", _OBJECTIVES)
    _check_positive("--max-latency", max_latency)
    if choose("objective", given or "throughput", _OBJECTIVES) == "latency":
        raise ConfigError("--max-latency limits the batch that --objective throughput picks")
    return "throughput"


def _check_positive(option: str, ms: float) -> None:
    if not ms > 0:
        raise ConfigError(f"{option} must be a positive number of milliseconds, not {ms:g}")


def _batches(text: str | None) -> list[int] | None:
    from bnn.config import MAX_BATCH
    from bnn.yaml_files import brief

    if text is None:
        return None
    words = text.replace(",", " ").split()
    # No leading zeros, so that 1,024 isn't taken for 1 and 24.
    sizes = [int(word) if re.fullmatch("[1-9][0-9]{0,8}", word) else 0 for word in words]
    if not (1 <= len(sizes) <= _MOST_BATCHES and all(1 <= size <= MAX_BATCH for size in sizes)):
        raise ConfigError(
            f"--batch takes up to {_MOST_BATCHES} whole numbers from 1 to {MAX_BATCH}, "
            f"such as 1,64,1024, not {brief(text)}"
        )
    return sorted(set(sizes))


def _gpu(config: "Config", device: str | None) -> str | None:
    """The GPU that was asked for, else the config's, else the first, if there is one."""
    from bnn.api import check_gpu
    from bnn.profiles import CPU, device_label, parse_device
    from bnn.scheduler import devices

    if device is not None and (device := parse_device(device)) == CPU:
        return None
    if problem := devices.gpu_problem():
        if device:
            raise ConfigError(f"can't use {device_label(device)}: {problem}. Use --device cpu")
        notices.warning("No usable GPU, so only the CPU is measured: %s.", problem)
        return None
    gpu = device or next((each.device for each in config.placements if each.on_gpu), "gpu:0")
    devices.open_gpu(gpu) if device else check_gpu(config, gpu)
    return gpu


@contextmanager
def _study(config: "Config", device: str | None, data: str, fresh: bool) -> Iterator["Study"]:
    from bnn.data import open_data
    from bnn.tuning.cache import MeasurementCache
    from bnn.tuning.study import SAMPLE_IMAGES, Study

    samples = open_data(data, config.network, SAMPLE_IMAGES).head(SAMPLE_IMAGES)
    with ExitStack() as bar:

        def progress(stage: str, length: int) -> Callable[[], object]:
            bar.close()
            advance = bar.enter_context(progress_bar(length, stage))
            return lambda: advance(1)

        yield Study(
            config.network,
            samples.astype(config.network.input.dtype),
            _gpu(config, device),
            config.threads,
            config.precision,
            MeasurementCache(fresh),
            progress,
        )


def _context(net: str, study: "Study", random_weights: bool) -> dict[str, Any]:
    from bnn.kernels.cores import available_cores
    from bnn.report.machine import describe_machine

    return {
        "net": net,
        "random_weights": random_weights,
        "threads": study.threads or available_cores(),
        "precision": study.precision,
        "new_measurements": study.cache.added,
        "failures": [{"what": what, **vars(each)} for what, each in study.failures.items()],
        **describe_machine(gpus=study.gpu is not None),
    }


def _exit_if_wrong(study: "Study") -> None:
    if any(failure.wrong for failure in study.failures.values()):
        raise Exit(1)
