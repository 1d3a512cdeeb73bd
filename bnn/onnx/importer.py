"""Importing a model: read, convert, check."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from bnn.errors import ModelError, notices
from bnn.files import PathLike
from bnn.layers import Thresholded
from bnn.network import AxisOrder, Network, PixelScale
from bnn.onnx.builder import Side
from bnn.onnx.check import Disagreement, check, seeded_images
from bnn.onnx.conversion import convert
from bnn.onnx.files import read_model
from bnn.onnx.pixels import notice_stuck_thresholds

_LOW_BIT_LEVELS = 16


def import_model(
    model: onnx.ModelProto | PathLike,
    *,
    pixels: PixelScale | None = None,
    layout: AxisOrder | None = None,
    sign_zero: Side | None = None,
    uint8: bool = False,
    images: np.ndarray | Mapping[str, np.ndarray] | None = None,
) -> Network:
    """Convert an ONNX or QONNX model, and check it on `images` or on seeded inputs.

    `pixels` records how pictures are scaled for the graph. `layout` says how they are laid out,
    where no convolution shows it. `sign_zero` is what a bare Sign makes of 0. With `uint8`, the
    network takes only pixels, and their scale is folded into its first layers. `images` are taken
    as `predict` takes them.
    """
    with naming("the model" if isinstance(model, onnx.ModelProto) else model):
        proto = model if isinstance(model, onnx.ModelProto) else read_model(Path(model))
        conversion = convert(proto, pixels, layout, sign_zero, uint8)
        check(conversion, seeded_images(conversion.network) if images is None else images)
    notice_likely_mistakes(conversion.network, pixels)
    return conversion.network


def has_low_bit_activations(network: Network) -> bool:
    """Whether any layer binarises its input, or quantises it to at most 4 bits."""
    levels = [network.values[x.name] for x in network.layers if isinstance(x, Thresholded)]
    return any(value.high - value.low < _LOW_BIT_LEVELS for value in levels)


def notice_likely_mistakes(network: Network, pixels: PixelScale | None) -> None:
    """Warn of what the check can't find, since the source and the network share it."""
    if pixels:
        notice_stuck_thresholds(network)
    if not has_low_bit_activations(network):
        notices.warning(
            "THIS GRAPH HAS NO BINARY OR LOW-BIT ACTIVATIONS. If the trained model has them, the "
            "export lost them, and these scores are not that model's. PyTorch drops an assignment "
            "such as x.data = x.data.sign(); write x = x + (x.sign() - x).detach(), and export "
            "again."
        )


@contextmanager
def naming(model: PathLike) -> Iterator[None]:
    """Start the messages of an import's errors with the model's name."""
    try:
        yield
    except (ModelError, Disagreement) as error:
        error.args = (f"{model}: {error}",)
        raise
