"""Colour planes to pixels. NumPy's transpose is many times slower than a GPU classifies."""

import numba
import numpy as np


def interleave_rgb(planes: np.ndarray) -> np.ndarray:
    """Turn uint8 images of three planes into rows of red, green and blue side by side."""
    rows = planes.reshape(len(planes), -1)
    if rows.strides[1] != 1 or rows.strides[0] < rows.shape[1]:
        rows = np.ascontiguousarray(rows)
    # One flat view, labels between CIFAR's records included, lets LLVM see unit strides.
    pitch = rows.strides[0]
    extent = (len(rows) - 1) * pitch + rows.shape[1]
    flat = np.lib.stride_tricks.as_strided(rows, (extent,), (1,), writeable=False)
    pixels = np.empty(rows.shape, np.uint8)
    _interleave(flat, pitch, pixels)
    return pixels


@numba.njit(nogil=True, cache=True)
def _interleave(flat: np.ndarray, pitch: int, pixels: np.ndarray) -> None:
    area = pixels.shape[1] // 3
    for image in range(len(pixels)):
        start, row = image * pitch, pixels[image]
        red, green, blue = flat[start:], flat[start + area :], flat[start + 2 * area :]
        for place in range(area):
            # Unsigned indices spare Numba's test for negative ones, which stops vectorising.
            row[np.uintp(3 * place)] = red[place]
            row[np.uintp(3 * place + 1)] = green[place]
            row[np.uintp(3 * place + 2)] = blue[place]
