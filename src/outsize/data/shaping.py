"""Bringing images and scans to the shape that a model takes, and their masks along with them."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from outsize.data.arrays import Unread, as_tensor, is_numeric
from outsize.data.errors import DataError
from outsize.data.formats.boxes import Objects
from outsize.data.formats.images import Encoded
from outsize.data.formats.pixels import WHITE, Box
from outsize.data.formats.tiff import Stack
from outsize.data.formats.volume import Volume

_WIDEST_CROP = 4 / 3
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
# Resampling in float32 leaves whole labels this far off.
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class Origin:
    """The grid that an input has in its file.

    Attributes:
        affine: Of a scan.
    """

    shape: tuple[int, ...]
    affine: NDArray[np.float64] | None = None


@dataclass(eq=False)
class Shaping:
    """Decodes and resizes a sample, by the options of `data.open`.

    Attributes:
        most_bytes: The largest that a sample has been on the way.
        notes_origins: A sample also gets its `Origin`.
    """

    size: int | tuple[int, ...] | None = None
    random_crop: tuple[float, float] | None = None
    spacing: tuple[float, ...] | None = None
    channels: int = 3
    channels_last: bool = False
    raw: bool = False
    most_bytes: int = 0
    notes_origins: bool = False

    def shape(self, record: dict[str, Any], where: str, seed: int | None) -> dict[str, Any]:
        """With no seed, a random crop is the largest one in the middle."""
        given, target = record.get("input"), record.get("target")
        shaped: dict[str, Any] = {}
        if {type(each) is Encoded for each in (given, target) if isinstance(each, Encoded | Volume)} == {True, False}:
            raise DataError(f"{where}: one is a flat image and the other a scan or a stack. Save both alike.")
        if isinstance(given, Encoded):
            shaped = self._image(given, target, where, seed)
        elif self.random_crop:
            raise DataError(f"`random_crop` is for images, and the input of {where} is none. Crop it in a transform.")
        elif isinstance(given, Volume):
            shaped = self._scan(given, target, where)
        elif self.size and _is_array(given):
            shaped = self._array(as_tensor(given), target, where)
        elif self.size:
            raise DataError(
                f"`size` is for an input that is an image, a scan or an array. Name that of {where} with `input`."
            )
        if self.spacing and not isinstance(given, Volume):
            raise DataError(f"`spacing` is for scans, and the input of {where} is none. Give a `size`.")
        if self.channels_last and shaped and not _is_array(given):
            grids = [key for key in ("input", "target") if getattr(shaped.get(key), "ndim", 0) == shaped["input"].dim()]
            shaped |= {key: shaped[key].movedim(0, -1) for key in grids}
        return {key: _plain(value) for key, value in record.items() if key not in shaped} | shaped

    def _image(self, encoded: Encoded, target: Any, where: str, seed: int | None) -> dict[str, Any]:
        picture, size = encoded.picture(), self._size(2, where)
        box = _crop(picture.size, size, self.random_crop, seed) if self.random_crop and size else None
        has_mask = isinstance(target, Encoded) or (_is_array(target) and target.shape[-2:] == picture.size)
        # A reduced image's pixels would not line up with its mask's.
        pixels = picture.pixels(self.channels, box, None if has_mask else size)
        self.most_bytes = max(self.most_bytes, pixels.nbytes, 4 * min(math.prod(picture.size), 64 * pixels[0].numel()))
        stored, pixels = pixels.dtype, _resized(pixels, size)
        if not self.raw and pixels.dtype != torch.float32:
            pixels = pixels.to(
                torch.float32, memory_format=torch.preserve_format if self.channels_last else torch.contiguous_format
            )
        shaped: dict[str, Any] = {"input": pixels if self.raw or stored not in WHITE else pixels / WHITE[stored]}
        if self.notes_origins and not box:
            shaped["origin"] = Origin(picture.size)
        if isinstance(target, Encoded):
            if (mask := target.picture()).size != picture.size:
                raise DataError(
                    f"{where}: the image is {list(picture.size)} and its mask is {list(mask.size)}. Resize one."
                )
            shaped["target"] = self._labels(mask.labels(box), size)
        elif isinstance(target, Objects):
            shaped["target"] = _boxes(target, picture.size, size, where, is_cropped=bool(self.random_crop))
        elif has_mask:
            top, left, height, width = box or (0, 0, *picture.size)
            shaped["target"] = self._labels(as_tensor(target)[..., top : top + height, left : left + width], size)
        return shaped

    def _scan(self, volume: Volume, mask: Any, where: str) -> dict[str, Any]:
        self.most_bytes = max(self.most_bytes, 8 * volume.voxels.numel())
        if _is_array(mask) and len(mask.shape) >= 3:
            is_by_pages = isinstance(volume, Stack) and mask.shape == volume.voxels.shape[2::-1]
            mask = Volume(as_tensor(mask).permute(2, 1, 0) if is_by_pages else as_tensor(mask), volume.affine)
        elif (
            isinstance(volume, Stack) and isinstance(mask, Stack) and not (volume.is_calibrated and mask.is_calibrated)
        ):
            mask = Volume(mask.voxels, volume.affine)
        origin, volume = Origin(tuple(volume.voxels.shape[:3]), volume.affine), volume.in_ras()
        own, size = volume.voxels.shape[:3], self._size(3, where)
        if self.spacing:
            size = tuple(
                max(1, round(n * old / new)) for n, old, new in zip(own, volume.spacing, self.spacing, strict=True)
            )
        voxels = volume.voxels[None] if volume.voxels.dim() == 3 else volume.voxels.movedim(3, 0)
        steps = np.divide(own, size or own)
        regrid = np.vstack([np.column_stack([np.diag(steps), (steps - 1) / 2]), [0, 0, 0, 1]])
        shaped: dict[str, Any] = {"input": _resized(voxels if self.raw else voxels.float(), size)}
        shaped["affine"] = torch.from_numpy(volume.affine @ regrid)
        shaped |= {"origin": origin} if self.notes_origins else {}
        if isinstance(mask, Volume):
            if fault := volume.disagreement(mask := mask.in_ras()):
                raise DataError(
                    f"{where}: the scan and its mask disagree, since {fault}. Resample the mask to the scan."
                )
            shaped["target"] = self._labels(
                mask.voxels if mask.voxels.dim() == 3 else mask.voxels.movedim(3, 0), size, mask.scale
            )
        return shaped

    def _array(self, array: Tensor, target: Any, where: str) -> dict[str, Any]:
        if not isinstance(self.size, tuple) or array.dim() - len(self.size) not in (0, 1):
            raise DataError(
                f"For the array of {where}, {list(array.shape)}, `size` needs a number for each spatial dimension."
            )
        size, has_channels = self.size, array.dim() > len(self.size)

        def around(resize: Any, grid: Tensor) -> Tensor:
            is_last = self.channels_last and grid.dim() > len(size)
            return resize(grid.movedim(-1, 0), size).movedim(0, -1) if is_last else resize(grid, size)

        own = array.shape[:-1] if has_channels and self.channels_last else array.shape[has_channels:]
        shaped: dict[str, Any] = {"input": around(_resized, array) if has_channels else _resized(array[None], size)[0]}
        shaped |= {"origin": Origin(tuple(own))} if self.notes_origins else {}
        if _is_array(target) and own in (target.shape, target.shape[:-1] if self.channels_last else target.shape[1:]):
            shaped["target"] = around(_nearest, as_tensor(target))
        return shaped

    def _labels(self, mask: Tensor, size: tuple[int, ...] | None, scale: float = 0) -> Tensor:
        """Class numbers, unless some are further from whole than storing them in steps of `scale` explains."""
        is_soft = False
        if mask.is_floating_point():
            is_soft = not (mask - (whole := mask.round())).abs().max() <= min(scale / 2, 0.45) + _ROUNDING
            mask = mask if is_soft else whole
        mask = _nearest(mask, size)
        return mask if self.raw else mask.float() if is_soft else mask.long()

    def _size(self, dimensions: int, where: str) -> tuple[int, ...] | None:
        if isinstance(self.size, tuple) and len(self.size) != dimensions:
            raise DataError(f"`size` has {len(self.size)} numbers, and {where} has {dimensions} spatial dimensions.")
        return (self.size,) * dimensions if isinstance(self.size, int) else self.size


def _boxes(
    objects: Objects, own: tuple[int, int], size: tuple[int, ...] | None, where: str, *, is_cropped: bool
) -> dict[str, Tensor]:
    """As torchvision's detectors take them: corners in pixels, and none without an area."""
    if is_cropped:
        raise DataError("`random_crop` does not move boxes. Give the job `augment=outsize.Augment(crop=...)`.")
    if objects.size and objects.size != tuple(own):
        raise DataError(
            f"{where} is {list(own)} when upright, and its boxes are for {list(objects.size)}. "
            "It was resized or turned after it was annotated, so correct one of them."
        )
    corners = objects.corners.clip(0, 1) * np.tile((size or own)[::-1], 2)
    has_area = (corners[:, 2:] > corners[:, :2]).all(1)
    return {"boxes": torch.from_numpy(corners[has_area]).float(), "labels": torch.from_numpy(objects.labels[has_area])}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray | Unread) and is_numeric(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Encoded):
        return value.picture().pixels()
    return value if isinstance(value, Unread) else as_tensor(value)


