"""Arrays that are already on a GPU: PyTorch's, CuPy's, or any with DLPack or the CUDA interface."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bnn.errors import DataError
from bnn.kernels.cuda.backend import BACKEND
from bnn.kernels.cuda.device import Gpu
from bnn.kernels.cuda.driver import Context, checked, cu
from bnn.kernels.cuda.libraries import FLOATS, Form, Library, View, library_of, scattered
from bnn.kernels.cuda.scores import GpuScores, Spares
from bnn.kernels.cuda.streams import DEFAULT_STREAM, Transfer, capturing
from bnn.kernels.cuda.turns import Turns
from bnn.kernels.device import Binder, Binding
from bnn.packing import ceil_div
from bnn.pixels import FloatRange

_ALIGNMENT = 16  # kernels load and store this many bytes at once
_SAMPLED_FLOATS = 4096
_KEPT_BINDINGS = 4096  # each batch size has its own
_ATTRIBUTES = [
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
]


class GpuCalls:
    """One net's calls on GPU arrays. Each form of array is fitted to the model only once.

    A call whose arrays are all of one `Library` is queued on its stream. Any other is waited for.
    """

    def __init__(self) -> None:
        self._bindings: dict[tuple[Form, ...], tuple[Gpu, Binding]] = {}
        self._spares: Spares = deque(maxlen=2)
        self._captured: list[object] = []
        self._turns = Turns()

    def predict(self, images: Any, out: Any, bind: Binder) -> Any:
        source, stream, form, context, library, _keeper = view = _view(images, "the images")
        is_captured = stream != DEFAULT_STREAM and _capture(view) is not None
        if context or source % _ALIGNMENT or is_captured:
            return self.predict_all([images], [out], bind)[0]
        gpu, bound = self._bindings.get((form,)) or self._bind((form,), bind)
        if library and bound.is_queued:
            self._turns.take()
        size, floats, shape = bound.input_bytes[0], bound.floats[0], bound.output_shapes[0]
        if out is not None:
            target, *_ = filled = _out_view(out, shape)
            overlaps = source - 4 * math.prod(shape) < target < source + size
            if overlaps or target % _ALIGNMENT or _place(filled) != _place(view):
                return self.predict_all([images], [out], bind)[0]
        if floats and size:
            if library and gpu.service_stream.is_busy(stream):
                return self.predict_all([images], [out], bind)[0]
            _check_range(floats, gpu, source, size // 4, stream)
        if out is None:
            out, target = self._new_floats(library, images, gpu, shape)
        bound.run((source, target), stream)
        if stream != DEFAULT_STREAM or not library:
            _hand_over(gpu, stream, library)
        return out

    def predict_all(self, inputs: Sequence[Any], outs: Sequence[Any], bind: Binder) -> list[Any]:
        """Run on the stream on which the first input is being made, once the others are ready."""
        views = [_view(array, "the images") for array in inputs]
        _, _, (*_, ordinal), _, library, _ = views[0]
        if not library or (number := _capture(views[0])) is None:
            return self._run(inputs, views, outs, bind, is_captured=False)
        with capturing(BACKEND.open(ordinal).context, number), library.capturing(self._captured):
            return self._run(inputs, views, outs, bind, is_captured=True)

    def _run(
        self,
        inputs: Sequence[Any],
        views: list[View],
        outs: Sequence[Any],
        bind: Binder,
        is_captured: bool,
    ) -> list[Any]:
        forms = tuple(view[2] for view in views)
        gpu, bound = self._bindings.get(forms) or self._bind(forms, bind)
        _, stream, (*_, ordinal), context, library, _ = views[0]
        stream, service = DEFAULT_STREAM if context else stream, gpu.service_stream
        filled = _out_views(outs, views, bound)
        is_alike = all(_place(view) == _place(views[0]) for view in views + filled if view)
        queuer = library if is_alike else None
        if queuer and bound.is_queued:
            self._turns.take()
        if is_captured and not queuer:
            raise DataError("in a CUDA graph capture, all arrays must be of one library and GPU")
        rooms = []  # held until the run is queued, or has ended

        def usable(view: View, size: int) -> int:
            """The address of the array, or of room for it where kernels can't use that."""
            address, own_stream, form, context, *_ = view
            if context or form[2] != ordinal or own_stream != stream:
                _await(view)
            if not size or (not (context or address % _ALIGNMENT) and form[2] == ordinal):
                return address
            room, address = self._new_floats(library, inputs[0], gpu, (ceil_div(size, 4),))
            rooms.append(room)
            return address

        may_wait = not (queuer and any(bound.floats) and (is_captured or service.is_busy(stream)))
        ends, unchecked, results, copies_back = [], [], [], []
        try:
            for at, (view, size) in enumerate(zip(views, bound.input_bytes, strict=True)):
                ends.append(source := usable(view, size))
                if source != view[0]:
                    service.start([Transfer(source, view[0], size)], stream)
                if (floats := bound.floats[at]) and size:
                    if may_wait:
                        _check_range(floats, gpu, source, size // 4, stream)
                    else:
                        unchecked.append((floats, inputs[at]))
            for out, given, shape in zip(outs, filled, bound.output_shapes, strict=True):
                if not given:
                    out, target = self._new_floats(library, inputs[0], gpu, shape)
                elif (target := usable(given, 4 * math.prod(shape))) != given[0]:
                    copies_back.append(Transfer(given[0], target, 4 * math.prod(shape)))
                results.append(out)
                ends.append(target)
            bound.run(ends, stream)
            if copies_back:
                service.start(copies_back, stream)
            for floats, array in unchecked:
                assert queuer
                queuer.spoil(results, partial(floats.excludes_on_device, array, _SAMPLED_FLOATS))
        finally:
            if not is_captured:
                _hand_over(gpu, stream, queuer)
        return results

    def _new_floats(
        self, library: Library | None, like: Any, gpu: Gpu, shape: tuple[int, ...]
    ) -> tuple[Any, int]:
        """An array and its address."""
        if library:
            return library.empty(like, shape)
        scores = GpuScores(gpu, shape, self._spares)
        return scores, scores.memory.address

    def close(self) -> None:
        """Results that outlive the net still hold the spares."""
        self._bindings.clear()
        self._spares.clear()
        self._captured.clear()

    def _bind(self, forms: tuple[Form, ...], bind: Binder) -> tuple[Gpu, Binding]:
        if len({ordinal for *_, ordinal in forms}) > 1:
            raise DataError("the inputs lie on different GPUs; move them to one")
        gpu = BACKEND.open(forms[0][2])
        if len(self._bindings) >= _KEPT_BINDINGS:
            self._bindings.clear()
        arrays = [(tuple(shape), np.dtype(kind)) for shape, kind, _ in forms]
        found = self._bindings[forms] = gpu, bind(arrays, gpu.name)
        return found


def _hand_over(gpu: Gpu, stream: int, library: Library | None) -> None:
    """Make a queued run's results safe to use."""
    if not library:
        gpu.service_stream.run([], stream)
    elif stream != DEFAULT_STREAM:
        # A program that leaves its `with stream` block reads them there, and frees the images.
        gpu.service_stream.precede_default(stream)


def _capture(view: View) -> int | None:
    _, stream, form, _, library, _ = view
    return BACKEND.open(form[2]).service_stream.capture(stream) if library else None


def _place(view: View) -> tuple[object, ...]:
    """Arrays that agree in this need no waiting for one another."""
    return view[1], view[2][2], view[3], view[4]


def _check_range(floats: FloatRange, gpu: Gpu, source: int, count: int, stream: int) -> None:
    """Only if the first floats look wrong are all fetched, to judge them as on the host."""
    for length in (count,) if floats.is_strict else (min(count, _SAMPLED_FLOATS), count):
        values = np.empty(length, floats.dtype)
        gpu.service_stream.run([Transfer(values.ctypes.data, source, values.nbytes)], stream)
        span = float(values.min()), float(values.max())
        if not floats.excludes(values, *span):
            return
    floats.check(values, *span, "the array")


def _view(array: Any, role: str) -> View:
    if library := library_of(array.__class__):
        return library.view(array, role)
    face = getattr(array, "__cuda_array_interface__", None)
    # An interface that names no stream, as JAX's, doesn't say when its values are ready.
    is_vague = face and role != "out" and not face.get("stream") and hasattr(array, "__dlpack__")
    if face is None or is_vague:
        face, array = _through_dlpack(array, role)
    if face.get("mask") is not None:
        raise DataError(f"{role} must have no mask")
    if role == "out" and face["data"][1]:
        raise DataError("out must be writable")
    address, kind = face["data"][0] or 0, np.dtype(face["typestr"])
    shape = tuple(map(int, face["shape"]))
    if not _is_contiguous(shape, face.get("strides"), kind.itemsize):
        raise scattered(role)
    ordinal, context = _home(address)
    stream = face.get("stream") or DEFAULT_STREAM
    return address, stream, (shape, kind.str, ordinal), context, None, array


def _through_dlpack(array: Any, role: str) -> tuple[dict[str, Any], object]:
    """The array's interface, and its keeper. Its library makes the default stream wait for it."""
    from cuda.core.utils import StridedMemoryView

    try:
        view = StridedMemoryView.from_dlpack(array, DEFAULT_STREAM)
        kind = np.dtype(view.dtype)
    except (BufferError, TypeError, NotImplementedError) as error:
        raise DataError(f"{role} can't be read through DLPack: {error}") from None
    strides = view.strides and tuple(kind.itemsize * stride for stride in view.strides)
    data = view.ptr, view.readonly
    return {"shape": view.shape, "typestr": kind.str, "data": data, "strides": strides}, view


def _out_view(out: Any, shape: tuple[int, ...]) -> View:
    view = _view(out, "out") if BACKEND.holds(out) else None
    if not view or view[2][:2] != (shape, FLOATS):
        raise DataError(f"out must be a float32 GPU array of shape {list(shape)}")
    return view


def _out_views(outs: Sequence[Any], inputs: Sequence[View], bound: Binding) -> list[View | None]:
    taken = [(view[0], size) for view, size in zip(inputs, bound.input_bytes, strict=True)]
    views: list[View | None] = []
    for out, shape in zip(outs, bound.output_shapes, strict=True):
        views.append(view := None if out is None else _out_view(out, shape))
        if view:
            address, size = view[0], 4 * math.prod(shape)
            if any(start - size < address < start + length for start, length in taken):
                raise DataError("out overlaps the images or itself; give it memory of its own")
            taken.append((address, size))
    return views


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, size: int) -> bool:
    for length, stride in zip(shape[::-1], (strides or ())[::-1], strict=False):
        if length > 1 and stride != size:
            return 0 in shape
        size *= length
    return True


def _home(address: int) -> tuple[int, Context | None]:
    """An address's GPU, and its context if that isn't the primary one."""
    if not address:
        return 0, None
    context, ordinal = checked(cu.cuPointerGetAttributes(2, _ATTRIBUTES, address))
    if ordinal < 0:
        raise DataError("the array's address is on no GPU")
    # Memory from a pool belongs to no context.
    shared = int(context) in (0, int(BACKEND.open(ordinal).context.handle))
    return ordinal, None if shared else Context(context)


def _await(view: View) -> None:
    _, stream, (*_, ordinal), context, *_ = view
    with context or BACKEND.open(ordinal).context:
        checked(cu.cuStreamSynchronize(stream))
