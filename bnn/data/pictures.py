"""Picture files, alone or in folders whose subfolders name their classes."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bnn.data.dataset import DataSet
from bnn.data.fitting import is_flat
from bnn.data.labels import UNKNOWN, Classes
from bnn.data.source import Source, by_range, damaged
from bnn.errors import DataError, notices
from bnn.network import Input, Network
from bnn.values import Shape, shape_text

Picture = Path | BinaryIO

# Pillow knows more formats, but some of them start other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
}
MAX_PIXELS = 80_000_000
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}
_BLOCK_SIZE = 128
_TINY_FILE_BYTES = 1 << 13


def read_picture(path: Path, network: Network) -> Source:
    source = _source(str(path), 1, lambda _: path, network)
    return replace(source, names=[path.name], files=(path,))


def read_folder(folder: Path, network: Network, labelled: bool = True) -> Source:
    names = list_pictures(folder)
    source = _source(str(folder), len(names), lambda index: folder / names[index], network)
    labels = _folder_labels(folder, names, Classes(network)) if labelled else None
    # Tiny pictures spend their time in Python, where threads only queue for the interpreter.
    parallel = (folder / names[len(names) // 2]).stat().st_size > _TINY_FILE_BYTES
    return replace(source, labels=labels, names=names, files=(folder,), parallel=parallel)


def load_pictures(files: Sequence[Picture], network: Network) -> np.ndarray:
    """Decode one or more picture files, or streams of their bytes, ready for `predict`."""
    source = _source("the input", len(files), files.__getitem__, network)
    return DataSet(source, network).head(len(files))


def list_pictures(folder: Path) -> list[str]:
    """The names of the pictures below a folder, relative to it."""
    names: list[str] = []
    skipped: list[str] = []
    for name in _walk(folder, "", ()):
        is_picture = name[name.rfind(".") :].lower() in SUFFIXES
        (names if is_picture else skipped).append(name)
    if not names:
        hint = f"; to read a file such as {skipped[0]}, pass its own path" if skipped else ""
        raise DataError(f"{folder} holds no pictures ({', '.join(FORMATS)}){hint}")
    if skipped:
        notices.warning(
            "%s: skipped what isn't a picture (%d, such as %s)", folder, len(skipped), skipped[0]
        )
    return names


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Relative names, with 2.png before 10.png. Links are followed, but not round in a circle."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        found = [(entry.name, entry.is_dir()) for entry in entries]
    for name, is_folder in sorted(found, key=lambda entry: _natural(entry[0])):
        if name.startswith(".") or name.lower() in _CLUTTER:
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*above, real))
        else:
            yield prefix + name


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()) + "\0" + name


def _folder_labels(folder: Path, names: Sequence[str], classes: Classes) -> np.ndarray | None:
    owners = [name.partition("/")[0] if "/" in name else "" for name in names]
    indices = {owner: classes.index(owner) for owner in sorted(set(owners))}
    strangers = [owner for owner, index in indices.items() if index == UNKNOWN]
    if not strangers:
        return np.array([indices[owner] for owner in owners], np.int32)
    if list(indices) != [""]:
        cause = f"the folder {strangers[-1]!r} is none of {classes.described()}"
        if not strangers[-1]:
            cause = f"{names[owners.index('')]} is in no class's folder"
        notices.warning("%s: there is no accuracy, because %s", folder, cause)
    return None


def _source(title: str, count: int, file: Callable[[int], Picture], network: Network) -> Source:
    decoder = _Decoder(picture_shape(network.input))

    def read(start: int, stop: int) -> np.ndarray:
        return np.stack([decoder(file(index)) for index in range(start, stop)])

    shape, dtype = (count, *decoder.shape), np.dtype(np.uint8)
    return Source(title, shape, dtype, by_range(read), layout="NHWC", block_size=_BLOCK_SIZE)


def picture_shape(wanted: Input) -> Shape:
    """The picture that fills this input. A flat row is taken for a square one."""
    if is_flat(wanted):
        for channels in (1, 3):
            side = math.isqrt(wanted.shape[0] // channels)
            if side * side * channels == wanted.shape[0]:
                return side, side, channels
    elif wanted.image_shape[2] in _MODES:
        return wanted.image_shape
    raise DataError(
        f"the model's input, {shape_text(wanted.shape)}, is not a picture's; pass an array or CSV"
    )


class _Decoder:
    """Converts pictures to one shape, and tells of each kind of change once."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._size, self._mode = (shape[1], shape[0]), _MODES[shape[2]]
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, file: Picture) -> np.ndarray:
        path = file if isinstance(file, Path) else getattr(file, "name", "a picture in memory")
        changes: list[str] = []
        try:
            with Image.open(file, formats=FORMATS) as picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if picture.mode == "F":
                    raise DataError(f"{path} holds floats of no known range; save it with 8 bits")
                if picture.mode == "I" and picture.format == "TIFF":
                    raise DataError(
                        f"{path} holds signed or 32-bit values of no known range; "
                        "save it with 8 bits"
                    )
                pixels = np.asarray(self._converted(picture, changes))
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise DataError(f"{path} is past the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise DataError(f"{path} can't be read as any of {', '.join(FORMATS)}") from None
        except DataError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds
            raise damaged(path, error) from None
        with self._lock:
            for change in changes:
                if change not in self._told:
                    self._told.add(change)
                    notices.warning("%s (such as %s)", change, path)
        return pixels.reshape(self.shape)

    def _converted(self, picture: Image.Image, changes: list[str]) -> Image.Image:
        if getattr(picture, "is_animated", False):
            changes.append("only the first frame of a picture is used")
        # JPEG can skip detail while it decodes. Four times the size leaves the resize enough.
        picture.draft(None, (4 * max(self._size),) * 2)
        if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            changes.append("pictures were turned upright, as their EXIF data asks")
            picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # `convert` would clip these to 255
            changes.append("16-bit pictures were reduced to 8 bits")
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data and self._mode != "RGBA":
            changes.append("transparent parts of pictures were made white")
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA")).convert(self._mode)
        if picture.mode != self._mode:
            kinds = {"L": "greyscale", "P": "palette", "1": "black-and-white"}
            old, new = (kinds.get(mode, mode) for mode in (picture.mode, self._mode))
            changes.append(f"{old} pictures were converted to {new}")
            picture = picture.convert(self._mode)
        if picture.size != self._size:
            changes.append(f"pictures were resized to {shape_text(self.shape[:2])}")
            picture = picture.resize(self._size, Image.Resampling.BILINEAR)
        return picture
