"""The tune command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bnn.cli import options, studies
from bnn.errors import ConfigError
from bnn.files import resolved
from bnn.report.output import json_text, print_text

_OBJECTIVES = ("latency", "throughput")
_TUNED_CONFIG = rb"# Tuned for [^\n]* by bnn "


def tune(
    net: options.NetArgument,
    batch: Annotated[
        str | None,
        Option(metavar="N", help="The batch size; for throughput, a list to choose from."),
    ] = None,
    output: Annotated[
        Path | None, options.output_option("FILE.yaml", "Write the fastest placement as a config.")
    ] = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace a file that tune didn't write.")
    ] = False,
    objective: Annotated[
        str | None,
        Option(metavar="O", help="latency (the default), or throughput, which picks the batch."),
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="For throughput: the most that a batch may take.")
    ] = None,
    device: studies.DeviceOption = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="CPU threads. By default, they are tuned too.")
    ] = None,
    precision: options.PrecisionOption = None,
    data: studies.DataOption = "random",
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    fresh: studies.FreshFlag = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Find the fastest placement, and write it as a config."""
    from dataclasses import replace

    from bnn.config import load_config, override, write_config
    from bnn.data import Hints
    from bnn.model_files import DESCRIPTION
    from bnn.report.machine import own_version
    from bnn.report.paths import Output
    from bnn.report.tunings import tuning_json, tuning_text, verdict
    from bnn.tuning import tuner

    config = override(load_config(net, random_weights), threads=threads, precision=precision)
    objective = _objective(objective, max_latency)
    usual = [config.batch or 1] if objective == "latency" else list(tuner.THROUGHPUT_BATCHES)
    batches = studies.parse_batches(batch) or usual
    if objective == "latency" and len(batches) > 1:
        raise ConfigError(
            "latency is tuned at one --batch; for several, use --objective throughput"
        )
    if output and DESCRIPTION in (output.name.lower(), resolved(output).name.lower()):
        raise ConfigError(f"{DESCRIPTION} describes a model; give the config another name")
    outputs = [Output(output, _TUNED_CONFIG, (".yaml", ".yml"))] if output else []
    hints = Hints.parse(data_layout, picture_range)
    with studies.open_study(config, device, data, hints, fresh, outputs, overwrite) as study:
        found = tuner.tune(study, batches, max_latency)
    setup = found.chosen.winner.setup
    threads = setup.threads or config.threads
    if output:
        limit = f" within {max_latency:g} ms" if max_latency else ""
        comment = [f"Tuned for {objective}{limit} by bnn {own_version()}, on:"]
        comment += [f"  {study.hardware(each, threads)}" for each in ("cpu", study.gpu) if each]
        comment += ["Measured with --random-weights."] * random_weights
        comment += verdict(config.network, found)
        tuned = replace(config, placements=setup.placements, batch=found.chosen.batch)
        write_config(replace(tuned, threads=threads), output, "\n".join(comment))
    if as_json:
        result = studies.study_json(net, replace(study, threads=threads), random_weights)
        result |= {"objective": objective, "output": output and str(output)}
        print_text(json_text(result | tuning_json(config.network, found)))
    else:
        print_text(tuning_text(config.network, found) + (f"\nWrote {output}." if output else ""))
    studies.exit_if_wrong(study)


def _objective(given: str | None, max_latency: float | None) -> str:
    from bnn.yaml_files import choose

    if max_latency is None:
        return choose("objective", given or "latency", _OBJECTIVES)
    studies.check_positive("--max-latency", max_latency)
    if choose("objective", given or "throughput", _OBJECTIVES) == "latency":
        raise ConfigError("--max-latency limits the batch that --objective throughput picks")
    return "throughput"
