"""The lock under which kernels are compiled and weights are laid out. Warm calls never take it."""

import os
import threading

setup_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits, or the child would inherit half-done work from a thread that it lacks.
    os.register_at_fork(
        before=setup_lock.acquire,
        after_in_parent=setup_lock.release,
        after_in_child=setup_lock.release,
    )
