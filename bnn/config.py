"""Configs: a model, and the place where each of its layers runs."""

import operator
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from bnn.errors import BnnError, ConfigError, notices
from bnn.files import PathLike, expanded, shipped_dir, whole_file
from bnn.layers import LAYER_TYPES, Layer
from bnn.model_files import DESCRIPTION, WEIGHTS, load_model
from bnn.network import Network
from bnn.profiles import (
    CPU,
    KERNELS,
    PRECISIONS,
    Placement,
    device_label,
    parse_device,
    parse_profile,
)
from bnn.yaml_files import Document, Schema, brief, choose, inline, one_of, parsed_by, suggest

MAX_BATCH = 1 << 24
MAX_THREADS = 1024
DATA_NAMES = ("fashion-mnist", "fashion-mnist-sample", "cifar10", "random")
SHIPPED_PREFIX = "shipped:"  # `model: shipped:fashion` holds wherever the package is installed


@dataclass(frozen=True)
class Config:
    """`data` is a data set's name or a path; `data_origin` is the file and line that gave it.

    `placed` is false until a config or an option has chosen the devices. `gpu_origins` has the
    file and line that first asks for each GPU.
    """

    network: Network
    placements: tuple[Placement, ...]
    data: str | None = None
    batch: int | None = None
    threads: int | None = None
    precision: str = "fp32"
    model_dir: Path | None = None
    data_origin: str = field(default="", compare=False)
    placed: bool = True
    gpu_origins: dict[str, str] = field(default_factory=dict, compare=False)

    @staticmethod
    def on_cpu(network: Network, model_dir: Path | None = None) -> "Config":
        """The config of a model that comes without one."""
        placements = (Placement(),) * len(network.layers)
        return Config(network, placements, model_dir=model_dir, placed=False)


class _PlacementKeys(Schema):
    device: Annotated[str, parsed_by(parse_device)] | None = None
    profile: Annotated[str, parsed_by(parse_profile)] | None = None
    kernel: Annotated[str, one_of("kernel", KERNELS)] | None = None
    fuse: bool | None = None


class _EntryKeys(_PlacementKeys):
    type: Annotated[str, one_of("layer type", LAYER_TYPES)] | None = None
    name: str | None = None


_PathText = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class _ConfigKeys(Schema):
    model: _PathText
    data: _PathText | None = None
    default: Any = None
    layers: list[Any] | None = None
    batch: Annotated[int, Field(ge=1, le=MAX_BATCH)] | None = None
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] | None = None
    precision: Annotated[str, one_of("precision", PRECISIONS)] = "fp32"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((shipped_dir() / "configs").glob("*.yaml"))}


