"""Classify a folder of pictures, or Parquet files, on several Ray workers.

    python scripts/classify_with_ray.py fashion_xyz pictures/ --output scores.parquet --workers 2

Each worker reads its own share, so only scores travel. See docs/scale-out.md.
"""

import io
import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer

import bnn
from bnn.cli import options, run_script
from bnn.config import Config, load_config, override
from bnn.data import DataSet, Hints
from bnn.data.folders import is_clutter, list_pictures
from bnn.data.hints import NO_HINTS
from bnn.data.pictures import load_pictures
from bnn.data.source import in_memory
from bnn.files import require, whole_file
from bnn.kernels.cores import available_cores
from bnn.network import best_classes
from bnn.report.output import print_text, progress_bar
from bnn.report.paths import ANY_FILE, EMPTY_FILE, Output, guard_outputs, net_files

PICTURES_IN_A_PART = 256
RESULT_COLUMNS = {"scores", "prediction"}


@dataclass(frozen=True)
class Part:
    """Rows that one worker takes at a time. If the worker dies, another call redoes them all."""

    path: Path
    first_id: int
    count: int
    hints: Hints

    def read(self, network: bnn.Network) -> tuple[dict[str, Any], np.ndarray]:
        """The columns to keep, and the images."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pictures(Part):
    names: Sequence[str]

    def read(self, network: bnn.Network) -> tuple[dict[str, Any], np.ndarray]:
        files = [self.path / name for name in self.names]
        names = [name.encode(errors="backslashreplace").decode() for name in self.names]
        return {"file": names}, load_pictures(files, network, self.hints)


@dataclass(frozen=True)
class RowGroup(Part):
    index: int

    def read(self, network: bnn.Network) -> tuple[dict[str, Any], np.ndarray]:
        with _reading_parquet(self.path):
            table = _parquet_file(self.path).read_row_group(self.index)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        try:
            return columns, _images(columns.pop("image").combine_chunks(), network, self.hints)
        except bnn.DataError as error:
            raise bnn.DataError(f"{self.path}, row group {self.index}: {error}") from None


def _images(column: Any, network: bnn.Network, hints: Hints) -> np.ndarray:
    """A column of encoded pictures, of tensors, or of nested or flat lists."""
    import pyarrow as pa
    import pyarrow.compute

    if pa.types.is_struct(column.type) and "bytes" in column.type.names:
        column = pyarrow.compute.struct_field(column, "bytes")
    if column.null_count:
        raise bnn.DataError("some rows have no image; filter them out")
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return load_pictures([io.BytesIO(each) for each in column.to_pylist()], network, hints)
    shape = [len(column)]
    tensor_shape = getattr(column.type, "shape", None)
    permutation = getattr(column.type, "permutation", None)
    column = getattr(column, "storage", column)
    while hasattr(column, "value_lengths"):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise bnn.DataError("the images differ in size; resize them, or store them as PNG")
        shape, column = shape + lengths, column.flatten()
    values = column.to_numpy(zero_copy_only=False).reshape(shape[0], *(tensor_shape or shape[1:]))
    if permutation:  # the shape is that of the stored values; this orders their axes
        values = values.transpose(0, *(axis + 1 for axis in permutation))
    data = DataSet(in_memory("the column image", values), network, hints=hints)
    return data.head(len(data))


@contextmanager
def _reading_parquet(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise bnn.DataError(f"{path} can't be read as Parquet: {error}") from None


def _parquet_file(path: Path) -> Any:
    import pyarrow.parquet

    with _reading_parquet(path):
        return pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)


def _parquet_paths(folder: Path) -> Iterator[Path]:
    """Spark and Arrow start the names of unfinished and summary files with an underscore."""
    for path in sorted(folder.rglob("*.parquet")):
        names = path.relative_to(folder).parts
        if not path.is_dir() and not any(is_clutter(name) or name[0] == "_" for name in names):
            yield path


def _are_results(columns: Sequence[str]) -> bool:
    return "image" not in columns and set(columns) >= RESULT_COLUMNS


def _result_file(path: Path) -> Output:
    """Parquet keeps its columns at its end, so an earlier result isn't known by how it starts."""
    with suppress(bnn.DataError):
        if os.path.isfile(path) and _are_results(_parquet_file(path).schema_arrow.names):  # noqa: PTH113
            return Output(path, ANY_FILE, (".parquet",))
    return Output(path, EMPTY_FILE, (".parquet",))


def _image_tables(source: Path) -> Iterator[tuple[Path, Any]]:
    """Each Parquet file of images, opened. A folder may hold an earlier run's results too."""
    in_folder = source.is_dir()
    for path in _parquet_paths(source) if in_folder else [source]:
        file = _parquet_file(path)
        names = file.schema_arrow.names
        if in_folder and _are_results(names):
            continue
        if "image" not in names or RESULT_COLUMNS & set(names):
            raise bnn.DataError(
                f"{path} has the columns {', '.join(names)}; it needs one named image, "
                "and none named scores or prediction"
            )
        yield path, file


def find_parts(source: Path, hints: Hints = NO_HINTS) -> list[Part]:
    if not source.exists():
        raise bnn.DataError(f"no file or folder is named {source}")
    parts: list[Part] = []
    first_id, first_path, first_schema = 0, None, None
    for path, file in _image_tables(source):
        if first_path is None:
            first_path, first_schema = path, file.schema_arrow
        if not file.schema_arrow.equals(first_schema):
            raise bnn.DataError(f"{path} and {first_path} differ in columns; classify them apart")
        for index in range(file.num_row_groups):
            if count := file.metadata.row_group(index).num_rows:
                parts.append(RowGroup(path, first_id, count, hints, index))
                first_id += count
    if first_path is None:
        names = list_pictures(source)
        for start in range(0, len(names), PICTURES_IN_A_PART):
            some = names[start : start + PICTURES_IN_A_PART]
            parts.append(Pictures(source, start, len(some), hints, some))
    if not parts:
        raise bnn.DataError(f"{source} holds no images")
    return parts


