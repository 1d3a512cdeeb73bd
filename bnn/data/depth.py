"""Pictures whose samples aren't plain bytes: 12 to 32 bits, signed, or floats."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from bnn.errors import DataError

_WHITE_IS_ZERO, _SIGNED, _SEPARATE_PLANES = 0, 2, 2  # values of TIFF's tags
_CAMERA_BITS = (8, 10, 12, 14)  # depths that get stored in 16 bits without being stretched
_BYTE_TO_WORD = 257  # stretches 0..255 to 0..65535

Opener = Callable[[], ImageFile.ImageFile]


def is_deep(picture: ImageFile.ImageFile) -> bool:
    """Ask before the picture is loaded, while Pillow still tells how it is stored."""
    is_wide = picture.mode[0] in "IF" or _tag(picture, Tag.BitsPerSample, 8) > 8
    return is_wide or _is_signed(picture) or _colour_packing(picture) is not None


def eight_bits(
    name: object, picture: ImageFile.ImageFile, reopen: Opener, stated: tuple[float, ...] | None
) -> Image.Image:
    """The picture in bytes, by the range that its file declares, else by the `stated` one."""
    declared = _declared_range(picture)
    samples, mode = _samples(name, picture, reopen)
    colours, alpha = np.split(samples, [-1 if mode[-1] in "Aa" else len(mode)], axis=2)
    least, most = colours.min().item(), colours.max().item()
    low, high = declared or stated or _type_range(name, colours, least, most)
    if not low <= least <= most <= high:
        raise DataError(
            f"{name} holds values from {least:g} to {most:g}, outside --picture-range "
            f"{low:g},{high:g}; widen that, or run pictures of different depths apart"
        )
    bands = _bytes(colours, low, high)
    if _tag(picture, Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        bands = 255 - bands  # Pillow does this only up to 8 bits
    if alpha.size:
        bands = np.dstack([bands, _bytes(alpha, 0, high if alpha.max() <= high else 65535)])
    elif (clear := picture.info.get("transparency")) is not None:
        shown = (colours != clear).any(axis=2)
        bands, mode = np.dstack([bands, shown * np.uint8(255)]), mode + "A"
    return Image.frombytes(mode, picture.size, bands.tobytes())


def _bytes(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    """Divide the range into 256 equal steps. For whole bits, that keeps the top eight."""
    values = samples.astype(np.result_type(samples.dtype, np.float32))
    values -= low
    values *= 256 / (high - low)
    return values.clip(0, 255, out=values).astype(np.uint8)


def _declared_range(picture: ImageFile.ImageFile) -> tuple[int, int] | None:
    if _tag(picture, Tag.BitsPerSample) == 12:
        return 0, 4095
    if _ppm_maximum(picture) not in (None, 65535):
        return 0, 65535  # Pillow stretches the values from the file's own maximum
    return None


def _type_range(name: object, samples: np.ndarray, least: float, most: float) -> tuple[int, int]:
    """The range of the samples' type, if they plainly use it."""
    held, fix = f"from {least:g} to {most:g}", "give their range with --picture-range LO,HI"
    if samples.dtype.itemsize > 2:
        kind = "floats" if samples.dtype.kind == "f" else "32-bit values"
        raise DataError(f"{name} holds {kind} of no known range, here {held}; {fix}")
    full = np.iinfo(samples.dtype)
    if full.min < 0:
        if least >= 0 or max(-least, most) <= -full.min // 4:
            raise DataError(
                f"{name} holds signed {full.bits}-bit values, but only {held}, so black may be 0 "
                f"or {full.min}; {fix}, such as {full.min},{full.max} for all of it"
            )
    elif most < 1 << _CAMERA_BITS[-1] and (samples % _BYTE_TO_WORD).any():
        bits = next(bits for bits in _CAMERA_BITS if most < 1 << bits)
        raise DataError(
            f"{name} has 16 bits, but values only {held}, so it may be dark or use fewer bits; "
            f"give --picture-range 0,{(1 << bits) - 1} for {bits} bits, or 0,65535 for all 16"
        )
    return full.min, full.max


def _samples(name: object, picture: ImageFile.ImageFile, reopen: Opener) -> tuple[np.ndarray, str]:
    """The stored values as [height, width, bands], and the 8-bit mode that has those bands."""
    if len(picture.getbands()) == 1:
        samples = np.asarray(picture)[..., None]
        if picture.mode != "F":  # Pillow's type may differ from the file's in sign and in width
            octets = (_tag(picture, Tag.BitsPerSample, 16) + 7) // 8
            samples = samples.astype(f"{'i' if _is_signed(picture) else 'u'}{octets}")
        return samples, "L"
    packing = _colour_packing(picture)
    if packing is None or _tag(picture, Tag.PlanarConfiguration) == _SEPARATE_PLANES:
        raise DataError(f"{name} has 16-bit colours in separate planes; save it as PNG")
    # Pillow keeps one byte of each colour sample, so decode once for each byte order.
    bands, order = packing.split(";16")
    if bands == "LA":
        return _decoded(picture, "RGBA").view(">u2"), "LA"
    straight = bands.replace("a", "A")  # else Pillow would divide single bytes by alpha
    with reopen() as again:
        first, second = _decoded(picture, f"{straight};16B"), _decoded(again, f"{straight};16L")
    words = np.stack([first, second], axis=-1).view({"B": ">u2", "L": "<u2", "N": "=u2"}[order])
    return words[..., 0], bands.removesuffix("X")


def _decoded(picture: ImageFile.ImageFile, packing: str) -> np.ndarray:
    """The pixels, unpacked in another way than Pillow chose."""
    picture.tile = [
        tile._replace(codec_name="raw", args=packing)
        if tile.codec_name == "ppm"
        else tile._replace(args=(packing, *tile.args[1:]) if type(tile.args) is tuple else packing)
        for tile in picture.tile
    ]
    return np.asarray(picture)


def _colour_packing(picture: ImageFile.ImageFile) -> str | None:
    """Pillow's raw mode, such as RGB;16B, if the picture has several bands of 16 bits."""
    if len(picture.getbands()) == 1 or not getattr(picture, "tile", None):
        return None
    tile = picture.tile[0]
    if tile.codec_name == "ppm" and _ppm_maximum(picture) == 65535:
        return "RGB;16B"
    packing = str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)
    return packing if packing.endswith((";16B", ";16L", ";16N")) else None


def _ppm_maximum(picture: ImageFile.ImageFile) -> int | None:
    arguments = picture.tile[0].args if picture.format == "PPM" else None
    return arguments[1] if isinstance(arguments, tuple) and picture.mode != "F" else None


def _is_signed(picture: Image.Image) -> bool:
    return _tag(picture, Tag.SampleFormat) == _SIGNED


def _tag(picture: Image.Image, tag: Tag, default: int = -1) -> int:
    """A TIFF tag's first number."""
    value = getattr(picture, "tag_v2", {}).get(tag, default)
    return int(value[0] if isinstance(value, tuple) else value)
