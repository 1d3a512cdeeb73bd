"""The CPU back end. Only `jit` imports Numba, and only when a kernel is not in the disk cache."""
