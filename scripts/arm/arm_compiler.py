"""A pytest plugin for the emulated Python: the host compiles its kernels, many times sooner."""

import os
from multiprocessing.connection import Connection

from llvmlite.binding import get_process_triple

from bnn.kernels.cpu import loader
from bnn.kernels.cpu.targets import Target

PIPE_VARIABLE = "BNN_COMPILER_PIPE"


def serve(pipe: Connection) -> None:
    """On the host, until the emulated Python ends."""
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        pipe.send(loader.machine_code(*request))


def pytest_configure() -> None:
    pipe, compile_here = Connection(int(os.environ[PIPE_VARIABLE])), loader.machine_code

    def from_the_host(name: str, target: Target, constants: tuple[object, ...]) -> bytes:
        if name == "team.work":  # its `pause` is an instruction of the machine that compiles it
            return compile_here(name, target, constants)
        pipe.send((name, target, constants, get_process_triple()))
        return bytes(pipe.recv())

    loader.machine_code = from_the_host  # type: ignore[assignment]