class Classifier:
    """One Ray actor. It loads the net once, onto the GPU or the cores that Ray gave it."""

    def __init__(self, config: Config, parts: list[Part]) -> None:
        self.config, self.parts = config, parts
        self.net: bnn.Net | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> Any:
        import pyarrow as pa

        part, network = self.parts[batch["part"].item()], self.config.network
        try:
            columns, images = part.read(network)
            self.net = self.net or bnn.load(self.config, fall_back=False)
            scores = self.net.predict(images).reshape(len(images), network.score_count)
        except bnn.BnnError as error:  # Ray would bury the message in its own tracebacks
            return pa.table({"error": [str(error)], "kind": [type(error).__name__]})
        best = pa.array(best_classes(scores))
        return pa.table(
            {"id": np.arange(part.count) + part.first_id}
            | columns
            | {
                "prediction": pa.array(network.class_names).take(best) if network.classes else best,
                "scores": pa.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1]),
            }
        )


def start_ray(address: str | None, cores: int | None = None) -> Any:
    """Join a cluster, or start a local Ray that listens and talks on loopback only."""
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # means loopback on Linux too
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    ray = require("ray", "ray")
    quiet = {"logging_level": "error", "log_to_driver": False}
    if address is not None:
        ray.init(address, **quiet)
        return ray
    # Ray's API server queries cloud metadata addresses even with usage statistics and the
    # dashboard off, and no setting stops it. Nothing here needs that server.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        ray.init("local", num_cpus=cores, include_dashboard=False, **quiet)
    return ray


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ray can crash if Ctrl-C breaks into its start, so that takes effect afterwards."""
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def running_ray(address: str | None, cores: int) -> Iterator[None]:
    ray = None
    try:
        with _interrupts_held():
            ray = start_ray(address, cores)
        yield
    finally:
        if ray:
            ray.shutdown()


def classify(config: Config, parts: list[Part], workers: int | None) -> Iterator[Any]:
    """Arrow tables of results in the parts' order, from a Ray that is running."""
    import ray.data

    resources = ray.cluster_resources()
    cores, gpus = int(resources.get("CPU", 1)), int(resources.get("GPU", 0))
    if not config.placed:
        config = override(config, device="gpu" if gpus else "cpu")
    on_gpu = any(placement.on_gpu for placement in config.placements)
    if on_gpu and not gpus:
        bnn.errors.notices.warning("Ray has no GPU, so every layer runs on the CPU.")
        config, on_gpu = override(config, device="cpu"), False
    most = min(gpus, cores) if on_gpu else cores
    if (workers := workers or most) > most:
        raise bnn.ConfigError(f"Ray has room for {most} workers, not {workers}; lower --workers")
    workers = min(workers, len(parts))
    # No actor can have more cores than one machine has.
    smallest_node = min(int(node["Resources"].get("CPU", 0)) or cores for node in ray.nodes())
    threads = min(cores // workers, smallest_node)
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    numbers = [{"part": index} for index in range(len(parts))]
    results = ray.data.from_items(numbers, override_num_blocks=len(parts)).map_batches(
        Classifier,
        fn_constructor_args=(override(config, threads=threads), parts),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        num_gpus=int(on_gpu),
    )
    for table in results.iter_batches(batch_size=None, batch_format="pyarrow"):
        if "scores" not in table.column_names:
            (failure,) = table.to_pylist()
            raise getattr(bnn.errors, failure["kind"])(failure["error"])
        yield table


def main(
    net: options.NetArgument,
    source: Annotated[Path, typer.Argument(help="A folder of pictures or Parquet, or one file.")],
    output: Annotated[Path, options.output_option("FILE", "The Parquet file to write.")],
    workers: Annotated[
        int | None, typer.Option(min=1, help="By default, one for each GPU or each core.")
    ] = None,
    device: options.DeviceOption = None,
    address: Annotated[str | None, typer.Option(help="A running cluster's, such as auto.")] = None,
    data_layout: options.DataLayoutOption = None,
    picture_range: options.PictureRangeOption = None,
    overwrite: Annotated[
        bool, options.overwrite_option("Replace a file that isn't an earlier result.")
    ] = False,
) -> None:
    """Classify a folder of pictures, or Parquet files, on several Ray workers."""
    parquet = require("pyarrow.parquet", "ray")
    config = override(load_config(net), device)
    if config.network.other_inputs or not config.network.gives_scores:
        raise bnn.ModelError(f"{net} is no classifier: it needs one input, and one row of scores")
    outputs = [_result_file(output)]
    tables_in_source = _image_tables(source) if source.is_dir() else ()
    inputs = chain(net_files(config, source), (path for path, _ in tables_in_source))
    guard_outputs(outputs, inputs, overwrite)
    parts = find_parts(source.resolve(), Hints.parse(data_layout, picture_range))
    total = sum(part.count for part in parts)
    cores = max(workers or 0, available_cores())
    with whole_file(output) as draft, progress_bar(total) as advance, running_ray(address, cores):
        tables = classify(config, parts, workers)
        first = next(tables)
        with parquet.ParquetWriter(draft, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                advance(len(table))
    print_text(f"Wrote {total:,} rows to {output}")


if __name__ == "__main__":
    run_script(main)
