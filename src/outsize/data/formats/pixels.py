"""What all image formats share: turning pixels upright, and giving them a number of channels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.data.arrays import as_tensor

Box = tuple[int, int, int, int]  # Top, left, height and width.
ORIENTATION_TAG = 0x0112
WHITE = {torch.uint8: 255, torch.uint16: 65535}
_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_LUMA = (0.299, 0.587, 0.114)


class Orientation(NamedTuple):
    """From stored to upright: whether to swap the axes, and then to flip top with bottom, and left with right."""

    swaps: int = 0
    flips_rows: int = 0
    flips_columns: int = 0

    @staticmethod
    def of(tag: int) -> "Orientation":
        """By the number that EXIF and TIFF have for it."""
        return Orientation(*_TURNS.get(tag, ()))

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return (columns, rows) if self.swaps else (rows, columns)

    def as_stored(self, box: Box, upright_size: tuple[int, int]) -> Box:
        top, left, height, width = box
        top = upright_size[0] - top - height if self.flips_rows else top
        left = upright_size[1] - left - width if self.flips_columns else left
        return (left, top, width, height) if self.swaps else (top, left, height, width)

    def upright(self, array: NDArray[Any]) -> Tensor:
        """From channels last, or none, to channels first."""
        array = array.astype(np.uint8) if array.dtype == bool else array
        array = array.reshape(*array.shape[:2], -1)
        if any(self):
            axes = tuple(axis for axis in (0, 1) if self[1 + axis])
            array = np.flip(array.swapaxes(0, 1) if self.swaps else array, axes).copy()
        return as_tensor(np.ascontiguousarray(array)).permute(2, 0, 1)


def with_channels(pixels: Tensor, channels: int | None) -> Tensor:
    """Grey or RGB, with or without alpha, as grey (1), RGB (3) or RGBA (4). The type stays."""
    if channels in (None, len(pixels)):
        return pixels
    colours, alpha = pixels[: 3 if len(pixels) > 2 else 1], pixels[-1:] if len(pixels) % 2 == 0 else None
    if channels == 1 and len(colours) == 3:
        grey = torch.tensordot(torch.tensor(_LUMA, dtype=torch.float64), colours.double(), 1)[None]
        return (grey if pixels.is_floating_point() else grey.round()).to(pixels.dtype)
    if channels != 4:
        return colours.expand(channels or 1, -1, -1)
    alpha = torch.full_like(pixels[:1], WHITE.get(pixels.dtype, 1)) if alpha is None else alpha
    return torch.cat([colours.expand(3, -1, -1), alpha])