def _resized(grid: Tensor, size: tuple[int, ...] | None) -> Tensor:
    """Channels first. The type stays."""
    if size is None or grid.shape[1:] == size:
        return grid
    is_native = grid.dtype in (torch.float32, torch.float64) or (grid.dtype == torch.uint8 and len(size) == 2)
    # Moving the axes back and forth keeps a channels-last layout plain to torch.
    batch = (grid if is_native else grid.float()).movedim(0, -1)[None].movedim(-1, 1)
    resized = interpolate(batch, size, mode=_LINEAR[len(size)], antialias=len(size) == 2)[0]
    return resized if is_native else (resized if grid.is_floating_point() else resized.round()).to(grid.dtype)


def _nearest(grid: Tensor, size: tuple[int, ...] | None) -> Tensor:
    """In the last dimensions, for any type."""
    array = grid.numpy()
    for axis, count in enumerate(size or (), grid.dim() - len(size or ())):
        array = array.take((2 * np.arange(count) + 1) * array.shape[axis] // (2 * count), axis)
    return torch.from_numpy(array)


def _crop(own: tuple[int, int], size: tuple[int, ...], shares: tuple[float, float], seed: int | None) -> Box:
    """A share of the area, within 4:3 of the shape of `size`, as in the usual recipe for ImageNet."""
    (rows, columns), ratio, generator = own, size[1] / size[0], random.Random(seed or 0)
    for _ in range(0 if seed is None else 10):
        area, aspect = rows * columns * generator.uniform(*shares), ratio * _WIDEST_CROP ** generator.uniform(-1, 1)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            return generator.randint(0, rows - height), generator.randint(0, columns - width), height, width
    height, width = max(1, min(rows, round(columns / ratio))), max(1, min(columns, round(rows * ratio)))
    return (rows - height) // 2, (columns - width) // 2, height, width
