"""Streams, and the graphs of kernels that they replay."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

from bnn.kernels.cuda import brief
from bnn.kernels.cuda.driver import Context, checked, cu
from bnn.kernels.cuda.tensor_specs import Spec, block_threads, entry_name, shared_bytes
from bnn.kernels.gpu.choice import Grid
from bnn.kernels.gpu.specs import Arguments

DEFAULT_STREAM = 1
_ARGUMENT_COUNT = len(Arguments._fields)
_ARGUMENT_BYTES = 8 * _ARGUMENT_COUNT
_STRUCT_BYTES = 256  # more than any of the driver's descriptions of a call takes
_GRID_BYTES = 32  # their start, which holds the grid and nothing else that changes
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
# Version 13 of the bindings dropped the suffix.
_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)

# The number of the caller's graph that this thread's runs are being captured into.
current_capture = ContextVar[int | None]("current_capture", default=None)


class Kernel:
    """Loaded machine code. `resident_blocks` of it fit on a multiprocessor at once."""

    def __init__(self, context: Context, spec: Spec, cubin: bytes) -> None:
        self.spec = spec
        threads, shared = block_threads(spec), shared_bytes(spec)
        with context:
            module = checked(cu.cuModuleLoadData(cubin))
            context.release_with(self, cu.cuModuleUnload, module)
            self.function = checked(cu.cuModuleGetFunction(module, entry_name(spec).encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self.function, limit, shared))
            blocks = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, threads, shared)
        self.resident_blocks: int = checked(blocks)


class KernelCall(NamedTuple):
    kernel: Kernel
    grid: Grid
    arguments: Arguments


class Edge(NamedTuple):
    """An item that touches the caller's memory, and so must follow each run's count and addresses.

    `uses` pairs its operands with their places in the boundary. `sized` makes it for a count.
    """

    uses: Sequence[tuple[int, int]]
    sized: Callable[[int], Any]


Fit = Callable[[int, tuple[int, ...]], None]  # an edge, to a run's count and addresses


class _Described:
    """One call: its arguments' `values`, and right behind them the driver's `parameters`."""

    def __init__(self, call: KernelCall, struct: Callable[[int], Any]) -> None:
        self._bytes = bytearray(_ARGUMENT_BYTES + _STRUCT_BYTES)
        self.values = (ctypes.c_int64 * _ARGUMENT_COUNT).from_buffer(self._bytes)
        first = ctypes.addressof(self.values)
        end = first + _ARGUMENT_BYTES
        self._pointers = (ctypes.c_void_p * _ARGUMENT_COUNT)(*range(first, end, 8))
        self.pointers = ctypes.addressof(self._pointers)
        self.parameters = struct(end)
        self.parameters.sharedMemBytes = shared_bytes(call.kernel.spec)
        self.kernel = call.kernel  # which must stay loaded
        self._describe(call)

    def _describe(self, call: KernelCall) -> None:
        described, self.values[:] = self.parameters, [*call.arguments]
        described.gridDimX, described.gridDimY, described.gridDimZ = call.grid.blocks
        described.blockDimX, described.blockDimY, described.blockDimZ = call.grid.threads

    def follow(self, edge: Edge) -> Fit:
        """Working out a grid takes as long as a small run, so each count's bytes are kept."""
        changing = memoryview(self._bytes)[: _ARGUMENT_BYTES + _GRID_BYTES]
        kept: dict[int, bytes] = {}
        values, uses = self.values, edge.uses

        def fit(count: int, addresses: tuple[int, ...]) -> None:
            if known := kept.get(count):
                changing[:] = known
            else:
                self._describe(edge.sized(count))
                kept[count] = bytes(changing)
            for field, place in uses:
                values[field] = addresses[place]

        return fit


class _Node(_Described):
    def __init__(self, call: KernelCall) -> None:
        super().__init__(call, cu.CUDA_KERNEL_NODE_PARAMS)
        self.handle: Any = None
        self.parameters.func = call.kernel.function
        self.parameters.kernelParams = self.pointers
        self.sent = bytes(self.values)  # what the driver has


