"""A launch's parameters, laid out for its kernel."""

from dataclasses import replace
from typing import assert_never

import numpy as np

from bnn import operations
from bnn.errors import DeviceError
from bnn.expressions import tabulated, without_ones
from bnn.kernels.gpu import specs
from bnn.kernels.gpu.specs import OCTET, Edges, Epilogue, ExpressionStage, LevelsStage, Product
from bnn.kernels.launch import Launch
from bnn.kernels.layout import Layout
from bnn.kernels.operands import borders, window_walk
from bnn.packing import pack_bits, pad_axis, round_up

_ALIGNMENT = 128
_WIDEST_TILE = 128
_NEVER = 1 << 30  # no integer reaches this bound


class Tables:
    """One block of bytes. Rows are padded to whole tiles, so kernels read them unguarded."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.padded = round_up(channels, _WIDEST_TILE)
        self._parts: list[bytes] = []
        self._size = 0

    def add(self, array: np.ndarray) -> int:
        """Append an array, and return its offset."""
        offset = self._size
        self._size = round_up(offset + array.nbytes, _ALIGNMENT)
        self._parts.append(array.tobytes().ljust(self._size - offset, b"\0"))
        return offset

    def rows(self, array: np.ndarray, dtype: type, spare: float = 0) -> np.ndarray:
        """Rows of one entry for each channel, padded with `spare`."""
        rows: np.ndarray = np.full((array.size // self.channels, self.padded), spare, dtype)
        rows[:, : self.channels] = array.reshape(-1, self.channels)
        return rows

    def contents(self) -> np.ndarray:
        return np.frombuffer(b"".join(self._parts), np.uint8)


def written_layout(layout: Layout) -> Layout:
    """To its writer, a layout with a span is a wider image with more channels."""
    if layout.span == 1:
        return layout
    height, _, channels = layout.shape
    shape = (height, layout.stored_shape[1], layout.span * channels)
    return replace(layout, shape=shape, halo=(layout.halo[0], 0, layout.halo[2], 0), span=1)


def folds_threshold(launch: Launch) -> bool:
    """Whether the bounds go into a Dot's border terms, which leaves only a sign to look at."""
    plain = not (launch.stages or launch.value or launch.yields_floats)
    return isinstance(launch.operation, operations.Dot) and plain


def make_epilogue(launch: Launch) -> tuple[Epilogue, Tables]:
    value = written_layout(launch.value.layout) if launch.value else None
    shape = value.shape if value else launch.shape
    tables = Tables(shape[2])
    stages = tuple(make_stage(stage, tables) for stage in launch.stages)
    bounds, masks, spans = None, 0, None
    if launch.bits:
        is_float = launch.yields_floats or bool(stages)
        threshold = launch.comparison(is_float)
        masks = tables.add(pack_bits(tables.rows(~threshold.flip, np.int8, 1)))
        if not folds_threshold(launch):
            kind, spare = (np.float32, np.nan) if is_float else (np.int32, _NEVER)
            bounds = tables.add(tables.rows(threshold.bound, kind, spare))
        if threshold.span is not None:
            row = tables.rows(threshold.span, np.int32)
            spans = tables.add(np.vstack([row, row | np.roll(row, -OCTET) << 16]))
    epilogue = Epilogue(
        shape=shape,
        is_float=launch.yields_floats,
        row_bytes=4 * tables.padded,
        stages=stages,
        others=tuple(tensor.layout for tensor in launch.inputs[1:]),
        value=value,
        bits=launch.bits.layout if launch.bits else None,
        bounds=bounds,
        masks=masks,
        spans=spans,
    )
    return epilogue, tables


