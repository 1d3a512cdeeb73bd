"""What `classify` found, as a table for people, or as JSON, CSV or Parquet."""

import csv
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bnn.classifying.parts import Origin
from bnn.classifying.ranking import Ranked
from bnn.data import parquet
from bnn.errors import DataError
from bnn.files import require
from bnn.network import Network
from bnn.probabilities import calibration
from bnn.report.paths import ANY_FILE, EMPTY_FILE, Output
from bnn.report.spreadsheets import as_text

Skipped = Sequence[tuple[Origin, str]]

_SUFFIXES = (".csv", ".json", parquet.SUFFIX)
_EARLIER_RESULT = rb'\xef\xbb\xbf(file,)?(index,)?class,probability,score\b|\{\s*"calibration"'
_WIDEST_CLASS = 24
_ROW_GROUP_BYTES = 1 << 25


def result_file(path: Path) -> Output:
    if path.suffix.lower() != parquet.SUFFIX:
        return Output(path, _EARLIER_RESULT, _SUFFIXES)
    require("pyarrow.parquet", "ray")
    # Parquet keeps its columns at its end, so an earlier result isn't known by how it starts.
    if os.path.isfile(path):  # noqa: PTH113  (pathlib's raises for a name that is too long)
        with suppress(DataError), parquet.opened(path) as file:
            if parquet.are_results(file.schema_arrow.names):
                return Output(path, ANY_FILE)
    return Output(path, EMPTY_FILE)


def write_results(
    path: Path, network: Network, keys: Collection[str], results: Iterator[Ranked], skipped: Skipped
) -> None:
    """There must be a result. `skipped` may grow until the last one has come."""
    if path.suffix.lower() == ".csv":
        _write_csv(path, keys, results)
    elif path.suffix.lower() == ".json":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json_pieces(network, results, skipped))
    else:
        _write_parquet(path, network, keys, results)


def json_pieces(network: Network, results: Iterable[Ranked], skipped: Skipped) -> Iterator[str]:
    """One JSON object, with a line for each image."""
    yield f'{json.dumps(_about(network))[:-1]}, "results": [\n'
    for number, each in enumerate(results):
        yield ",\n" * (number > 0) + ",\n".join(map(json.dumps, each.records()))
    listed = [origin.json() | {"error": error} for origin, error in skipped]
    yield f'\n], "skipped": {json.dumps(listed, indent=2)}}}'


def _about(network: Network) -> dict[str, Any]:
    return {"calibration": calibration(network), "temperature": network.temperature}


def table_text(network: Network, keys: Collection[str], results: Sequence[Ranked]) -> str:
    """A line for each image."""
    origins = [origin for each in results for origin in each.rows.origins]
    columns = [(" and ".join(sorted(keys)), [_shown(x if x.file else x.row) for x in origins])]
    classes = np.concatenate([each.classes for each in results])
    shares = np.concatenate([each.probabilities for each in results])
    heading = "uncalibrated" if calibration(network) == "none" else "probability"
    for place, (names, own) in enumerate(zip(classes.T.tolist(), shares.T.tolist(), strict=True)):
        short = {name: _shortened(_shown(name)) for name in set(names)}
        columns.append((f"class {place + 1}" if place else "class", [short[x] for x in names]))
        width = 0 if place else len(heading)
        columns.append(("" if place else heading, [f"{_percent(x):>6}".rjust(width) for x in own]))
    # tabulate takes seconds for tens of thousands of lines.
    line = "  ".join(f"{{:{max(map(len, [head, *cells]))}}}" for head, cells in columns)
    rows = zip(*([head, *cells] for head, cells in columns), strict=True)
    return "\n".join(line.format(*row).rstrip() for row in rows)


def _shown(name: object) -> str:
    """A file's name may hold a line break, or codes that a terminal would obey."""
    return text if (text := str(name)).isprintable() else repr(text)[1:-1]


def _shortened(name: str) -> str:
    return name if len(name) <= _WIDEST_CLASS else name[: _WIDEST_CLASS - 3] + "..."


def _percent(share: float) -> str:
    """Rounding must not claim certainty."""
    return ">99.9%" if share > 0.999 else "<0.1%" if share < 0.001 else f"{share:.1%}"


def _origin_columns(keys: Collection[str], origins: Sequence[Origin]) -> dict[str, list[Any]]:
    files = [x.file and x.file.encode(errors="backslashreplace").decode() for x in origins]
    both: dict[str, list[Any]] = {"file": files, "index": [origin.row for origin in origins]}
    return {key: column for key, column in both.items() if key in keys}


def _write_csv(path: Path, keys: Collection[str], results: Iterable[Ranked]) -> None:
    # Without the byte-order mark, Excel garbles accents.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        for number, each in enumerate(results):
            columns = _origin_columns(keys, each.rows.origins)
            if "file" in columns:
                columns["file"] = [name and as_text(name) for name in columns["file"]]
            for place, names in enumerate(each.classes.T.tolist()):
                ending = f"_{place + 1}" if place else ""
                texts = {name: as_text(str(name)) for name in set(names)}
                shares, scores = each.probabilities[:, place], each.scores[:, place]
                columns[f"class{ending}"] = [texts[name] for name in names]
                columns[f"probability{ending}"] = [f"{share:.6g}" for share in shares.tolist()]
                columns[f"score{ending}"] = [f"{score:.9g}" for score in scores.tolist()]
            if not number:
                table.writerow(columns)
            table.writerows(zip(*columns.values(), strict=True))


def _write_parquet(
    path: Path, network: Network, keys: Collection[str], results: Iterator[Ranked]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    tables = (_arrow_table(keys, each) for each in results)
    first = next(tables)
    schema = first.schema.with_metadata({"bnn": json.dumps(_about(network))})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        waiting: list[Any] = []  # a row group for each small part would make the file slow to read
        size = 0
        for table in chain([first], tables):
            if size > _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
            waiting.append(table)
            size += table.nbytes
        writer.write_table(pa.concat_tables(waiting))


def _arrow_table(keys: Collection[str], ranked: Ranked) -> Any:
    import pyarrow as pa

    rows, kinds = ranked.rows, {"file": pa.string(), "index": pa.int64()}
    columns = {"id": pa.array([origin.id for origin in rows.origins])}
    for key, column in _origin_columns(keys, rows.origins).items():
        columns[key] = pa.array(column, kinds[key])
    if rows.columns is not None:  # the input's own id, file or index wins
        columns |= dict(zip(rows.columns.column_names, rows.columns.columns, strict=True))
    best = [array.ravel() for array in (ranked.classes, ranked.probabilities, ranked.scores)]
    entries = pa.StructArray.from_arrays(best, ["class", "probability", "score"])
    found = (
        ranked.classes[:, 0],
        ranked.probabilities[:, 0],
        pa.FixedSizeListArray.from_arrays(entries, ranked.classes.shape[1]),
        pa.FixedSizeListArray.from_arrays(rows.values.ravel(), rows.values.shape[1]),
    )
    return pa.table(columns | dict(zip(parquet.RESULT_COLUMNS, found, strict=True)))
