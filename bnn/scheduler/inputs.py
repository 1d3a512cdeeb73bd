"""What `predict` accepts. Anything that would be silently mangled is refused."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import numpy as np

from bnn import pixels
from bnn.batches import Arrays, Batch, batch_of, parts_of
from bnn.errors import DataError
from bnn.kernels import devices
from bnn.kernels.cores import available_cores
from bnn.network import INPUT, SCORES, Input, Network
from bnn.values import counted, shape_text

_CHECK_ELEMENTS = 1 << 18
_LARGEST_FLOAT, _FEW_VALUES = float(np.finfo(np.float32).max), 4096
_BYTES_FOR_A_THREAD, _MOST_SCANNING_THREADS = 8 << 20, 8


def in_order(given: Any, names: Sequence[str], role: str) -> Sequence[Any]:
    """An array for each name, out of a dict. A lone one may come bare."""
    if isinstance(given, Arrays):
        return given.parts
    if not isinstance(given, Mapping):
        if len(names) == 1:
            return [given]
        found = f"one {type(given).__name__}"
    elif given.keys() == set(names):
        return [given[name] for name in names]
    elif len(given) == len(names) == 1 and names[0] in (INPUT, SCORES):  # the model names none
        return list(given.values())
    else:
        found = f"one with {list(given)}"
    raise DataError(f"{role} must be a dict with the keys {list(names)}, not {found}")


def any_on_device(images: Any) -> bool:
    return any(map(devices.holder, images.values() if isinstance(images, Mapping) else [images]))


@contextmanager
def naming(taken: Input) -> Iterator[None]:
    """Say which input an error is about, if it has a name of its own."""
    try:
        yield
    except DataError as error:
        if taken.name == INPUT:
            raise
        raise DataError(f"input {taken.name!r}: {error}") from None


def common_count(network: Network, counts: Sequence[int]) -> int:
    if len(set(counts)) > 1:
        pairs = zip(network.inputs, counts, strict=True)
        listed = ", ".join(f"{count:,} for {taken.name!r}" for taken, count in pairs)
        raise DataError(f"the inputs must hold equally many {network.noun}s, not {listed}")
    return counts[0]


def host_batch(
    given: Any, network: Network, floats: Sequence[pixels.FloatRange] = (), threads: int | None = 1
) -> Batch:
    """Each input's images, checked as by `host_images`."""
    arrays = in_order(given, [taken.name for taken in network.inputs], f"the {network.noun}s")
    ranges, parts = floats or map(pixels.range_of, network.inputs), []
    for array, taken, its_floats in zip(arrays, network.inputs, ranges, strict=True):
        with naming(taken):
            parts.append(host_images(array, taken, its_floats, threads))
    common_count(network, [len(part) for part in parts])
    return batch_of(parts)


def image_count(shape: tuple[int, ...], wanted: Input) -> int:
    """How many images an array holds. It may lack the batch axis, or a lone channel's axis."""
    if shape[1:] == wanted.shape:
        return shape[0]
    height, width, channels = wanted.image_shape
    forms = [wanted.shape, (height, width)] if channels == 1 else [wanted.shape]
    if shape in forms:
        return 1
    if shape[1:] in forms or shape == (0,):
        return shape[0]
    raise DataError(
        f"the {wanted.noun}s have shape {list(shape)}, but the model takes "
        f"[N, {', '.join(map(str, wanted.shape))}]; {_shape_fix(shape, wanted)}"
    )


def device_image_count(shape: tuple[int, ...], dtype: np.dtype, wanted: Input) -> int:
    """The same for an array on a device, where nothing converts its type."""
    if dtype != wanted.dtype and (dtype != np.uint8 or wanted.range):
        raise DataError(
            f"the GPU array is {dtype}, but the model takes {wanted.dtype}"
            f"{' pixels 0..255' * (wanted.dtype == 'uint8')}; convert it there first"
        )
    return image_count(shape, wanted)


def _shape_fix(shape: tuple[int, ...], wanted: Input) -> str:
    if wanted.holds_features:
        fits = np.prod(shape[1:]) == wanted.shape[0]
        return (
            "reshape them to rows" if fits else f"give each {counted(wanted.shape[0], 'feature')}"
        )
    if len(shape) >= 3:
        first, second, third = shape[-3:]
        if (second, third, first) == wanted.shape:
            return "move the channels last, with transpose(0, 2, 3, 1) or torch's permute"
        if (third, first, second) == wanted.shape:
            return "move the channels first, with transpose(0, 3, 1, 2) or torch's permute"
    if np.prod(shape[1:]) == np.prod(wanted.shape):
        return f"reshape them, in {wanted.layout} order"
    return f"resize them to {shape_text(wanted.shape)}"