def make_stage(stage: operations.Stage, tables: Tables) -> specs.Stage:
    match stage:
        case operations.Elementwise():
            expression, rows = tabulated(without_ones(stage.expression), tables.channels)
            table = tables.add(tables.rows(rows, np.float32, 1))
            return ExpressionStage(expression, table, len(rows))
        case operations.Levels() if guess := stage.guess():
            table = tables.add(tables.rows(np.vstack([stage.sign, *guess]), np.float32))
            count, is_shared = stage.bounds.shape[1], (stage.bounds == stage.bounds[0]).all()
            bounds = stage.bounds[:1] if is_shared else pad_axis(stage.bounds, 0, tables.padded)
            channel_bytes = 0 if is_shared else 4 * count
            return specs.EvenLevelsStage(stage.low, table, tables.add(bounds), count, channel_bytes)
        case operations.Levels():
            rows = np.vstack([stage.sign, stage.bounds.T])
            return LevelsStage(stage.low, tables.add(tables.rows(rows, np.float32)), len(rows))
    assert_never(stage)


def make_gathering(gather: operations.Gather, source: Layout, tables: Tables) -> specs.Gathering:
    size, *strides = source.strides
    if size >= 1 << 31:
        raise DeviceError("a gather's input is too large for the GPU; place that layer on the CPU")
    rows, columns, channels = (
        np.where(table[:, 0] < 0, -1, table @ strides + start)
        for table, start in zip(
            (gather.rows, gather.columns, gather.channels), (source.origin, 0, 0), strict=True
        )
    )
    # Whole octets can be read at once if each is all fill, or eight aligned neighbours.
    starts = channels[::OCTET].repeat(OCTET)[: len(channels)]
    neighbours = np.where(starts < 0, -1, starts + np.arange(len(channels)) % OCTET)
    is_aligned = not (np.r_[rows, columns, starts, size].clip(0) % OCTET).any()
    return specs.Gathering(
        Layout((1, 1, size), source.element, size, offset=source.offset),
        tables.add(rows.astype(np.int32)),
        tables.add(columns.astype(np.int32)),
        tables.add(tables.rows(channels, np.int32, -1)),
        OCTET if is_aligned and np.array_equal(channels, neighbours) else 1,
        gather.fill,
    )


def make_product(launch: Launch, tables: Tables) -> tuple[Product, np.ndarray]:
    """A Dot's geometry, and its border terms as [classes, padded channels]."""
    dot, source = launch.operation, launch.source.layout
    assert isinstance(dot, operations.Dot)
    found = borders(dot, source)
    (rows, row_classes), (columns, column_classes) = _edges(found.rows), _edges(found.columns)
    bias = found.bias[row_classes][:, column_classes]
    largest_input = 1 if source.element == "bit" else max(-source.offset, source.offset + 255)
    largest_sum = dot.weights[0].size * dot.heaviest * largest_input
    short_signs = (
        folds_threshold(launch) and 2 * max(largest_sum, dot.weights[0].size) + 1 < 1 << 15
    )
    product = Product(
        source.element, window_walk(dot, source), dot.pool, rows, columns, short_signs
    )
    if folds_threshold(launch):
        return product, tables.rows(bias - launch.comparison(of_floats=False).bound, np.int32, -1)
    return product, tables.rows(bias, np.float32 if source.is_float else np.int32)


def twice_the_ones(weights: np.ndarray, channels: int) -> np.ndarray:
    """For weights [out, words], a row of twice each one's set bits, padded to `channels`."""
    return pad_axis(2 * np.bitwise_count(weights).sum(axis=1, dtype=np.int32), 0, channels)


def _edges(classes: np.ndarray) -> tuple[Edges, np.ndarray]:
    """Find the longest run of one class, so that a kernel can compute a class, not look it up."""
    starts = np.flatnonzero(np.diff(classes, prepend=-1, append=-1))
    longest = int(np.argmax(np.diff(starts)))
    first, last = int(starts[longest]), int(starts[longest + 1]) - 1
    kept = np.concatenate([classes[: first + 1], classes[last + 1 :]])
    return Edges(first, last, len(kept)), kept
