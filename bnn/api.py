"""`bnn.load`: from a config to a net on this machine's devices."""

import os
from dataclasses import replace

from bnn.config import Config, load_config, override
from bnn.errors import DeviceError, notices
from bnn.network import Network
from bnn.profiles import CPU, Placement
from bnn.scheduler import devices
from bnn.scheduler.net import Net


def load(
    net: str | os.PathLike[str] | Config | Network,
    device: str | None = None,
    profile: str | None = None,
    threads: int | None = None,
    batch: int | None = None,
    *,
    kernel: str | None = None,
    fuse: bool = True,
    precision: str | None = None,
    random_weights: bool = False,
    fall_back: bool = True,
) -> Net:
    """Load a config, a model folder, a shipped config by name, or a `Network`.

    The options override the config. Without a usable GPU, its layers run on the CPU with a notice,
    unless `device` asks for the GPU or `fall_back` is off.
    """
    if isinstance(net, Network):
        config = Config(net, (Placement("gpu:0"),) * len(net.layers))
    else:
        config = net if isinstance(net, Config) else load_config(net, random_weights)
    config = override(
        config,
        device=device,
        profile=profile,
        kernel=kernel,
        threads=threads,
        batch=batch,
        fuse=fuse,
        precision=precision,
    )
    placements = config.placements
    if any(each.on_gpu for each in placements) and (problem := devices.gpu_problem()):
        if device is not None or not fall_back:
            raise DeviceError(f"no usable GPU: {problem}. To run on the CPU, use --device cpu")
        notices.warning("No usable GPU, so its layers run on the CPU: %s.", problem)
        placements = tuple(replace(each, device=CPU, kernel="auto") for each in placements)
    return Net(config.network, placements, config.threads, config.batch, config.precision)
