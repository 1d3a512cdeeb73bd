"""Binary neural networks on CPUs and GPUs, with the same result wherever each layer runs."""

from importlib import import_module
from typing import TYPE_CHECKING

from bnn.errors import BnnError, ConfigError, DataError, DeviceError, ModelError, RunError

if TYPE_CHECKING:
    from bnn.api import load as load
    from bnn.model_files import load_model as load_model
    from bnn.model_files import save_model as save_model
    from bnn.network import Input as Input
    from bnn.network import Network as Network
    from bnn.network import Output as Output
    from bnn.network import PixelScale as PixelScale
    from bnn.pytorch import from_torch as from_torch
    from bnn.pytorch import to_torch as to_torch
    from bnn.scheduler.faults import FaultyNet as FaultyNet
    from bnn.scheduler.net import Net as Net
    from bnn.scheduler.warming import warm as warm
    from bnn.verification import verify as verify

# Imported on first use, so that `bnn --help` never waits for NumPy.
_HOMES = {
    "FaultyNet": "scheduler.faults",
    "Input": "network",
    "Net": "scheduler.net",
    "Network": "network",
    "Output": "network",
    "PixelScale": "network",
    "from_torch": "pytorch",
    "load": "api",
    "load_model": "model_files",
    "save_model": "model_files",
    "to_torch": "pytorch",
    "verify": "verification",
    "warm": "scheduler.warming",
}
__all__ = ["BnnError", "ConfigError", "DataError", "DeviceError", "ModelError", "RunError", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'bnn' has no attribute {name!r}")
    return getattr(import_module(f"bnn.{_HOMES[name]}"), name)
