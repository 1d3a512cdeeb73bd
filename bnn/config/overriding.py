"""The options of a command or of `bnn.load`, applied to a config."""

import operator
from dataclasses import replace
from typing import Any

from bnn.config.settings import MAX_BATCH, MAX_THREADS, Config
from bnn.errors import ConfigError
from bnn.layers import Layer
from bnn.profiles import CPU, KERNELS, PRECISIONS, Placement, parse_device, parse_profile
from bnn.yaml_files import brief, choose


def override(
    config: Config,
    device: str | None = None,
    profile: str | None = None,
    kernel: str | None = None,
    threads: int | None = None,
    batch: int | None = None,
    fuse: bool = True,
    precision: str | None = None,
) -> Config:
    """Apply the options. `device` moves every layer; `kernel` then sets the GPU's layers, and
    `profile` sets those too, or all layers where none is on a GPU."""
    device = None if device is None else parse_device(str(device))
    profile = None if profile is None else parse_profile(str(profile))
    kernel = None if kernel is None else choose("kernel", kernel, KERNELS)
    precision = None if precision is None else choose("precision", precision, PRECISIONS)
    if kernel and profile:
        Placement(profile=profile, kernel=kernel)  # refuses a pair that no device could run
    any_on_gpu = any((device or old.device) != CPU for old in config.placements)

    def moved(layer: Layer, old: Placement) -> Placement:
        on_gpu = (device or old.device) != CPU
        try:
            return Placement(
                device or old.device,
                profile if profile and (on_gpu or not any_on_gpu) else old.profile,
                (kernel or old.kernel) if on_gpu else "auto",
                old.fuse and fuse,
            )
        except ConfigError:
            kept = f"profile {old.profile}" if kernel else f"kernel {old.kernel!r}"
            raise ConfigError(
                f"kernel 'tensor' needs profile XYZ, but the config gives layer {layer.name} "
                f"{kept}; add {'--profile XYZ' if kernel else '--kernel auto'}"
            ) from None

    return replace(
        config,
        placements=tuple(map(moved, config.network.layers, config.placements)),
        threads=config.threads if threads is None else _count("threads", threads, MAX_THREADS),
        batch=config.batch if batch is None else _count("batch", batch, MAX_BATCH),
        precision=precision or config.precision,
        placed=config.placed or device is not None,
        gpu_origins={} if device else config.gpu_origins,
    )


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= most:
        raise ConfigError(f"{name} must be a whole number from 1 to {most:,}, not {brief(value)}")
    return operator.index(value)
