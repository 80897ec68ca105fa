"""Decoding images: upright, at their own depth, and no larger than is needed."""

import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from outsize.data.errors import DataError
from outsize.data.formats import jpeg
from outsize.data.formats.jpeg import Box
from outsize.data.formats.reader import parsing
from outsize.data.storage.store import store_of
from outsize.files.urls import shown

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
# Pillow would also hand a PostScript file to Ghostscript, whatever its name.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112
# For each EXIF orientation: whether to swap the stored axes, and then whether to flip top with bottom, left with right.
_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LOSSLESS_DEPTHS = ("I", "F")


@dataclass(frozen=True)
class Encoded:
    """An image as its file has it."""

    name: str
    data: bytes

    @property
    def nbytes(self) -> int:
        return len(self.data)


def looks_like_an_image(data: bytes) -> bool:
    return data.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8")) or data[8:15] == b"WEBPVP8"


class Picture:
    """An image whose header has been read. It can be decoded once.

    Attributes:
        size: Height and width, when upright.
    """

    def __init__(self, encoded: Encoded) -> None:
        self._name, self._data = encoded.name, encoded.data
        with parsing(self._name, "an image"):
            try:
                self._image: Any = Image.open(io.BytesIO(encoded.data), formats=_FORMATS)
            except UnidentifiedImageError:
                raise ValueError("it is empty" if not encoded.data else "it is in no known format") from None
            self._refuse_stacks()
            is_turned_by_pillow = self._image.format == "TIFF"
            has_exif = "exif" in self._image.info and not is_turned_by_pillow
            self._turn = _TURNS.get(self._image.getexif().get(_ORIENTATION, 1) if has_exif else 1, (0, 0, 0))
        self.size: tuple[int, int] = self._image.size if self._turn[0] else self._image.size[::-1]

    def pixels(
        self, channels: int | None = None, box: Box | None = None, least: tuple[int, ...] | None = None
    ) -> Tensor:
        """Channels first. A JPEG is decoded at a half, a quarter or an eighth if `box` still has the `least` size."""
        image, box = self._image, box or (0, 0, *self.size)
        with parsing(self._name, "an image"):
            is_deep = image.mode.startswith(_LOSSLESS_DEPTHS)
            mode = image.mode if is_deep else _MODES[channels] if channels else _own_mode(image)
            array = None
            if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
                scales = [s for s in (8, 4, 2) if least and box[2] >= s * least[0] and box[3] >= s * least[1]]
                array = jpeg.decode(self._data, image.size[::-1], mode, self._as_stored(box), max(scales, default=1))
            if array is None:
                image = self._cropped(box)
                if mode != image.mode:
                    image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
                array = np.array(image)
            pixels = self._upright(array)
        return pixels.expand(channels, -1, -1) if is_deep and channels else pixels

    def labels(self, box: Box | None = None) -> Tensor:
        """As a mask: a palette's indices, and not its colours."""
        with parsing(self._name, "an image"):
            image = self._cropped(box or (0, 0, *self.size))
            pixels = self._upright(np.array(image))[: 1 if image.mode in ("LA", "PA") else 3]
        if len(pixels) > 1 and not (pixels == pixels[0]).all():
            raise DataError(f"{shown(self._name)} is a mask in colours. Save it with a palette, or as class numbers.")
        return pixels[0]

    def _refuse_stacks(self) -> None:
        if self._image.format == "TIFF" and self._image.is_animated:
            raise DataError(f"{shown(self._name)} is a stack of images. Save it as .npy or NIfTI, or page by page.")

    def _as_stored(self, box: Box) -> Box:
        (swap, flip_rows, flip_columns), (top, left, height, width) = self._turn, box
        top = self.size[0] - top - height if flip_rows else top
        left = self.size[1] - left - width if flip_columns else left
        return (left, top, width, height) if swap else (top, left, height, width)

    def _cropped(self, box: Box) -> Any:
        top, left, height, width = self._as_stored(box)
        self._image.load()
        return self._image if box == (0, 0, *self.size) else self._image.crop((left, top, left + width, top + height))

    def _upright(self, array: NDArray[Any]) -> Tensor:
        array = array.astype(np.uint8 if array.dtype == bool else array.dtype.newbyteorder("="), copy=False)
        array = array.reshape(*array.shape[:2], -1)
        if any(self._turn):
            swap, *flips = self._turn
            axes = tuple(axis for axis in (0, 1) if flips[axis])
            array = np.flip(array.swapaxes(0, 1) if swap else array, axes).copy()
        return torch.from_numpy(np.ascontiguousarray(array)).permute(2, 0, 1)


def _own_mode(image: Any) -> str:
    if image.mode in ("1", "L", "LA"):
        return "L" if image.mode == "1" else image.mode
    return "RGBA" if image.has_transparency_data else "RGB"


def read_image(path: str | os.PathLike[str]) -> Tensor:
    """Read an image from a path or a URL, upright and channels first, in the type that it is stored in.

    Palettes and CMYK become RGB.

    Raises:
        DataError: The file is missing, damaged or not an image.
    """
    store, name = store_of(path)
    return Picture(Encoded(name, store.read(name))).pixels().contiguous()
