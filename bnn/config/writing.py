"""Writing a config file."""

import os
from pathlib import Path
from typing import Any

from bnn.config.settings import SHIPPED_PREFIX, Config
from bnn.errors import ConfigError
from bnn.files import DATA_NAMES, PathLike, resolved, whole_file
from bnn.profiles import device_label
from bnn.yaml_files import inline


def write_config(config: Config, path: PathLike, comment: str = "") -> None:
    """Write a config that `load_config` reads back, replacing any file at `path`."""
    if config.model_dir is None:
        raise ConfigError("a config needs a model folder; save the network with save_model first")
    home = resolved(path).parent

    def relative(target: PathLike) -> str:
        return Path(os.path.relpath(resolved(target), home)).as_posix()

    keys: dict[str, Any] = {"model": relative(config.model_dir), "data": config.data}
    if config.model_dir.is_relative_to(Path(__file__).resolve().parents[1]):
        keys["model"] = SHIPPED_PREFIX + config.model_dir.name
    if config.data and config.data.lower() not in DATA_NAMES:
        keys["data"] = f"./{relative(config.data)}".replace("./../", "../", 1)
    keys |= {"batch": config.batch, "threads": config.threads}
    keys["precision"] = None if config.precision == "fp32" else config.precision
    lines = [f"# {line}".rstrip() for line in comment.splitlines()]
    lines += [f"{key}: {inline(value)}" for key, value in keys.items() if value is not None]
    lines.append("layers:")
    for layer, placement in zip(config.network.layers, config.placements, strict=True):
        entry: dict[str, Any] = {"name": layer.name, "type": layer.type}
        entry |= {"device": device_label(placement.device), "profile": placement.profile}
        if placement.kernel != "auto":
            entry["kernel"] = placement.kernel
        if not placement.fuse:
            entry["fuse"] = False
        lines.append(f"  - {inline(entry)}")
    with whole_file(path) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
