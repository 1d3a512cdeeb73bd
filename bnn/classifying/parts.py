"""Pieces of the input that can be read anywhere: in a thread, or on another machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from bnn.data import DataSet, Hints, parquet
from bnn.data.pictures import Decoder, Picture
from bnn.data.source import in_memory
from bnn.errors import DataError
from bnn.network import Network


@dataclass(frozen=True)
class Reading:
    """How every part is read."""

    network: Network
    hints: Hints
    skip_bad: bool
    skip_option: str = "--skip-bad"  # as the caller would spell it

    def skip(self, origin: "Origin", error: DataError) -> tuple["Origin", str]:
        """An entry for `Rows.skipped`, if the run may go on."""
        if not self.skip_bad:
            raise DataError(f"{error}. To go on without it, add {self.skip_option}") from None
        return origin, str(error)

    def fitted(self, title: str, images: np.ndarray, are_pictures: bool = False) -> np.ndarray:
        source = replace(in_memory(title, images), layout="NHWC" if are_pictures else None)
        return DataSet(source, self.network, hints=self.hints).head(len(images))


class Origin(NamedTuple):
    """Which image a result is for."""

    id: int  # counts through all the inputs, skipped ones too
    file: str | None = None
    row: int | None = None  # within its file or its list

    def __str__(self) -> str:
        if self.row is None:
            return str(self.file)
        return f"{self.file}, row {self.row}" if self.file else f"image {self.row}"

    def json(self) -> dict[str, Any]:
        if self.file is None:
            return {"index": self.row}
        return {"file": self.file} if self.row is None else {"file": self.file, "index": self.row}


@dataclass(frozen=True)
class Rows:
    """`values` are images once a part is read, and scores once it is classified."""

    origins: Sequence[Origin]
    values: Any
    columns: Any = None  # the others of a Parquet file, as an Arrow table
    skipped: Sequence[tuple[Origin, str]] = ()  # each with its error
    changes: dict[str, str] = field(default_factory=dict)  # as `Decoder` has them

    def read(self, reading: Reading) -> "Rows":
        """Images in memory are a part as they are."""
        return self


class Part(Protocol):
    def read(self, reading: Reading) -> Rows: ...


@dataclass(frozen=True)
class Pictures:
    origins: Sequence[Origin]
    pictures: Sequence[Picture | None]
    title: str = ""  # for pictures that have no file of their own

    def read(self, reading: Reading) -> Rows:
        decoder = Decoder(reading.network.input, reading.hints)
        origins, images, skipped = [], [], []
        for origin, picture in zip(self.origins, self.pictures, strict=True):
            name = origin._replace(file=self.title) if self.title else origin
            try:
                if picture is None:
                    raise DataError(f"{name} has no image")
                images.append(decoder(picture, name))
                origins.append(origin)
            except DataError as error:
                skipped.append(reading.skip(origin, error))
        values = reading.fitted(str(name), np.stack(images), True) if images else None
        return Rows(origins, values, None, skipped, decoder.changes)


@dataclass(frozen=True)
class RowGroup:
    path: Path  # absolute, as another machine works in another folder
    number: int
    title: str
    first: Origin
    count: int

    def read(self, reading: Reading) -> Rows:
        first = self.first
        origins = [
            Origin(first.id + row, first.file, (first.row or 0) + row) for row in range(self.count)
        ]
        try:
            with parquet.opened(self.path) as file:
                table = file.read_row_group(self.number)
        except DataError as error:
            return Rows([], None, skipped=[reading.skip(origin, error) for origin in origins])
        column = table[parquet.IMAGE].combine_chunks()
        if (pictures := parquet.encoded_pictures(column)) is not None:
            rows = Pictures(origins, pictures, self.title).read(reading)
        else:
            rows = self._arrays(origins, column, reading)
        kept = np.array([origin.id - first.id for origin in rows.origins], np.int64)
        return replace(rows, columns=table.drop_columns(parquet.IMAGE).take(kept))

    def _arrays(self, origins: list[Origin], column: Any, reading: Reading) -> Rows:
        present = column.is_valid().to_numpy(zero_copy_only=False)
        skipped = [
            reading.skip(origin, DataError(f"{self.title}, row {origin.row} has no image"))
            for origin in compress(origins, ~present)
        ]
        title = f"{self.title}, row group {self.number}"
        if not present.any():
            return Rows([], None, skipped=skipped)
        images = reading.fitted(title, parquet.arrays(column.drop_null(), title))
        return Rows(list(compress(origins, present)), images, skipped=skipped)
