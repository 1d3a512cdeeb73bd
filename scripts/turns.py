"""Timing rivals in turns, so that whatever else loads the machine slows all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

from bnn.tuning.bench import timed_for

Calls = Mapping[str, Callable[[], object]]


def samples_ms(
    calls: Calls, rounds: int, turn_ms: float, rest_ms: float = 0
) -> dict[str, list[float]]:
    """Each turn follows a rest, and an untimed call that warms the caches."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if rest_ms:
                time.sleep(rest_ms / 1e3)
            call()
            samples[name] += timed_for(turn_ms, call)
    return samples


def medians_ms(calls: Calls, rounds: int, turn_ms: float, rest_ms: float = 0) -> dict[str, float]:
    samples = samples_ms(calls, rounds, turn_ms, rest_ms)
    return {name: statistics.median(times) for name, times in samples.items()}
