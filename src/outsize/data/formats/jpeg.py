"""Decoding no more of a JPEG than a crop needs: at a reduced size, and only down to its last row."""

from typing import Any

import simplejpeg
from numpy.typing import NDArray

from outsize.data.formats.pixels import Box

_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB", "RGBA": "RGBA"}
_SEQUENTIAL, _PROGRESSIVE, _END = (0xC0, 0xC1), 0xC2, b"\xff\xd9"
# Colour is interpolated from the next row of blocks.
_ROWS_OF_CONTEXT = 32


def decode(data: bytes, size: tuple[int, int], mode: str, box: Box, scale: int) -> NDArray[Any] | None:
    """The pixels in `box`, at `1 / scale`. `None` for a file that is unusual or damaged, which Pillow then judges."""
    (rows, columns), (top, left, height, width) = size, box
    if (frame := _frame_header(data)) is None or data.rfind(_END) < frame:
        return None
    if data[frame + 1] in _SEQUENTIAL and (needed := top + height + _ROWS_OF_CONTEXT) < rows:
        # The decoder cannot be told to stop early, but it believes the header.
        view, rows = memoryview(data), needed
        data = b"".join([view[: frame + 5], rows.to_bytes(2), view[frame + 7 :]])
    least = {"min_height": -(-rows // scale), "min_width": -(-columns // scale)}
    try:
        pixels = simplejpeg.decode_jpeg(data, _COLOR_SPACES[mode], strict=False, **least)
    except ValueError:
        return None
    if pixels.shape[:2] != tuple(least.values()):
        return None
    top, left, bottom, right = (round(edge / scale) for edge in (top, left, top + height, left + width))
    return pixels[top:bottom, left:right]


def _frame_header(data: bytes) -> int | None:
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in (*_SEQUENTIAL, _PROGRESSIVE):
            return at
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
