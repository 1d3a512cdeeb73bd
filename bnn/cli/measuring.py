"""Times of warm `predict` calls, from host memory to host memory."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from bnn.data import DataSet
from bnn.errors import notices
from bnn.report.output import progress_bar
from bnn.scheduler.net import Net

_REPEAT_SECONDS = 0.05
_FEWEST_LATENCIES, _MOST_LATENCIES = 3, 1000


@dataclass(frozen=True)
class Classified:
    """`seconds` went on `predict`, and `reading_seconds` on waiting for images."""

    scores: np.ndarray
    first_batch: np.ndarray
    seconds: float
    reading_seconds: float


def classify(net: Net, images: DataSet) -> Classified:
    scores = np.empty((len(images), net.network.score_count), np.float32)
    batch = net.batch_limit
    if batch < min(net.batch or 0, len(images)):
        notices.warning("That batch is too large, so images go %d at a time.", batch)
    first_batch = np.empty(0)
    seconds = reading_seconds = 0.0
    done = warm_size = 0
    with progress_bar(len(images)) as advance:
        waiting_since = time.perf_counter()
        for chunk in images.chunks(batch):
            reading_seconds += time.perf_counter() - waiting_since
            if not done:
                first_batch = chunk[:batch].copy()
                # A short last batch may need kernels of its own.
                for count in (batch, len(images) % batch):
                    net.predict(first_batch[:count])
            out = scores[done : done + len(chunk)]
            if len(chunk) == warm_size:
                seconds += _seconds(net, chunk, out)
            else:
                # A call of a new size may still have buffers and graphs to set up.
                seconds += statistics.median(_warm_seconds(net, chunk, out))
            done, warm_size = done + len(chunk), len(chunk)
            advance(len(chunk))
            waiting_since = time.perf_counter()
    return Classified(scores, first_batch, seconds, reading_seconds)


def latencies(net: Net, batch: np.ndarray) -> list[float]:
    """Milliseconds for one batch, call after call."""
    out = net.predict(batch)
    return [1e3 * seconds for seconds in _warm_seconds(net, batch, out, _FEWEST_LATENCIES)]


def _warm_seconds(net: Net, images: np.ndarray, out: np.ndarray, fewest: int = 1) -> list[float]:
    """Repeat a short call for a moment. Calls that compiled or allocated anything don't count."""
    samples: list[float] = []
    total, set_up = 0.0, net.compile_seconds
    while len(samples) < fewest or (total < _REPEAT_SECONDS and len(samples) < _MOST_LATENCIES):
        seconds = _seconds(net, images, out)
        if set_up == (set_up := net.compile_seconds):
            samples.append(seconds)
            total += seconds
    return samples


def _seconds(net: Net, images: np.ndarray, out: np.ndarray) -> float:
    started = time.perf_counter()
    net.predict(images, out)
    return time.perf_counter() - started
