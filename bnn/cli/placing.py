"""Loading the net that a command runs."""

from dataclasses import replace

from bnn.api import load
from bnn.config import Config
from bnn.data import DataSet
from bnn.errors import notices
from bnn.scheduler.net import Net


def load_for(images: DataSet, config: Config, kernel: str | None) -> Net:
    """The net that takes these images. A model folder's devices are only now chosen."""
    net = load(replace(config, network=images.network), kernel=kernel)
    if not any(placement.on_gpu for placement in net.placements):
        if kernel and kernel.strip().lower() != "auto":
            notices.warning("--kernel has no effect, as every layer runs on the CPU.")
        if net.precision != "fp32":
            notices.warning("%s has no effect, as every layer runs on the CPU.", net.precision)
    return net
