"""Timing calls, on a clock that only the calls advance."""

import time

import pytest

from bnn.stopwatch import in_turns, wall_times

UNIT = 1e3 / 1024  # milliseconds that add up without rounding


@pytest.fixture
def log():
    return []


@pytest.fixture
def rival(clock, log):
    clock.tick = 0

    def make(name, units, cold_units=0):
        def call():
            clock.sleep((units + cold_units * (log[-1:] != [name])) / 1024)
            log.append(name)

        return call

    return make


def test_calls_go_on_until_both_the_runs_and_the_time_are_reached(rival):
    assert wall_times(rival("a", 2)) == [2 * UNIT]
    assert wall_times(rival("a", 2), 4, for_ms=UNIT) == [2 * UNIT] * 4
    assert wall_times(rival("a", 2), for_ms=5 * UNIT) == [2 * UNIT] * 3


def test_rivals_alternate_and_a_cold_call_counts_only_if_it_fills_its_turn(rival, log):
    samples = in_turns({"a": rival("a", 1, 1), "b": rival("b", 9, 1)}, 2, 4 * UNIT)
    assert "".join(log) == "aaabaaab"
    assert samples == {"a": [UNIT] * 4, "b": [10 * UNIT] * 2}


def test_a_rest_precedes_each_turn_and_is_not_timed(rival, clock, monkeypatch):
    monkeypatch.setattr(time, "sleep", clock.sleep)
    assert in_turns({"a": rival("a", 1)}, 2, 0, rest_ms=1000) == {"a": [UNIT] * 2}
    assert clock.now == 2 + 2 / 1024


def test_a_slow_rival_skips_the_rounds_after_the_third(rival, log):
    in_turns({"a": rival("a", 1), "b": rival("b", 50)}, 5, 0, enough_ms=20)
    assert "".join(log) == "abababaa"


def test_a_rival_that_raises_stops_all_unless_errors_are_collected(rival, log):
    def broken():
        log.append("x")
        raise ValueError("no")

    calls, errors = {"x": broken, "a": rival("a", 1)}, {}
    assert in_turns(calls, 2, 0, errors=errors) == {"x": [], "a": [UNIT] * 2}
    assert "".join(log) == "xaa" and str(errors["x"]) == "no"
    with pytest.raises(ValueError, match="no"):
        in_turns(calls, 2, 0)
