"""Times of warm `predict` calls, from host memory to host memory."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bnn.batches import Batch
from bnn.data import DataSet
from bnn.errors import notices
from bnn.report.output import progress_bar
from bnn.scheduler.net import Net
from bnn.stopwatch import wall_times

_REPEAT_MS = 50
_FEWEST_LATENCIES, _MOST_LATENCIES = 3, 1000


@dataclass(frozen=True)
class Classified:
    """`seconds` went on `predict`, and `reading_seconds` on waiting for images."""

    scores: Batch
    first_batch: Batch
    seconds: float
    reading_seconds: float


def classify(net: Net, images: DataSet, keep: bool = True) -> Classified:
    """Unless asked to `keep` them all, each chunk's outputs overwrite those of the one before."""
    scores = net.network.empty_outputs(len(images) if keep else 0)
    batch, noun = net.batch_limit, net.network.noun
    if batch < min(net.batch or 0, len(images)):
        notices.warning("That batch is too large, so %ss go %d at a time.", noun, batch)
    seconds = reading_seconds = 0.0
    done = warm_size = 0
    with progress_bar(len(images), f"{noun}s") as advance:
        waiting_since = time.perf_counter()
        for chunk in images.chunks(batch):
            reading_seconds += time.perf_counter() - waiting_since
            if not done:
                first_batch = chunk[:batch].copy()
                # A short last batch may need kernels of its own.
                for count in (batch, len(images) % batch):
                    net.predict(first_batch[:count])
            if len(scores) < len(chunk):
                scores = net.network.empty_outputs(len(chunk))
            out = scores[done * keep :][: len(chunk)]
            predict = partial(net.predict, chunk, out)
            # The first call of each size may still have buffers and graphs to set up.
            times = wall_times(predict) if len(chunk) == warm_size else _warm_times(net, predict)
            seconds += statistics.median(times) / 1e3
            done, warm_size = done + len(chunk), len(chunk)
            advance(len(chunk))
            waiting_since = time.perf_counter()
    return Classified(scores, first_batch, seconds, reading_seconds)


def latencies(net: Net, batch: Batch) -> list[float]:
    """Milliseconds for one batch, call after call."""
    return _warm_times(net, partial(net.predict, batch, net.predict(batch)), _FEWEST_LATENCIES)


def _warm_times(net: Net, predict: Callable[[], object], fewest: int = 1) -> list[float]:
    """Milliseconds for repeated calls, leaving out any call that compiled or allocated."""
    times: list[float] = []
    while len(times) < fewest or (sum(times) < _REPEAT_MS and len(times) < _MOST_LATENCIES):
        compile_seconds_before = net.compile_seconds
        sample = wall_times(predict)
        if net.compile_seconds == compile_seconds_before:
            times += sample
    return times
