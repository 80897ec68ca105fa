"""Decoding images: upright, at their own depth, and no larger than is needed."""

import io
import os
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from outsize.data.errors import DataError
from outsize.data.formats import jpeg, tiff
from outsize.data.formats.pixels import ORIENTATION_TAG, Box, Orientation, with_channels
from outsize.data.formats.reader import make_room_for, parsing
from outsize.data.formats.volume import Volume
from outsize.data.storage.store import Store, store_of
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".pbm", *tiff.SUFFIXES)
# Pillow would also hand a PostScript file to Ghostscript, whatever its name.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LOSSLESS_DEPTHS = ("I", "F")
_LARGEST_READ_WHOLE = 16 * MIB
_PNG_DEPTH_AT = 24


@dataclass(frozen=True)
class Encoded:
    """An image as its file has it.

    Attributes:
        store: Has the file, if it is a TIFF that is too large to read whole. `data` is then only its start.
    """

    name: str
    data: bytes
    store: Store | None = None

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def open(self) -> IO[bytes]:
        return self.store.open(self.name) if self.store else io.BytesIO(self.data)

    def picture(self) -> "Picture | tiff.TiffPicture":
        """With its header read. It can be decoded once."""
        return tiff.TiffPicture(self.name, self.open) if self.data.startswith(tiff.MAGIC) else Picture(self)

    def or_stack(self) -> "Encoded | Volume":
        """A TIFF with a third dimension is a scan."""
        return (self.data.startswith(tiff.MAGIC) and tiff.read_stack(self.name, self.open)) or self


def read_encoded(store: Store, name: str) -> Encoded:
    is_large = name.lower().endswith(tiff.SUFFIXES) and store.size(name) > _LARGEST_READ_WHOLE
    if is_large and (start := store.read(name, 0, 4)).startswith(tiff.MAGIC):
        return Encoded(name, start, store)
    return Encoded(name, store.read(name))


def looks_like_an_image(data: bytes) -> bool:
    return data.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8", *tiff.MAGIC)) or data[8:15] == b"WEBPVP8"


class Picture:
    """An image in one of the formats that Pillow reads.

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
            has_exif = "exif" in self._image.info
            self._turn = Orientation.of(self._image.getexif().get(ORIENTATION_TAG, 1) if has_exif else 1)
        self.size = self._turn.size(self._image.height, self._image.width)

    def pixels(
        self, channels: int | None = None, box: Box | None = None, least: tuple[int, ...] | None = None
    ) -> Tensor:
        """Channels first. A JPEG is decoded at a half, a quarter or an eighth if `box` still has the `least` size."""
        image, box = self._image, box or (0, 0, *self.size)
        with parsing(self._name, "an image"):
            if image.mode.startswith(_LOSSLESS_DEPTHS) or self._has_deep_colours():
                return with_channels(self._turn.upright(self._as_stored(box)), channels)
            mode, array = _MODES[channels] if channels else _own_mode(image), None
            if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
                scales = [s for s in (8, 4, 2) if least and box[2] >= s * least[0] and box[3] >= s * least[1]]
                stored, scale = self._turn.as_stored(box, self.size), max(scales, default=1)
                make_room_for(self._name, 6 * image.height * image.width // scale**2)
                array = jpeg.decode(self._data, image.size[::-1], mode, stored, scale)
            if array is None:
                image = self._cropped(box)
                if mode != image.mode:
                    image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
                array = np.array(image)
            return self._turn.upright(array)

    def labels(self, box: Box | None = None) -> Tensor:
        """As a mask: a palette's indices, and not its colours."""
        with parsing(self._name, "an image"):
            pixels = self._turn.upright(self._as_stored(box or (0, 0, *self.size)))
        colours = pixels[: 3 if len(pixels) > 2 else 1]
        if len(colours) > 1 and not (colours == colours[0]).all():
            raise DataError(f"{shown(self._name)} is a mask in colours. Save it with a palette, or as class numbers.")
        return pixels[0]

    def _has_deep_colours(self) -> bool:
        """Pillow would drop their low byte."""
        image = self._image
        if image.format == "PPM":
            _, _, _, arguments = image.tile[0]
            return image.mode == "RGB" and self._data.startswith(b"P6") and str(arguments[-1]) == "65535"
        return image.format == "PNG" and image.mode in ("RGB", "RGBA", "LA") and self._data[_PNG_DEPTH_AT] == 16

    def _as_stored(self, box: Box) -> NDArray[Any]:
        image = self._image
        if not self._has_deep_colours():
            return np.array(self._cropped(box))
        make_room_for(self._name, 16 * image.height * image.width)
        if image.format == "PPM":
            array = np.frombuffer(self._data, ">u2", 3 * image.height * image.width, image.tile[0][2])
        else:
            import imagecodecs

            array = imagecodecs.png_decode(self._data)
        top, left, height, width = self._turn.as_stored(box, self.size)
        return array.reshape(image.height, image.width, -1)[top : top + height, left : left + width]

    def _cropped(self, box: Box) -> Any:
        top, left, height, width = self._turn.as_stored(box, self.size)
        make_room_for(self._name, 10 * self._image.height * self._image.width)
        self._image.load()
        return self._image if box == (0, 0, *self.size) else self._image.crop((left, top, left + width, top + height))


def _own_mode(image: Any) -> str:
    if image.mode in ("1", "L", "LA"):
        return "L" if image.mode == "1" else image.mode
    return "RGBA" if image.has_transparency_data else "RGB"


def read_image(path: str | os.PathLike[str]) -> Tensor:
    """Read an image from a path or a URL, upright and channels first, in the type that it is stored in.

    Palettes and CMYK become RGB. A pyramid gives its largest level, and a TIFF stack has its pages after the channels.

    Raises:
        DataError: The file is missing, damaged or not an image.
    """
    if isinstance(found := read_encoded(*store_of(path)).or_stack(), Volume):
        return found.voxels.reshape(*found.voxels.shape[:3], -1).permute(3, 2, 1, 0).contiguous()
    return found.picture().pixels().contiguous()
