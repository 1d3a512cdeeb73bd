"""From PyTorch and back. The modules here import it, so they load only when they are used."""

from typing import TYPE_CHECKING, Any

from bnn.api import load
from bnn.config import Config, load_config
from bnn.files import PathLike, require
from bnn.network import AxisOrder, Network, PixelScale
from bnn.scheduler.net import Net

if TYPE_CHECKING:
    from torch import nn

    from bnn.onnx.builder import Side


def from_torch(
    module: "nn.Module",
    example: Any,
    *,
    pixels: PixelScale | None = None,
    layout: AxisOrder | None = None,
    sign_zero: "Side | None" = None,
    uint8: bool = False,
) -> Network:
    """Convert a module as it is in evaluation mode, and check the result against the module.

    `example` is a batch that the module takes: a tensor, a tuple of them, or a dict by the names
    of its parameters. The options are those of `bnn.onnx.import_model`.
    """
    require("torch", "torch")
    require("onnx", "torch")
    from bnn.pytorch.importer import import_module

    return import_module(module, example, pixels, layout, sign_zero, uint8)


def to_torch(net: Net | Network | Config | PathLike, *, kernels: bool = True) -> "nn.Module":
    """A loaded net, or anything that `bnn.load` takes, as a module that maps tensors to tensors.

    It runs on bnn's kernels. Without `kernels`, it is made of PyTorch's own operations.
    """
    require("torch", "torch")
    from bnn.pytorch.modules import NetModule, NetworkModule

    if kernels:
        return NetModule(net if isinstance(net, Net) else load(net))
    if isinstance(net, Network):
        return NetworkModule(net)
    return NetworkModule((net if isinstance(net, Net | Config) else load_config(net)).network)
