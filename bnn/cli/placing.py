"""Where a command's layers run."""

from dataclasses import replace

from bnn.api import load, on_this_machine
from bnn.config import Config
from bnn.data import DataSet
from bnn.errors import DeviceError, notices
from bnn.scheduler import devices
from bnn.scheduler.net import Net


def check_gpu(config: Config, gpu: str) -> None:
    """Refuse a GPU that the machine lacks, with the config's line if that asked for it."""
    try:
        devices.open_gpu(gpu)
    except DeviceError as error:
        if gpu not in config.gpu_origins:
            raise
        raise DeviceError(f"{config.gpu_origins[gpu]}: {error}") from None


def placed_here(config: Config, fall_back: bool) -> Config:
    if config.gpu_origins and not devices.gpu_problem():
        for gpu in config.gpu_origins:
            check_gpu(config, gpu)
    return on_this_machine(config, fall_back)


def load_for(images: DataSet, config: Config, kernel: str | None) -> Net:
    """The net that takes these images. A model folder's devices are only now chosen."""
    net = load(replace(config, network=images.network), kernel=kernel)
    if not any(placement.on_gpu for placement in net.placements):
        if kernel and kernel.strip().lower() != "auto":
            notices.warning("--kernel has no effect, as every layer runs on the CPU.")
        if net.precision != "fp32":
            notices.warning("%s has no effect, as every layer runs on the CPU.", net.precision)
    return net
