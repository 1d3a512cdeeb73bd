"""How a value lies in memory. The CPU and the GPU use the same layouts, so a copy moves bytes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bnn.packing import WORD_BITS, pack_bits, round_up, unpack_bits
from bnn.values import NO_MARGINS, Margins, Shape

Element = Literal["bit", "uint8", "int16", "int32", "float16", "float32"]
ELEMENT_BITS: dict[Element, int] = {
    "bit": 1,
    "uint8": 8,
    "int16": 16,
    "int32": 32,
    "float16": 16,
    "float32": 32,
}


@dataclass(frozen=True)
class Layout:
    """Images one after another; in each, rows of pixels; in each pixel, `slots` elements.

    Buffers start as zeros, and no kernel writes anything else to the halo or to spare slots, so a
    convolution reads its padding like any other pixel. A slice of a concat has no spare slots: the
    others hold its neighbours, and no convolution reads it.
    """

    shape: Shape
    element: Element
    slots: int
    halo: Margins = NO_MARGINS
    # A uint8 element holds its value less `offset`.
    offset: int = 0
    # Narrow pixels fill their word with their neighbours: a pixel's slots hold the channels of the
    # `span` pixels that start there, in the halo's columns too. Only a Map writes such a layout.
    span: int = 1
    # The slot of channel 0: a concat's inputs are written to slices of one buffer.
    first_slot: int = 0
    # Channel by channel (NCHW) instead. Only a network's input is so, and only a Map reads it.
    planar: bool = False

    @staticmethod
    def dense(shape: Shape, element: Element, offset: int = 0) -> "Layout":
        slots = round_up(shape[2], WORD_BITS) if element == "bit" else shape[2]
        return Layout(shape, element, slots, offset=offset)

    @property
    def is_float(self) -> bool:
        return self.element.startswith("float")

    @property
    def per_word(self) -> int:
        """Elements in a 32-bit word."""
        return WORD_BITS // ELEMENT_BITS[self.element]

    @property
    def pixel_words(self) -> int:
        return self.slots // self.per_word

    @property
    def stored_shape(self) -> Shape:
        top, left, bottom, right = self.halo
        return top + self.shape[0] + bottom, left + self.shape[1] + right, self.slots

    @property
    def strides(self) -> tuple[int, int, int, int]:
        """Elements from one image, row, pixel and channel to the next."""
        rows, columns, slots = self.stored_shape
        if self.planar:
            return rows * columns * slots, columns, 1, rows * columns
        return rows * columns * slots, columns * slots, slots, 1

    @property
    def origin(self) -> int:
        """The element of an image that holds channel 0 of its first pixel inside the halo."""
        _, row, pixel, _ = self.strides
        return self.halo[0] * row + self.halo[1] * pixel + self.first_slot

    @property
    def image_bytes(self) -> int:
        return self.strides[0] * ELEMENT_BITS[self.element] // 8

    @property
    def zero(self) -> int:
        """The value that a stored zero, and so the halo, stands for."""
        return -1 if self.element == "bit" else self.offset

    def encode(self, values: np.ndarray) -> np.ndarray:
        """A row of bytes for each NHWC image, in a layout that a layer's result can have."""
        (top, left, _, _), (height, width, channels) = self.halo, self.shape
        is_bits = self.element == "bit"
        stored = np.zeros((len(values), *self.stored_shape), "int8" if is_bits else self.element)
        slots = slice(self.first_slot, self.first_slot + channels)
        stored[:, top : top + height, left : left + width, slots] = values - self.offset
        if self.planar:
            stored = stored.transpose(0, 3, 1, 2)
        stored = pack_bits(stored) if is_bits else np.ascontiguousarray(stored)
        return stored.reshape(len(values), -1).view(np.uint8)

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Turn the bytes of whole images into NHWC values: int64, or float32."""
        height, width, channels = self.shape
        stored = unpack_bits(raw, 8 * raw.size) if self.element == "bit" else raw.view(self.element)
        if self.planar:
            stored = stored.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        values = stored.reshape(-1, *self.stored_shape)
        values = values[:, self.halo[0] :, self.halo[1] :, self.first_slot :]
        values = values[:, :height, :width, :channels]
        return values.astype(np.float32) if self.is_float else values.astype(np.int64) + self.offset