def host_images(
    given: Any, wanted: Input, floats: pixels.FloatRange, threads: int | None
) -> np.ndarray:
    """Images [N, *shape]: uint8, or values that all survive a cast to the model's type."""
    images = given if type(given) is np.ndarray else _as_array(given, wanted)
    if images.shape[1:] != wanted.shape:
        images = images.reshape(image_count(images.shape, wanted), *wanted.shape)
    if wanted.range:
        if images.size:
            numbers = images.view(np.uint8) if images.dtype.kind == "b" else images
            floats.check(numbers, *_span(numbers, wanted, threads), "the array")
        return images.astype(np.int32, copy=False)
    if images.dtype.char != "B" and images.size:
        if images.dtype.kind == "b" and wanted.holds_features:
            return pixels.bit_values(images, wanted)
        _check_values(images, wanted, floats, *_span(images, wanted, threads))
        if floats.is_known and images.dtype.kind != "f":
            return images.astype(np.uint8)
    return images


def _as_array(given: Any, wanted: Input) -> np.ndarray:
    if isinstance(given, str | os.PathLike):
        raise DataError(
            f"the {wanted.noun}s must be an array, not a path; `bnn run --data` reads files"
        )
    if np.ma.is_masked(given):
        raise DataError(
            f"the {wanted.noun}s have masked values; choose what they become with filled()"
        )
    try:
        if hasattr(given, "__dlpack__") and not hasattr(given, "__array__"):
            return np.from_dlpack(given)
        return np.asarray(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError) as error:
        raise DataError(f"the {wanted.noun}s must form one array of numbers: {error}") from None


def _extremes(images: np.ndarray, threads: int | None) -> tuple[float, float]:
    """On one thread, this scan of large float images would take longer than a GPU's whole run."""
    if images.size <= _FEW_VALUES:  # these start sooner than a reduction, and also stop at NaN
        return float(images.item(images.argmin())), float(images.item(images.argmax()))
    if images.nbytes < 2 * _BYTES_FOR_A_THREAD:
        return float(images.min()), float(images.max())
    shares = min(len(images), images.nbytes // _BYTES_FOR_A_THREAD, _MOST_SCANNING_THREADS)
    parts = np.array_split(images, min(threads or available_cores(), shares))
    with ThreadPoolExecutor(len(parts)) as pool:
        found = np.array(list(pool.map(lambda part: (part.min(), part.max()), parts)))
    return float(found.min()), float(found.max())


def _span(images: np.ndarray, wanted: Input, threads: int | None) -> tuple[float, float]:
    """The least and the greatest of what must be finite numbers."""
    if images.dtype.kind not in "iuf":
        raise DataError(
            f"the {wanted.noun}s must be numbers, not {images.dtype}; convert to {wanted.dtype}"
        )
    low, high = _extremes(images, threads)
    if not max(-low, high) <= _LARGEST_FLOAT:
        raise DataError(
            f"the {wanted.noun}s hold NaN or infinity; replace them, as numpy.nan_to_num does"
        )
    return low, high


def _check_values(
    images: np.ndarray, wanted: Input, floats: pixels.FloatRange, low: float, high: float
) -> None:
    if wanted.dtype == "float32" and (images.dtype.kind == "f" or not floats.is_known):
        return floats.check(images, low, high, "the array")
    if floats.is_known and (low, high) == (0, 1):
        raise DataError(
            f"the {wanted.noun}s hold just 0 and 1, which as pixels are all but black; "
            "multiply by 255, or pass floats, which are not scaled"
        )
    if images.dtype.kind == "f" and low >= 0 and 0 < high <= 1:
        raise DataError(
            f"the {wanted.noun}s lie in 0..1, but the model takes pixels 0..255; "
            "pass (images * 255).round().astype('uint8')"
        )
    if low < 0 or high > 255:
        raise DataError(
            f"the {wanted.noun}s span {low:g}..{high:g}, but the model takes pixels 0..255; "
            "pass them as uint8, before any normalising"
            + ", or as floats, which are not scaled"
            * floats.is_known
        )
    step = max(1, _CHECK_ELEMENTS // images[0].size)
    parts = (images[start : start + step] for start in range(0, len(images), step))
    if images.dtype.kind == "f" and any((part != part.round()).any() for part in parts):
        raise DataError(
            f"the {wanted.noun}s have fractions, but the model takes whole pixels; "
            "pass images.round().astype('uint8')"
        )


def host_scores(out: Any, shape: tuple[int, ...], images: np.ndarray) -> np.ndarray:
    """The caller's `out`, checked."""
    if not (
        isinstance(out, np.ndarray)
        and (out.shape, out.dtype) == (shape, np.float32)
        and out.flags.carray
    ):
        raise DataError(f"out must be a writable, contiguous float32 array of shape {list(shape)}")
    if np.may_share_memory(out, images):
        raise DataError("out overlaps the images; give it memory of its own")
    return out


def host_outputs(outs: Sequence[Any], network: Network, images: Batch) -> Batch:
    """The caller's array for each output, checked against the inputs and each other."""
    for out, shape in zip(outs, network.output_shapes.values(), strict=True):
        for part in parts_of(images):
            host_scores(out, (len(images), *shape), part)
    if any(np.may_share_memory(*pair) for pair in combinations(outs, 2)):
        raise DataError("the arrays of out overlap; give each memory of its own")
    return batch_of(outs)
