"""Finding and reading a config file, with errors that name the line."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from bnn.config.settings import MAX_BATCH, MAX_THREADS, SHIPPED_PREFIX, Config
from bnn.errors import ConfigError, notices
from bnn.files import DATA_NAMES, PathLike, expanded, resolved, shipped_dir
from bnn.layers import LAYER_TYPES, Layer
from bnn.model_files import DESCRIPTION, WEIGHTS, load_model
from bnn.network import Network
from bnn.profiles import CPU, KERNELS, PRECISIONS, Placement, parse_device, parse_profile
from bnn.yaml_files import Document, Schema, brief, choose, one_of, parsed_by, suggest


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
    if path.name in (DESCRIPTION, WEIGHTS) and path.is_file():
        path = path.parent
    if (path / DESCRIPTION).is_file():
        config = Config.on_cpu(load_model(path, random_weights), path.resolve())
        return replace(config, data=_usual_data(path.resolve()), data_origin=str(path))
    if not path.is_file() and str(net).lower() in shipped:
        path = shipped[str(net).lower()]
    if path.is_dir():
        raise ConfigError(f"{path} has no {DESCRIPTION}; give a model's folder or a config")
    if not path.exists():
        raise ConfigError(
            f"{net}: no such config or model folder; for a shipped config, "
            f"{suggest(path.stem, shipped)}"
        )
    if ".onnx" in (suffix.lower() for suffix in path.suffixes):
        raise ConfigError(f"{path} is ONNX; first run: bnn import {path} --output DIR")
    return _read_config(Document(path, ConfigError), random_weights)


def _read_config(document: Document, random_weights: bool) -> Config:
    if "model" not in document.data and {"version", "input"} <= document.data.keys():
        raise document.error((), f"this describes a model; name it {DESCRIPTION}, in a folder")
    if stray := next((key for key in document.data if key in _PlacementKeys.model_fields), None):
        raise document.error((stray,), f"{stray} belongs under `default:`, or in a layer's entry")
    keys = document.parse(_ConfigKeys)
    default = document.parse(_PlacementKeys, "default")
    entries = [document.parse(_EntryKeys, "layers", i) for i in range(len(keys.layers or ()))]
    home = resolved(document.path).parent
    if keys.model.lower().startswith(SHIPPED_PREFIX):
        models = shipped_dir() / "models"
        names = sorted(path.parent.name for path in models.glob(f"*/{DESCRIPTION}"))
        with document.blame("model"):
            model_dir = models / choose("shipped model", keys.model[len(SHIPPED_PREFIX) :], names)
    else:
        model_dir = _beside(home, keys.model)
    model_dir = model_dir.parent if model_dir.name == DESCRIPTION else model_dir
    if not (model_dir / DESCRIPTION).is_file():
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
    idle = [i for i, each in enumerate(placements) if each.kernel != "auto" and not each.on_gpu]
    if idle:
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
        path=document.path,
    )


def _usual_data(model_dir: Path) -> str | None:
    """The data set that a shipped model is for. Other models don't say."""
    config = shipped_configs().get(f"{model_dir.name}_cpu")
    if config and model_dir.parent == shipped_dir() / "models":
        return str(Document(config, ConfigError).data["data"])
    return None


def _beside(home: Path, text: str) -> Path:
    """A path that a config gives. Windows' separators mean the same everywhere."""
    return resolved(home / expanded(text.replace("\\", "/")))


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
        fix = "remove this one and those after it"
        if count < wanted:
            fix = f"next comes {network.layers[count].name} ({network.layers[count].type})"
        raise document.error(
            ("layers", min(count - 1, wanted)),
            f"layers has {count} entries, but the model has {wanted} layers; {fix}",
        )


def _placement(entry: _PlacementKeys, default: _PlacementKeys) -> Placement:
    """An entry's own keys win over the defaults. The default kernel is only for a GPU's layers."""
    keys = default.model_dump(exclude_none=True)
    if (entry.device or default.device or CPU) == CPU:
        keys.pop("kernel", None)
    return Placement(**keys | entry.model_dump(exclude_none=True, exclude={"name", "type"}))
