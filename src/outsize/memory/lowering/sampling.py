"""`grid_sample`, by chunks of points, each over the bands of the input that it reaches.

With zeros for padding, what the bands give adds up. Other padding is folded into the coordinates first. A band has
coordinates of its own, in fp64, so that each point stays between the same voxels as in the whole input.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
_BAND_OPTIONS = {"padding_mode": _ZEROS, "align_corners": False}
_BYTES_A_POINT, _BYTES_A_VALUE = 200, 48


class _Band(NamedTuple):
    """Some rows of one sample, the points' grid on them, and how that moves with the whole input's grid."""

    rows: slice
    values: Tensor
    grid: Tensor
    slope: Tensor


def forward(call: Call, nbytes: int) -> Tensor:
    source, grid = call["input"], call["grid"]
    result = source.new_empty(*source.shape[:2], *grid.shape[1:-1])
    for sample, points, bands in _chunks(call, nbytes):
        parts = (call.run(input=band.values, grid=band.grid, **_BAND_OPTIONS).flatten(2)[0] for band in bands)
        result[sample].flatten(1)[:, points] = sum(parts, source.new_zeros((), dtype=torch.float64))
    return result


def backward(call: Call, nbytes: int) -> tuple[Tensor | None, Tensor]:
    source, grid, gradients = call["input"], call["grid"], call["grad_output"].flatten(2)
    wide = torch.promote_types(source.dtype, torch.float32)
    to_source = source.new_zeros(source.shape, dtype=wide) if call["output_mask"][0] else None
    to_grid = grid.new_empty(grid.shape)
    for sample, points, bands in _chunks(call, nbytes):
        gradient, total = gradients[sample, :, points].to(torch.float64, copy=True), grid.new_zeros(()).double()
        gradient = gradient.view(1, len(gradient), *[1] * (grid.dim() - 3), -1)
        for band in bands:
            of_band = call.run(grad_output=gradient, input=band.values, grid=band.grid, **_BAND_OPTIONS)
            if to_source is not None:
                to_source[sample, :, band.rows].add_(of_band[0][0].to(wide))
            total = total + of_band[1].flatten(0, -2) * band.slope
        to_grid[sample].flatten(0, -2)[points] = total
    return None if to_source is None else to_source.to(source.dtype), to_grid


def _chunks(call: Call, nbytes: int) -> Iterator[tuple[int, slice, Iterator[_Band]]]:
    source, points = call["input"], call["grid"].flatten(1, -2)
    if not source.numel() or (call["interpolation_mode"] == _BICUBIC and call["padding_mode"] != _ZEROS):
        raise CannotTile
    if call["padding_mode"] != _ZEROS and not points.isfinite().all():  # Each kernel clips NaN in its own way.
        raise CannotTile
    length = max(4, nbytes // (_BYTES_A_POINT + _BYTES_A_VALUE * source.shape[1]))
    for sample in range(len(source)):
        for start in range(0, points.shape[1], length):
            chunk = slice(start, start + length)
            yield sample, chunk, _bands(call, source[sample], points[sample, chunk].clone(), nbytes)


def _bands(call: Call, source: Tensor, grid: Tensor, nbytes: int) -> Iterator[_Band]:
    sizes = torch.tensor(source.shape[:0:-1], device=grid.device)
    voxels, slope = _in_voxels(call, grid, sizes)
    least, most = map(float, voxels[:, -1].nan_to_num().clamp_(-3, source.shape[1] + 3).aminmax())
    reach = 1 + (call["interpolation_mode"] == _BICUBIC)
    first, stop = max(0, math.floor(least) - reach + 1), min(source.shape[1], math.floor(most) + reach + 1)
    # A point that lies exactly on a voxel must not come out just before it.
    voxels = voxels.double().add_(0.5 + 8 * torch.finfo(torch.float64).eps * max(source.shape[1:]))
    height = max(1, nbytes // (source[:, 0].numel() * _BYTES_A_VALUE // 2))
    for start in range(first, stop, height):
        values = source[None, :, (rows := slice(start, min(start + height, stop)))].to(torch.float64, copy=True)
        halves = voxels.new_tensor(values.shape[:1:-1]) / 2
        own = (voxels - voxels.new_tensor([0] * (len(sizes) - 1) + [start])).div_(halves).sub_(1)
        yield _Band(rows, values, own.view(*[1] * len(sizes), *own.shape), slope / halves)


def _in_voxels(call: Call, grid: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates as the kernel rounds them, and their slope."""
    grid, edge = grid.to(torch.promote_types(grid.dtype, torch.float32)), 0 if call["align_corners"] else 0.5
    span = sizes.to(grid.dtype) - 1 + 2 * edge
    voxels, slope = (grid + 1).mul_(span / 2).sub_(edge), span / 2
    if call["padding_mode"] == _REFLECTION:
        distance = (voxels + edge).abs()
        rest, is_mirrored = distance.fmod(span), (distance / span).floor_() % 2 == 1
        slope = torch.where(is_mirrored ^ (voxels < -edge), -slope, slope)
        voxels = (torch.where(is_mirrored, span - rest, rest) - edge).where(span > 0, 0)
    if call["padding_mode"] != _ZEROS:
        slope = slope * ((voxels > 0) & (voxels < sizes - 1))
        voxels = voxels.clamp(min=0).minimum(sizes.to(grid.dtype) - 1)
    return voxels.round() if call["interpolation_mode"] == _NEAREST else voxels, slope
