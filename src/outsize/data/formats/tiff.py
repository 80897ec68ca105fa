"""TIFF through tifffile: images of any type and number of bands, pyramids, and stacks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from outsize.data.arrays import as_tensor, torch_dtype
from outsize.data.errors import DataError
from outsize.data.formats.pixels import ORIENTATION_TAG, WHITE, Box, Orientation, with_channels
from outsize.data.formats.reader import check_size, logged_errors_raised, make_room_for, parsing
from outsize.data.formats.volume import MILLIMETRES, Volume
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

SUFFIXES = (".tif", ".tiff", ".btf", ".svs")
MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
Opener = Callable[[], IO[bytes]]
# tifffile's letters for what may be a third dimension, the likeliest first.
_DEPTH_AXES = "ZIQT"
_BY_SEGMENTS_FROM, _PIECE_BYTES = 16 * MIB, 2 * MIB
_WHITE_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 2, 3, 5, 6, 8
_JPEG, _PREMULTIPLIED = (6, 7, 33007, 34892), 1


class TiffPicture:
    """A flat image, or a pyramid of one.

    Attributes:
        size: Height and width of its largest level, when upright.
        levels: Likewise, of each.
        resolution: What tifffile takes to write the same size of pixels.
    """

    def __init__(self, name: str, opener: Opener) -> None:
        self._name, self._opener = name, opener
        with _series(name, opener) as series:
            if _depth_axis(series):
                raise DataError(f"{shown(name)} is a stack of images, where one image belongs. Save it page by page.")
            page = series.keyframe
            self._turn = Orientation.of(int(page.tags.valueof(ORIENTATION_TAG, 1)))
            self.levels = [
                self._turn.size(each.keyframe.imagelength, each.keyframe.imagewidth) for each in series.levels
            ]
            self.resolution = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        self.size = self.levels[0]

    def pixels(
        self, channels: int | None = None, box: Box | None = None, least: tuple[int, ...] | None = None
    ) -> Tensor:
        """Channels first, from the smallest level at which `box` still has the `least` size."""
        box = box or (0, 0, *self.size)
        suiting = [at for at, size in enumerate(self.levels) if least and _is_enough(self._scaled(box, size), least)]
        with _series(self._name, self._opener) as series:
            level = series.levels[at := max(suiting, default=0)]
            pixels = self._read(level, self._scaled(box, self.levels[at]), self.levels[at])
            pixels, are_colours = _as_seen(level.keyframe, pixels)
        if are_colours:
            return with_channels(pixels, channels)
        if channels not in (None, 3, len(pixels)):  # 3 is the default, and says nothing.
            raise DataError(f"{shown(self._name)} has {len(pixels)} bands, which are no colours. Leave out `channels`.")
        return pixels

    def labels(self, box: Box | None = None) -> Tensor:
        """As a mask: a palette's indices, and not its colours. Bands that are no colours stay, channels first."""
        with _series(self._name, self._opener) as series:
            page, pixels = series.keyframe, self._read(series, box or (0, 0, *self.size), self.size)
            if not _has_colours(page, len(pixels)):
                return pixels
        colours = pixels[: 3 if len(pixels) > 2 else 1]
        if len(colours) > 1 and not (colours == colours[0]).all():
            raise DataError(f"{shown(self._name)} is a mask in colours. Save it with a palette, or as class numbers.")
        return pixels[0]

    def _scaled(self, box: Box, size: tuple[int, int]) -> Box:
        top, left, height, width = (edge * size[at % 2] // self.size[at % 2] for at, edge in enumerate(box))
        return top, left, max(1, height), max(1, width)

    def _read(self, level: Any, box: Box, size: tuple[int, int]) -> Tensor:
        top, left, height, width = self._turn.as_stored(box, size)
        if level.nbytes >= _BY_SEGMENTS_FROM and not any(self._turn):
            return _by_segments(self._name, level, box)
        return self._turn.upright(_whole(self._name, level, "YX")[top : top + height, left : left + width])


class Stack(Volume):
    """The pages of a TIFF, with the axes x, y and z."""

    @property
    def is_calibrated(self) -> bool:
        return self.spacing != (1, 1, 1)


def read_stack(name: str, opener: Opener) -> Stack | None:
    """`None` if the file is a flat image."""
    with _series(name, opener) as series:
        if not (depth := _depth_axis(series)):
            return None
        voxels = _whole(name, series, "XY" + depth)
        voxels = voxels.astype(np.uint8) if voxels.dtype == bool else voxels
        affine = np.diag([*_spacing(series.parent, series.keyframe), 1])
        return Stack(as_tensor(voxels[..., 0] if voxels.shape[3] == 1 else voxels), affine)


@contextmanager
def _series(name: str, opener: Opener) -> Iterator[Any]:
    """The file's one image, without thumbnails and the labels of slides."""
    import tifffile

    # Where tifffile only logs the damage, it would go on with fewer pages.
    with parsing(name, "TIFF"), logged_errors_raised("tifffile"), opener() as stored:
        file = tifffile.TiffFile(stored)
        if len(file.series) > 1 and file.is_shaped:  # Pages that were appended one by one each claim to be alone.
            stored.seek(0)
            file = tifffile.TiffFile(stored, is_shaped=False)
        elif _has_stale_description(file):
            stored.seek(0)
            file = tifffile.TiffFile(stored, is_imagej=False, is_ome=False)
        first, *others = [each for each in file.series if not each.keyframe.is_mask] or [None]
        if first is None:
            raise ValueError("it has no image")
        if any(2 * each.keyframe.size > first.keyframe.size and not each.keyframe.is_reduced for each in others):
            raise DataError(f"{shown(name)} has {1 + len(others)} separate images. Save each in a file of its own.")
        yield first


def _has_stale_description(file: Any) -> bool:
    """A page that was taken out of a stack may still tell of it. ImageJ also stores a large stack as one page."""
    if not (file.is_ome or file.is_imagej) or len(file.pages) > 1:
        return False
    claimed = (file.imagej_metadata or {}).get("images", 1) * file.pages.first.nbytes
    return file.is_ome or not file.pages.first.is_final or claimed > file.filehandle.size


def _depth_axis(series: Any) -> str:
    sizes = list(zip(series.axes, series.shape, strict=True))
    return next((axis for axis in _DEPTH_AXES if any(own == axis and size > 1 for own, size in sizes)), "")


def _whole(name: str, series: Any, spatial: str) -> NDArray[Any]:
    """With those axes first, and all others in one after them."""
    check_size(name, series.nbytes)
    make_room_for(name, 2 * series.nbytes)
    for page in series.pages if series.dataoffset is None else ():
        _require_segments(page)
    lengths = list(zip(series.axes, series.shape, strict=True))
    places = [max(range(len(lengths)), key=lambda at: (lengths[at][0] == axis, lengths[at][1] > 1)) for axis in spatial]
    array = np.moveaxis(series.asarray(maxworkers=1), places, range(len(spatial)))
    return array.reshape(*array.shape[: len(spatial)], -1)


def _by_segments(name: str, level: Any, box: Box) -> Tensor:
    """A tile or a strip at a time, into a tensor that a budget can spill."""
    key, (top, left, height, width) = level.keyframe, box
    dtype = np.dtype(np.uint8) if level.dtype == bool else level.dtype
    bands = key.samplesperpixel
    check_size(name, len(level.pages) * bands * height * width * dtype.itemsize)
    pixels = torch.zeros(len(level.pages) * bands, height, width, dtype=torch_dtype(np.empty(0, dtype)))
    for number, page in enumerate(level.pages):
        for band, row, column, segment in _segments(name, page):
            rows = range(max(top, row), min(top + height, row + segment.shape[0]))
            columns = range(max(left, column), min(left + width, column + segment.shape[1]))
            if rows and columns:
                part = segment[rows.start - row : rows.stop - row, columns.start - column : columns.stop - column]
                place = pixels[number * bands + band :, rows.start - top :, columns.start - left :]
                place[: part.shape[2], : len(rows), : len(columns)] = as_tensor(part.astype(dtype, copy=False)).permute(
                    2, 0, 1
                )
    return pixels


def _segments(name: str, page: Any) -> Iterator[tuple[int, int, int, NDArray[Any]]]:
    """The first band, row and column of each piece, and its pixels. Neighbouring tiles come joined."""
    _require_segments(page)
    key = page.keyframe
    planes, _, rows, columns, bands = key.shaped
    if key.is_final:  # Often one strip, and so cut here.
        step, dtype = max(1, _PIECE_BYTES * planes * rows // key.nbytes), key.dtype.newbyteorder(page.parent.byteorder)
        page.parent.filehandle.seek(page.dataoffsets[0])
        for plane, row in ((plane, row) for plane in range(planes) for row in range(0, rows, step)):
            count = min(step, rows - row) * columns * bands
            yield plane, row, 0, page.parent.filehandle.read_array(dtype, count).reshape(-1, columns, bands)
        return
    tiles, tile_bytes = [], math.prod(key.chunks) * key.dtype.itemsize
    make_room_for(name, at_work := 4 * max(tile_bytes, _PIECE_BYTES))
    for tile, (plane, _, row, column, _), shape in page.segments(maxworkers=1, sort=False, buffersize=_PIECE_BYTES):
        tiles.append(np.zeros(shape[1:], key.dtype) if tile is None else tile[0])
        if column + shape[2] >= columns or len(tiles) * tile_bytes >= _PIECE_BYTES:
            yield plane, row, column - (len(tiles) - 1) * shape[2], np.concatenate(tiles, 1)
            tiles = []
            make_room_for(name, at_work)


def _require_segments(page: Any) -> None:
    if page is None:
        raise ValueError("a page is missing, or is in another file")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("it is cut short")


def _has_colours(page: Any, bands: int) -> bool:
    """Whether it is grey or in colour, with nothing more but alpha."""
    extra = [int(each) for each in page.extrasamples]
    own = {_RGB: 3, _YCBCR: 3, _LAB: 3, _CMYK: 4}.get(page.photometric, 1)
    return bands == page.samplesperpixel and (
        bands == own or (bands == own + 1 and extra != [0] and (own > 1 or bool(extra)))
    )


def _as_seen(page: Any, pixels: Tensor) -> tuple[Tensor, bool]:
    """Grey with 0 for black, or RGB. And whether it is either."""
    if not _has_colours(page, len(pixels)):
        return pixels, False
    kind, bits = page.photometric, page.bitspersample
    if kind == _PALETTE:
        colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return as_tensor(colours.astype(np.uint8))[:, pixels[0].int()], True
    white = WHITE.get(pixels.dtype, 1)
    if kind == _CMYK:
        colours = (white - pixels[:3].float()) * (white - pixels[3:4].float()) / white
        return torch.cat([_like(pixels, colours), pixels[4:]]), True
    if _PREMULTIPLIED in page.extrasamples:
        colours = (pixels[:-1].float() * white / pixels[-1:].float()).nan_to_num(0, 0, 0)
        return torch.cat([_like(pixels, colours.clamp(max=white) if white > 1 else colours), pixels[-1:]]), True
    mode = {_LAB: "LAB", _YCBCR: None if page.compression in _JPEG else "YCbCr"}.get(kind)
    if mode and bits == 8:
        image = Image.frombytes(mode, (pixels.shape[2], pixels.shape[1]), pixels[:3].permute(1, 2, 0).numpy().tobytes())
        return as_tensor(np.array(image.convert("RGB"))).permute(2, 0, 1), True
    if kind == _WHITE_IS_ZERO and page.dtype.kind in "bu":
        pixels = torch.cat([(2**bits - 1 - pixels[:1].long()).to(pixels.dtype), pixels[1:]])
    return (pixels * (255 // (2**bits - 1)) if bits < 8 else pixels), not mode


def _like(pixels: Tensor, values: Tensor) -> Tensor:
    return (values if pixels.is_floating_point() else values.round()).to(pixels.dtype)


def _is_enough(box: Box, least: tuple[int, ...]) -> bool:
    return box[2] >= least[0] and box[3] >= least[1]


def _spacing(file: Any, page: Any) -> list[float]:
    """In millimetres, as OME or ImageJ states it. Other files have only a printer's resolution."""
    spacing = [1.0] * 3
    if file.is_ome and (pixels := ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")) is not None:
        sizes = [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XYZ"]
        is_stated = any(size for size, _ in sizes)
        spacing = [float(size or 1) * MILLIMETRES.get(unit, 1) for size, unit in sizes] if is_stated else spacing
    elif about := file.imagej_metadata:
        units = [about.get(key, about.get("unit")) for key in ("unit", "yunit", "zunit")]
        sizes_in_units = [*(1 / (each or 1) for each in page.resolution), about.get("spacing", 1)]
        spacing = [abs(size) * MILLIMETRES.get(unit, 1) for size, unit in zip(sizes_in_units, units, strict=True)]
    return [each if 0 < each < math.inf else 1 for each in spacing]
