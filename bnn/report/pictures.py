"""Outputs that are pictures, written as PNG files."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from urllib.parse import quote

from bnn.batches import Batch, parts_of
from bnn.data.dataset import DataSet
from bnn.data.fitting import PICTURE_MODES
from bnn.errors import DataError
from bnn.files import whole_file
from bnn.network import AxisOrder, Input, Network, PixelScale
from bnn.pixels import FloatRange, as_pixels
from bnn.report.paths import ANY_FILE, Output

SUFFIX = ".png"
_OWN_PICTURE = rb"\x89PNG.{33}tEXtSoftware\0bnn"
_GIVE_RANGE = "give --output-range LO,HI, the values of black and of white"


def names_pictures(path: Path, network: Network) -> bool:
    """Whether --output asks for pictures: one file, or a folder of them."""
    return not network.gives_scores and (_is_folder(path) or path.suffix.lower() == SUFFIX)


def _is_folder(path: Path) -> bool:
    return not path.suffix or os.path.isdir(path)  # noqa: PTH112  (pathlib's raises for long names)


class Pictures:
    """A network's outputs as pictures. `span` holds the values of black and of white, if known."""

    def __init__(self, network: Network, span: tuple[float, float] | None) -> None:
        self._forms, self._is_guessed = [], span is None
        for output, shape in zip(network.outputs, network.output_shapes.values(), strict=True):
            if not (layout := _layout(shape, network.input.layout)):
                raise DataError(
                    f"a picture has 1, 3 or 4 channels, but the model gives "
                    f"{network.outputs_text}; name an .npz file for --output"
                )
            form = Input(shape, "float32", layout, name=output.name)
            scale = PixelScale(*span) if span else output.pixels or _input_scale(network, form)
            self._forms.append(replace(form, pixels=scale))

    def files(self, path: Path, data: DataSet) -> list[Output]:
        """A file for each image of each output, named after the image's own file or its index."""
        if not _is_folder(path):
            if (count := len(data) * len(self._forms)) > 1:
                raise DataError(
                    f"{path} can't hold {count:,} pictures; name a folder, such as "
                    f"{path.with_suffix('')}"
                )
            return [Output(path, ANY_FILE)]
        endings = [f"_{quote(form.name, safe='')}" for form in self._forms]
        return [
            Output(path / f"{stem}{ending}{SUFFIX}", _OWN_PICTURE)
            for ending in (endings if endings[1:] else [""])
            for stem in _stems(data)
        ]

    def write(self, files: Sequence[Output], outputs: Batch) -> None:
        from PIL import Image, PngImagePlugin

        pairs = list(zip(self._forms, parts_of(outputs), strict=True))
        for form, values in pairs if self._is_guessed else ():
            least, most = float(values.min()), float(values.max())
            if FloatRange(form).excludes(values, least, most):
                raise DataError(
                    f"output {form.name!r} runs from {least:g} to {most:g}, which is not the "
                    f"scale of the model's pixels; {_GIVE_RANGE}"
                )
        mark = PngImagePlugin.PngInfo()
        mark.add_text("Software", "bnn")
        pictures = (as_pixels(image[None], form)[0] for form, part in pairs for image in part)
        for file, pixels in zip(files, pictures, strict=True):
            picture = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
            with whole_file(file.path) as draft:
                picture.save(draft, "PNG", pnginfo=mark)


def _layout(shape: tuple[int, ...], usual: AxisOrder) -> AxisOrder | None:
    if len(shape) != 3:
        return usual if len(shape) == 2 else None
    channels = {"NCHW": shape[0], "NHWC": shape[2]}
    either: tuple[AxisOrder, ...] = usual, "NCHW", "NHWC"
    return next((layout for layout in either if channels[layout] in PICTURE_MODES), None)


def _input_scale(network: Network, form: Input) -> PixelScale:
    """A picture with an input's colours is taken to be on its scale. A mask or a depth isn't."""
    for taken in network.inputs:
        scale = PixelScale() if taken.dtype == "uint8" else taken.pixels
        if scale and taken.image_shape[2] == form.image_shape[2]:
            return scale
    raise DataError(f"the model doesn't record the scale of output {form.name!r}; {_GIVE_RANGE}")


def _stems(data: DataSet) -> list[str]:
    # A table's names are any text, and could lead out of the folder.
    if not data.names or not data.are_files:
        return [f"{index:0{len(str(len(data) - 1))}}" for index in range(len(data))]
    stems = [str(PurePath(name).with_suffix("")) for name in data.names]
    counts = Counter(stem.casefold() for stem in stems)
    pairs = zip(stems, data.names, strict=True)
    return [stem if counts[stem.casefold()] == 1 else name for stem, name in pairs]