class LoneCall(_Described):
    """A call outside any graph. It may `overlap` the kernel before it."""

    def __init__(self, call: KernelCall, overlap: bool = False) -> None:
        super().__init__(call, cu.CUlaunchConfig)
        self._stream: object = None
        if overlap:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            self.parameters.attrs, self.parameters.numAttrs = [early], 1

    def launch(self, stream: Any) -> Any:
        if (handle := int(stream)) != self._stream:
            self.parameters.hStream, self._stream = cu.CUstream(handle), handle
        return cu.cuLaunchKernelEx(self.parameters, self.kernel.function, self.pointers, 0)


class Graph:
    """Kernels in a row, perhaps between two events.

    It is built node by node: capturing a stream would fail if another thread synchronised the GPU.
    """

    def __init__(
        self,
        context: Context,
        calls: Sequence[KernelCall],
        overlap: bool,
        events: Sequence[Any] = (),
    ) -> None:
        self._nodes = [_Node(call) for call in calls]
        self.stale: list[_Node] = []
        with context:
            graph = checked(cu.cuGraphCreate(0))
            context.release_with(self, cu.cuGraphDestroy, graph)
            before = [checked(cu.cuGraphAddEventRecordNode(graph, None, 0, e)) for e in events[:1]]
            for node in self._nodes:
                added = cu.cuGraphAddKernelNode(graph, before or None, len(before), node.parameters)
                node.handle = checked(added)
                before = [] if overlap else [node.handle]
            for earlier, later in pairwise(self._nodes) if overlap else ():
                edge = cu.CUgraphEdgeData()
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
                checked(_add_edges(graph, [earlier.handle], [later.handle], [edge], 1))
            for event in events[1:]:
                checked(cu.cuGraphAddEventRecordNode(graph, [self._nodes[-1].handle], 1, event))
            self.handle = checked(cu.cuGraphInstantiate(graph, 0))
            context.release_with(self, cu.cuGraphExecDestroy, self.handle)
        self.pointer = brief.pointer(self.handle)

    def follow(self, index: int, edge: Edge) -> Fit:
        """The graph is patched when it is next launched."""
        node = self._nodes[index]
        fit_node = node.follow(edge)

        def fit(count: int, addresses: tuple[int, ...]) -> None:
            self.stale.append(node)
            fit_node(count, addresses)

        return fit

    def refresh(self) -> None:
        for node in self.stale:
            if (values := bytes(node.values)) != node.sent:  # a grid changes only with its count
                node.sent = b""  # in case of an interrupt
                patch = cu.cuGraphExecKernelNodeSetParams(self.handle, node.handle, node.parameters)
                checked(patch)
                node.sent = values
        self.stale.clear()


class Transfer(NamedTuple):
    """A copy by the copy engine, which leaves the multiprocessors to other work."""

    target: int
    source: int
    size: int


Item = KernelCall | Transfer
Work = Graph | LoneCall | Transfer


