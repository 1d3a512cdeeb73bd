"""Long inputs from the host, for a network that runs wholly on a GPU."""

from concurrent.futures import ThreadPoolExecutor

from bnn.batches import Batch
from bnn.kernels.cores import available_cores
from bnn.scheduler.executable import Executable

# One thread fills pinned memory at about a fifth of the rate at which the GPU reads it.
_THREADS = 8
_WORTH_A_THREAD_BYTES = 1 << 19


class Uploaders:
    """Each thread stages, uploads and computes on a stream of its own, so all three overlap."""

    def __init__(self, threads: int | None) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(_THREADS, "bnn-upload")

    def run(self, executable: Executable, images: Batch, out: Batch) -> None:
        limit = executable.limit
        if images[:limit].nbytes < _WORTH_A_THREAD_BYTES:
            return executable.run_on_host(images, out)
        starts = list(range(0, len(images), limit))
        waiting = iter(starts)  # the threads share it; clearing the list ends it

        def work() -> None:
            for start in waiting:
                executable.run_on_host(images[start : start + limit], out[start : start + limit])

        count = min(_THREADS, self._threads or available_cores(), len(starts))
        helpers = [self._pool.submit(work) for _ in range(count - 1)]
        try:
            work()
        finally:
            starts.clear()
            errors = [helper.exception() for helper in helpers]
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        self._pool.shutdown()
