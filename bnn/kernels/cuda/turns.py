"""Letting threads that queue short calls back to back take turns of a few milliseconds.

Array libraries and the driver let go of the GIL several times in each call. If other threads are
waiting for it, each of those is a hand-over, which takes longer than the whole call.
"""

import threading
import time

_IDLE_SECONDS = 100e-6  # a thread that starts no call for this long has ended its turn
_PAUSES = (100e-6, 1e-3, 4e-3)  # between looks at it; together, the longest turn


class Turns:
    """This only saves time, and excludes nobody."""

    def __init__(self) -> None:
        self._owner, self._last_call = 0, 0.0
        self._next = threading.Lock()  # only the next in line wakes up to look

    def take(self) -> None:
        if self._owner != (thread := threading.get_ident()):
            if self._is_taken():
                with self._next:
                    for pause in _PAUSES:
                        time.sleep(pause)
                        if not self._is_taken():
                            break
            self._owner = thread
        self._last_call = time.perf_counter()

    def _is_taken(self) -> bool:
        return time.perf_counter() - self._last_call < _IDLE_SECONDS