class Stream:
    """A stream of bnn's own. It also puts work on its caller's streams."""

    def __init__(self, context: Context, overlap: bool) -> None:
        self.kept: list[object] = []  # what queued work needs; it outlives that work
        self._context, self._overlap = context, overlap
        with context:
            self.handle = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            context.release_with(self, cu.cuStreamDestroy, self.handle)
            self._done = checked(cu.cuEventCreate(_UNTIMED))
        context.release_with(self, _release_after, (self._done, self.kept))
        self._last: int | None = None
        self._context_pointer, self._pointer = map(brief.pointer, (context.handle, self.handle))

    def graph(self, calls: Sequence[KernelCall]) -> Graph:
        return Graph(self._context, calls, self._overlap)

    def lone(self, call: KernelCall) -> LoneCall:
        return LoneCall(call)

    def run(self, work: Sequence[Work], instead: int | None = None) -> None:
        """Do the work in order, here or on another stream `instead`, and wait for it."""
        stream = self.handle if instead is None else instead
        cu.cuCtxPushCurrent(self._context.handle)
        try:
            _start(work, stream)
        finally:
            result = cu.cuStreamSynchronize(stream)
            cu.cuCtxPopCurrent()
        if result[0]:
            checked(result)

    def run_briefly(self, work: Sequence[Work]) -> None:
        """`run`, for work that should take only microseconds."""
        graph = work[0]
        if len(work) == 1 and type(graph) is Graph and not graph.stale:
            brief.run(self._context_pointer, graph.pointer, self._pointer)
        else:
            self.run(work)

    def queue(self, work: Sequence[Work], stream: int) -> None:
        """Put the work on a caller's stream, behind all that was queued before, and don't wait."""
        cu.cuCtxPushCurrent(self._context.handle)
        try:
            # Any other handle may mean another stream than it did last time.
            if not stream == self._last == DEFAULT_STREAM:
                checked(cu.cuStreamWaitEvent(stream, self._done, 0))
                self._last = stream
            _start(work, stream)
        finally:
            result = cu.cuEventRecord(self._done, stream)
            cu.cuCtxPopCurrent()
        if result[0]:
            checked(result)

    def finish(self) -> None:
        """Wait for what `queue` was given."""
        if self._last is not None:
            with self._context:
                cu.cuEventSynchronize(self._done)
        self.kept.clear()

    def start(self, items: Sequence[Item], stream: int) -> None:
        """Put the items on a caller's stream one by one. A capture takes these, but no graph."""
        with self._context:
            for before, item in zip((None, *items), items, strict=False):
                if isinstance(item, Transfer):
                    checked(cu.cuMemcpyAsync(*item, stream))
                else:
                    overlap = self._overlap and isinstance(before, KernelCall)
                    checked(LoneCall(item, overlap).launch(stream))

    def precede_default(self, stream: int) -> None:
        """Make the default stream wait for what is on a caller's stream now."""
        with self._context:
            event = checked(cu.cuEventCreate(_UNTIMED))
            try:
                checked(cu.cuEventRecord(event, stream))
                checked(cu.cuStreamWaitEvent(DEFAULT_STREAM, event, 0))
            finally:
                cu.cuEventDestroy(event)

    def capture(self, stream: int) -> int | None:
        """The number of the graph that a caller's stream is being captured into, if any."""
        if stream == DEFAULT_STREAM:  # it can't be captured
            return None
        with self._context:
            if not checked(cu.cuStreamIsCapturing(stream)):
                return None
            status, _, number, *_ = cu.cuStreamGetCaptureInfo(stream)
        return int(checked((status, number)))

    def is_busy(self, stream: int) -> bool:
        """Whether a caller's stream has work left. Asking would break a capture."""
        with self._context:
            return bool(cu.cuStreamQuery(stream)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)

    def timer(self, item: Item, times: int) -> Callable[[], float]:
        """A function that does `item` that many times between events, and gives each one's ms."""
        with self._context:
            start, stop = events = [checked(cu.cuEventCreate(0)) for _ in range(2)]
        graph = None
        if isinstance(item, KernelCall):
            graph = Graph(self._context, [item] * times, self._overlap, events)

        def measure() -> float:
            with self._context:
                if isinstance(item, Transfer):
                    checked(cu.cuEventRecord(start, self.handle))
                    for _ in range(times):
                        checked(cu.cuMemcpyAsync(*item, self.handle))
                    checked(cu.cuEventRecord(stop, self.handle))
                self.run([graph] if graph else [])
                return float(checked(cu.cuEventElapsedTime(start, stop))) / times

        for event in events:
            self._context.release_with(measure, cu.cuEventDestroy, event)
        return measure


def _start(work: Sequence[Work], stream: Any) -> None:
    for item in work:
        if isinstance(item, Graph):
            if item.stale:
                item.refresh()
            result = cu.cuGraphLaunch(item.handle, stream)
        elif isinstance(item, LoneCall):
            result = item.launch(stream)
        else:
            result = cu.cuMemcpyAsync(*item, stream)
        if result[0]:
            checked(result)


def _release_after(held: tuple[Any, list[object]]) -> None:
    cu.cuEventSynchronize(held[0])
    cu.cuEventDestroy(held[0])


@contextmanager
def capturing(context: Context, number: int) -> Iterator[None]:
    """Tell runners of a capture, and let them allocate, which CUDA forbids unless it is told."""
    with context:
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    token = current_capture.set(number)
    try:
        yield
    finally:
        current_capture.reset(token)
        with context:
            cu.cuThreadExchangeStreamCaptureMode(before)
