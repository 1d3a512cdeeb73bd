"""The export command."""

from pathlib import Path
from typing import Annotated

from bnn.cli import options
from bnn.files import require


def export_command(
    net: options.NetArgument,
    output: Annotated[Path, options.output_option("FILE.onnx", "The file to write.")],
    overwrite: Annotated[bool, options.overwrite_option("Replace the file if it exists.")] = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Write a network as standard ONNX that gives the same scores."""
    require("onnx", "onnx")
    from bnn.config import load_config
    from bnn.onnx.exporter import export_model
    from bnn.onnx.files import write_model
    from bnn.report.imports import export_json, export_text
    from bnn.report.output import json_text, print_text
    from bnn.report.paths import EMPTY_FILE, Output, guard_outputs, net_files

    config = load_config(net, random_weights)
    guard_outputs([Output(output, EMPTY_FILE)], net_files(config), overwrite)
    network = config.network
    write_model(export_model(network), output)
    about = export_json(output, network)
    print_text(json_text(about) if as_json else export_text(about))
