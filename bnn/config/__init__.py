"""Configs: a model, and the place where each of its layers runs."""

from bnn.config.overriding import override
from bnn.config.reading import load_config, shipped_configs
from bnn.config.settings import MAX_BATCH, Config
from bnn.config.writing import write_config
from bnn.files import DATA_NAMES

__all__ = [
    "DATA_NAMES",
    "MAX_BATCH",
    "Config",
    "load_config",
    "override",
    "shipped_configs",
    "write_config",
]
