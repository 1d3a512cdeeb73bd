"""A source of images, fitted to one network."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bnn.batches import Batch, batch_of, concatenated, parts_of
from bnn.data.fitting import Fitter, stored_layout
from bnn.data.hints import NO_HINTS, Hints
from bnn.data.labels import Classes, one_each
from bnn.data.read_ahead import read_ahead
from bnn.data.source import MAX_IMAGES, Block, Source, in_memory
from bnn.errors import DataError
from bnn.network import Input, Network

CHUNK_BYTES = 1 << 23
_SAMPLE_REACH = 100_000  # samples come from this many images, since a stream must be read again


class DataSet:
    """Images ready for `predict`, with their labels (as score indices) and names, if any.

    Pixels are uint8, whatever the model takes; `bnn.pixels.input_values` gives the model's floats.
    `others` are the sources of the network's other inputs, and then the images come as `Arrays`.
    """

    def __init__(
        self,
        source: Source,
        network: Network,
        limit: int | None = None,
        hints: Hints = NO_HINTS,
        others: Sequence[Source] = (),
    ) -> None:
        pairs = zip((source, *others), network.inputs, strict=True)
        source, *_ = self._sources = [_with_count(*pair) for pair in pairs]
        if len({each.shape[0] for each in self._sources}) > 1:
            counts = ", ".join(f"{each.shape[0]:,} in {each.title}" for each in self._sources)
            raise DataError(f"the inputs must hold equally many images, not {counts}")
        self._count = min(source.shape[0], limit or source.shape[0])
        if self._count > MAX_IMAGES:
            raise DataError(
                f"{source.title}: {self._count:,} images are past the limit of {MAX_IMAGES:,} "
                "for one run; take fewer with --limit"
            )
        for each in self._sources:
            if self._count < each.shape[0] and each.check_whole:
                each.check_whole()
        pairs = zip(self._sources, network.inputs, strict=True)
        self._source, self._fitters = source, [Fitter(*pair, hints.layout) for pair in pairs]
        self._block_size = min(each.block_size for each in self._sources)
        self.network, self.is_random = network, source.is_random
        self.title = " and ".join(dict.fromkeys(each.title for each in self._sources))
        self.files = tuple(file for each in self._sources for file in each.files)
        self.are_files = source.folder is not None  # whether `names` are paths
        self.names = source.names and source.names[: self._count]
        self.labels = self._labels()

    def __len__(self) -> int:
        return self._count

    def _labels(self) -> np.ndarray | None:
        if self._source.labels is None or not self.network.gives_scores:
            return None
        title = str(self._source.labels_file or self.title)
        labels = one_each(self._source.labels, self._source.shape[0], title)
        if self._source.labels_are_classes:
            return labels[: len(self)]
        # Labels that count from 1 fail only at their highest class, so look past the limit too.
        from_one = labels.dtype.kind in "iuf" and labels.min() == 1
        found = Classes(self.network).of_images(labels if from_one else labels[: len(self)], title)
        return None if found is None else found[: len(self)]

    def chunks(self, batch: int = 1) -> Iterator[Any]:
        """All the images in order, in whole batches where the source allows."""
        size = self._chunk_size(batch)
        pieces: list[Batch] = []
        for piece in self._read_ahead(len(self), size):
            if sum(map(len, pieces)) + len(piece) > size:
                yield _joined(pieces)
            pieces.append(piece)
            if sum(map(len, pieces)) == size:
                yield _joined(pieces)
        if pieces:
            yield _joined(pieces)

    def _read_ahead(self, count: int, size: int) -> Iterator[Batch]:
        """Fitted blocks, which threads prepare while the caller computes."""
        streams = (each.blocks(count, min(size, self._block_size)) for each in self._sources)
        return read_ahead(self._fitted, zip(*streams, strict=True), self._source.parallel)

    def _fitted(self, blocks: Sequence[Block]) -> Batch:
        return batch_of(fit(block) for fit, block in zip(self._fitters, blocks, strict=True))

    def _chunk_size(self, batch: int) -> int:
        read = sum(
            math.prod(fit.wanted.shape) * max(source.dtype.itemsize, 1 if fit.are_pixels else 4)
            for source, fit in zip(self._sources, self._fitters, strict=True)
        )
        most = min(self._block_size, CHUNK_BYTES // max(read, self.network.empty_outputs(1).nbytes))
        return max(1, most // batch) * batch

    def head(self, count: int) -> Any:
        """The first `count` images, or all if there are fewer."""
        return concatenated(self._read_ahead(min(count, len(self)), self._chunk_size(1)))

    def sample(self, count: int) -> dict[int, np.ndarray]:
        """Up to `count` of the first input's images by index, evenly spaced, as sets are sorted."""
        reach = min(len(self), _SAMPLE_REACH)
        chosen = set(np.linspace(0, reach - 1, count).astype(int).tolist())
        blocks = enumerate(self._source.blocks(reach, 1))
        return {index: self._fitters[0](block)[0] for index, block in blocks if index in chosen}

    def accuracy(self, scores: Batch) -> float | None:
        """The share of images whose best class is their label."""
        if self.labels is None:
            return None
        found = self.network.best_classes(parts_of(scores)[0])
        return int(np.count_nonzero(found == self.labels)) / len(self)


def _joined(pieces: list[Batch]) -> Batch:
    """Empty `pieces` into one array."""
    whole = pieces[0] if len(pieces) == 1 else concatenated(pieces)
    pieces.clear()
    return whole


def _with_count(source: Source, wanted: Input) -> Source:
    """Make an array that is one image, with no axis for the count, a set of one."""
    as_set, as_one = (
        stored_layout(shape, wanted, source.layout) for shape in (source.shape[1:], source.shape)
    )
    if as_set or not as_one:
        return source
    image = np.concatenate([block() for block in source.blocks(source.shape[0], source.shape[0])])
    return replace(source, shape=(1, *source.shape), blocks=in_memory("", image[None]).blocks)
