"""The export command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bnn.cli import options
from bnn.errors import BnnError
from bnn.files import require


def export_command(
    net: options.NetArgument,
    output: Annotated[Path, options.output_option("FILE.onnx", "The file to write.")],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
    random_weights: options.RandomWeightsFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Write a network as standard ONNX that gives the same scores."""
    require("onnx", "onnx")
    from bnn.config import load_config
    from bnn.onnx.exporter import export_model
    from bnn.onnx.files import write_model
    from bnn.report.imports import export_json, export_text
    from bnn.report.output import print_json, print_text

    if output.is_file() and output.stat().st_size and not overwrite:
        raise BnnError(f"{output} exists; choose another file, or add --overwrite")
    network = load_config(net, random_weights).network
    write_model(export_model(network), output)
    about = export_json(output, network)
    if as_json:
        print_json(about)
    else:
        print_text(export_text(about))
