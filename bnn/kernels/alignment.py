"""Host memory as vector loads like it."""

import numpy as np

CACHE_LINE = 64


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]