def load_config(net: PathLike, random_weights: bool = False) -> Config:
    """Read a config, a model folder (which places nothing), or the shipped config of this name."""
    path = expanded(net)
    shipped = shipped_configs()
    if path.name in (DESCRIPTION, WEIGHTS) and _is_file(path):
        path = path.parent
    if _is_file(path / DESCRIPTION):
        config = Config.on_cpu(load_model(path, random_weights), path.resolve())
        return replace(config, data=_usual_data(path.resolve()), data_origin=str(path))
    if not _is_file(path) and str(net).lower() in shipped:
        path = shipped[str(net).lower()]
    if os.path.isdir(path):  # noqa: PTH112
        raise ConfigError(f"{path} has no {DESCRIPTION}; give a model's folder or a config")
    if not os.path.exists(path):  # noqa: PTH110
        raise ConfigError(
            f"{net}: no such config or model folder; for a shipped config, "
            f"{suggest(path.stem, shipped)}"
        )
    if ".onnx" in (suffix.lower() for suffix in path.suffixes):
        raise ConfigError(f"{path} is ONNX; first run: bnn import {path} --output DIR")
    return _read_config(Document(path, ConfigError), random_weights)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (pathlib's raises for a name that is too long)


def _read_config(document: Document, random_weights: bool) -> Config:
    if "model" not in document.data and {"version", "input"} <= document.data.keys():
        raise document.error((), f"this describes a model; name it {DESCRIPTION}, in a folder")
    if stray := next((key for key in document.data if key in _PlacementKeys.model_fields), None):
        raise document.error((stray,), f"{stray} belongs under `default:`, or in a layer's entry")
    keys = document.parse(_ConfigKeys)
    default = document.parse(_PlacementKeys, "default")
    entries = [document.parse(_EntryKeys, "layers", i) for i in range(len(keys.layers or ()))]
    home = Path(os.path.realpath(document.path)).parent
    if keys.model.lower().startswith(SHIPPED_PREFIX):
        models = shipped_dir() / "models"
        names = sorted(path.parent.name for path in models.glob(f"*/{DESCRIPTION}"))
        with document.blame("model"):
            model_dir = models / choose("shipped model", keys.model[len(SHIPPED_PREFIX) :], names)
    else:
        model_dir = _beside(home, keys.model)
    model_dir = model_dir.parent if model_dir.name == DESCRIPTION else model_dir
    if not _is_file(model_dir / DESCRIPTION):
        raise document.error(
            ("model",),
            f"there is no {model_dir / DESCRIPTION}; give a model's folder, relative to this file",
        )
    network = load_model(model_dir, random_weights)
    if keys.layers is None:
        with document.blame("default"):
            placements = [_placement(_EntryKeys(), default)] * len(network.layers)
    else:
        placements = []
        for index, (entry, layer) in enumerate(zip(entries, network.layers, strict=False)):
            with document.blame("layers", index):
                _check_match(entry, layer, index)
                placements.append(_placement(entry, default))
        _check_count(document, len(entries), network)
    gpu_origins: dict[str, str] = {}
    for index, placement in enumerate(placements):
        own = ("layers", index) if entries and entries[index].device else ("default",)
        if placement.on_gpu:
            gpu_origins.setdefault(placement.device, document.where((*own, "device")))
    if idle := [
        i for i, each in enumerate(placements) if each.kernel != "auto" and not each.on_gpu
    ]:
        where = document.where(("layers", idle[0], "kernel"))
        notices.warning("%s: kernel has no effect, as that layer is on the CPU.", where)
    data = keys.data or _usual_data(model_dir)
    if data:
        data = data.lower() if data.lower() in DATA_NAMES else str(_beside(home, data))
    return Config(
        network,
        tuple(placements),
        data,
        keys.batch,
        keys.threads,
        keys.precision,
        model_dir,
        document.where(("data",)),
        gpu_origins=gpu_origins,
    )


def _usual_data(model_dir: Path) -> str | None:
    """The data set that a shipped model is for. Other models don't say."""
    config = shipped_configs().get(f"{model_dir.name}_cpu")
    if config and model_dir.parent == shipped_dir() / "models":
        return str(Document(config, ConfigError).data["data"])
    return None


def _beside(home: Path, text: str) -> Path:
    """A path that a config gives. Windows' separators mean the same everywhere."""
    return Path(os.path.realpath(home / expanded(text.replace("\\", "/"))))


def _check_match(entry: _EntryKeys, layer: Layer, index: int) -> None:
    for key, given, wanted in (("type", entry.type, layer.type), ("name", entry.name, layer.name)):
        if given is not None and given.lower() != wanted.lower():
            raise ConfigError(
                f"entry {index + 1} has {key} {brief(given)}, but the model's layer {index + 1} is "
                f"{layer.name} ({layer.type}); list the layers in order, as `bnn info MODEL` does"
            )


def _check_count(document: Document, count: int, network: Network) -> None:
    wanted = len(network.layers)
    if count != wanted:
        mend = "remove this one and those after it"
        if count < wanted:
            mend = f"next comes {network.layers[count].name} ({network.layers[count].type})"
        raise document.error(
            ("layers", min(count - 1, wanted)),
            f"layers has {count} entries, but the model has {wanted} layers; {mend}",
        )


def _placement(entry: _EntryKeys, default: _PlacementKeys) -> Placement:
    device = entry.device or default.device or CPU
    return Placement(
        device,
        entry.profile or default.profile or "XYZ",
        entry.kernel or (device != CPU and default.kernel) or "auto",
        next((fuse for fuse in (entry.fuse, default.fuse) if fuse is not None), True),
    )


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
    try:
        kernel = None if kernel is None else choose("kernel", kernel, KERNELS)
        precision = None if precision is None else choose("precision", precision, PRECISIONS)
    except BnnError as error:
        raise ConfigError(str(error)) from None
    if kernel and profile:
        Placement(profile=profile, kernel=kernel)  # refuses a pair that no device could run
    any_on_gpu = any((device or old.device) != CPU for old in config.placements)

    def moved(layer: Layer, old: Placement) -> Placement:
        on_gpu = (device or old.device) != CPU
        try:
            return Placement(
                device or old.device,
                profile if profile and (on_gpu or not any_on_gpu) else old.profile,
                kernel or old.kernel if on_gpu else "auto",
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


def write_config(config: Config, path: PathLike, comment: str = "") -> None:
    """Write a config that `load_config` reads back, replacing any file at `path`."""
    if config.model_dir is None:
        raise ConfigError("a config needs a model folder; save the network with save_model first")
    home = Path(os.path.realpath(path)).parent

    def relative(target: PathLike) -> str:
        return Path(os.path.relpath(os.path.realpath(target), home)).as_posix()

    keys: dict[str, Any] = {"model": relative(config.model_dir), "data": config.data}
    if config.model_dir.is_relative_to(Path(__file__).resolve().parent):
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
