"""Importing a model: read, convert, check."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from bnn.errors import ModelError
from bnn.files import PathLike
from bnn.network import AxisOrder, Network, PixelScale
from bnn.onnx.builder import Side
from bnn.onnx.check import Disagreement, check, seeded_images
from bnn.onnx.conversion import convert
from bnn.onnx.files import read_model
from bnn.onnx.pixels import notice_stuck_thresholds


def import_model(
    model: onnx.ModelProto | PathLike,
    *,
    pixels: PixelScale | None = None,
    layout: AxisOrder | None = None,
    sign_zero: Side | None = None,
    uint8: bool = False,
    images: np.ndarray | None = None,
) -> Network:
    """Convert an ONNX or QONNX model, and check it on `images` or on seeded inputs.

    `pixels` records how pictures are scaled for the graph. `layout` says how they are laid out,
    where no convolution shows it. `sign_zero` is what a bare Sign makes of 0. With `uint8`, the
    network takes the pixels themselves, and their scale is folded into its first layers.
    """
    with naming("the model" if isinstance(model, onnx.ModelProto) else model):
        proto = model if isinstance(model, onnx.ModelProto) else read_model(Path(model))
        conversion = convert(proto, pixels, layout, sign_zero, uint8)
        check(conversion, seeded_images(conversion.network) if images is None else images)
    if pixels:
        notice_stuck_thresholds(conversion.network)
    return conversion.network


@contextmanager
def naming(model: PathLike) -> Iterator[None]:
    """Start the messages of an import's errors with the model's name."""
    try:
        yield
    except (ModelError, Disagreement) as error:
        error.args = (f"{model}: {error}",)
        raise
