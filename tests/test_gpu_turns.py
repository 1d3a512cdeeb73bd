"""Threads that queue calls back to back take turns, and others never wait."""

import threading
import time

import pytest

from bnn.kernels.cuda.turns import Turns


@pytest.mark.parametrize(
    ("other", "idle_seconds", "goes_on", "pauses"),
    [(False, 0, True, 0), (True, 1e-3, True, 0), (True, 0, False, 1), (True, 0, True, 3)],
)
def test_a_thread_waits_briefly_for_a_busy_one(
    clock, monkeypatch, other, idle_seconds, goes_on, pauses
):
    turns, slept, clock.tick = Turns(), [], 1e-9

    def call_from(thread):
        monkeypatch.setattr(threading, "get_ident", lambda: thread)
        turns.take()

    def sleep(seconds):
        slept.append(seconds)
        clock.sleep(seconds)
        if goes_on:
            call_from(1)

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(time, "sleep", sleep)
        clock.sleep(1)
        call_from(1)
        clock.sleep(idle_seconds)
        call_from(1 + other)
    assert len(slept) == pauses
