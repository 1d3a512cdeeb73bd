"""Classifying on Ray Data. Each worker reads its own parts, so only scores travel."""

import logging
import os
import pickle
import signal
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from bnn.api import load
from bnn.classifying import scored
from bnn.classifying.job import Job
from bnn.classifying.parts import Reading, Rows
from bnn.config import Config, override
from bnn.errors import BnnError, ConfigError, RunError, notices
from bnn.files import require
from bnn.kernels.cores import available_cores
from bnn.scheduler.net import Net

PICTURES_IN_A_PART = 256
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONNECT_SECONDS = 10

_loaded: dict[uuid.UUID, tuple[Net, Reading]] = {}  # in a worker's process: the latest run's


def start_ray(address: str | None, cores: int | None = None) -> Any:
    """Join a cluster, or start a local Ray that listens and talks on loopback only."""
    from unittest import mock

    is_new = address in (None, "", "local")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_new or (address != "auto" and _reachable_host(str(address)) in _LOOPBACK):
        # Else Ray finds this machine's address by routing a socket to a public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # means loopback on Linux too
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    ray = require("ray", "ray")
    quiet = {"logging_level": "error", "log_to_driver": False}
    # Ray's API server queries cloud metadata addresses even with usage statistics and the
    # dashboard off, and no setting stops it. Nothing here needs that server.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        if is_new:
            ray.init("local", num_cpus=cores, include_dashboard=False, **quiet)
            return ray
        try:
            ray.init(address, **quiet)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ConfigError(f"can't join the Ray cluster at {address}: {error}") from None
    return ray


def _reachable_host(address: str) -> str:
    """Ray would go on trying a wrong address for many minutes."""
    try:
        place = urlsplit(f"//{address}")
        if not (place.hostname and place.port) or place.path:
            raise ValueError
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise ConfigError(f"--address takes HOST:PORT or auto, not {address!r}") from None
    except OSError as error:
        raise ConfigError(f"no Ray cluster answers at {address}: {error}") from None
    return place.hostname


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ray can crash if Ctrl-C breaks into its start, so that takes effect afterwards."""
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def running_ray(address: str | None, workers: int | None) -> Iterator[None]:
    ray = None
    try:
        with redirect_stdout(sys.stderr):  # Ray prints of lost workers, which would spoil --json
            with _interrupts_held():
                ray = start_ray(address, max(workers or 0, available_cores()))
            yield
    finally:
        if ray:
            ray.shutdown()


def score_on_ray(config: Config, job: Job, workers: int | None) -> Iterator[Rows]:
    """Each part's scores, in order, from a Ray that is running."""
    import ray.data

    if not (parts := [{"pickled": pickle.dumps(part)} for part in job.parts()]):
        return
    config, workers, on_gpu = _shared_out(config, workers, len(parts))
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    # Tasks, and not actors: the parts of an actor whose machine has died would wait until there
    # is room to restart it, which may be never. A task goes to any worker that is left.
    results = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
        _score_part,
        fn_args=(uuid.uuid4(), [ray.put((config, job.reading))]),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=workers),
        num_cpus=config.threads,
        num_gpus=int(on_gpu),
        max_calls=0,  # else Ray starts a new process for each task that has a GPU
    )
    try:
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for rows in map(pickle.loads, table["pickled"].to_pylist()):
                if isinstance(rows, BnnError):
                    raise rows
                yield rows
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from None


def _shared_out(config: Config, workers: int | None, part_count: int) -> tuple[Config, int, bool]:
    """Each worker's config, the number of workers, and whether each has a GPU."""
    import ray

    resources = ray.cluster_resources()
    cores, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    if not cores:
        raise ConfigError("the Ray cluster has no cores; add a node that has some")
    if not config.placed:
        config = override(config, device="gpu" if gpus else "cpu")
    on_gpu = any(placement.on_gpu for placement in config.placements)
    if on_gpu and not gpus:
        notices.warning("Ray has no GPU, so every layer runs on the CPU.")
        config, on_gpu = override(config, device="cpu"), False
    most = min(gpus, cores) if on_gpu else cores
    if (workers := workers or most) > most:
        raise ConfigError(f"Ray has room for {most} workers, not {workers}; lower --workers")
    workers = min(workers, part_count)
    # A part must fit on whichever machine is left.
    nodes = [int(node["Resources"].get("CPU", 0)) or cores for node in ray.nodes() if node["Alive"]]
    threads = min(cores // workers, *nodes, config.threads or cores)
    return replace(config, threads=threads), workers, on_gpu


def _score_part(batch: Any, run: uuid.UUID, settings: list[Any]) -> Any:
    """A worker's task. `settings` wraps a reference, so each process fetches the model once."""
    import pyarrow as pa
    import ray

    found: Rows | BnnError
    try:
        if run not in _loaded:
            while _loaded:
                _loaded.popitem()[1][0].close()
            config, reading = ray.get(settings[0])
            _loaded[run] = load(config, fall_back=False), reading
        net, reading = _loaded[run]
        found = scored(pickle.loads(batch["pickled"][0].as_py()).read(reading), net.predict)
    except BnnError as error:  # Ray would bury the message in its own tracebacks
        found = error
    return pa.table({"pickled": [pickle.dumps(found)]})
