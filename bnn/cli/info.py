"""The info command."""

from typing import Annotated

import typer

from bnn.cli import options


def info(
    net: Annotated[str | None, typer.Argument(metavar="[NET]", help=options.NET_HELP)] = None,
    random_weights: options.RandomWeightsFlag = False,
    all_layers: options.AllLayersFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """List devices and versions, and a net's layers, size and work."""
    from bnn.config import load_config, shipped_configs
    from bnn.report.machine import describe_machine, machine_text
    from bnn.report.networks import network_json, network_text
    from bnn.report.output import json_text, print_text

    about = {} if net is None else network_json(net, load_config(net, random_weights))
    machine, shipped = describe_machine(), list(shipped_configs())
    if as_json:
        print_text(json_text(about | machine | {"shipped_configs": shipped}))
    else:
        rest = f"Shipped configs: {', '.join(shipped)}"
        rest = network_text(about, all_layers) if about else rest
        print_text(f"{machine_text(machine)}\n\n{rest}")
