"""Resampling a grid onto its original, a slab at a time, so that only the labels need to fit."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from outsize.serving.geometry.grid_map import GridMap

_VALUES_IN_A_SLAB = 2**20


def restored(grid: Tensor, where: GridMap, finish: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """On the original grid, with its channels first. Floats are interpolated linearly. What it lacks is 0.

    Args:
        finish: Is applied to each slab, such as taking the highest channel. It keeps the number of dimensions.
    """
    if finish and where.is_exact:
        grid, finish = finish(grid), None
    if where.is_identity:
        return grid
    axes = where.axes
    shape = [where.original[axis] for axis in axes] if axes else list(where.original)
    step = max(1, _VALUES_IN_A_SLAB // (len(grid) * max(math.prod(shape[1:]), math.prod(grid.shape[2:]))))
    slabs = _along_axes(grid, where, axes, step) if axes else _oblique(grid, where, step)
    result = None
    for start, slab in zip(range(0, shape[0], step), map(finish, slabs) if finish else slabs, strict=True):
        result = slab.new_empty(len(slab), *shape) if result is None else result
        result[:, start : start + step] = slab
    assert result is not None
    return result.permute(0, *(1 + np.argsort(axes))) if axes else result


def _along_axes(grid: Tensor, where: GridMap, axes: list[int], step: int) -> Iterator[Tensor]:
    """With the grid's own order of axes, so that a spilled one is read from end to end."""
    places = [
        (torch.arange(where.original[axis], dtype=torch.float64) - where.matrix[axis, -1]) / where.matrix[axis, own]
        for own, axis in enumerate(axes)
    ]
    for first in places[0].split(step):
        slab = grid
        for dim, own in enumerate([first, *places[1:]], 1):
            slab = _sampled(slab, dim, own)
        yield slab


def _sampled(grid: Tensor, dim: int, places: Tensor) -> Tensor:
    last, shape = grid.shape[dim] - 1, [-1 if each == dim else 1 for each in range(grid.dim())]
    inside = places.clamp(0, last)
    if not grid.is_floating_point() or torch.equal(inside, inside.round()):
        inside = (inside + 0.5).floor()
    below, start = inside.long(), int(inside.min())
    near = grid.narrow(dim, start, min(last, int(below.max()) + 1) - start + 1)
    values = near.index_select(dim, below - start)
    if (shares := inside - below).any():
        above = near.index_select(dim, (below + 1).clamp(max=last) - start)
        values = values.lerp_(above, shares.to(grid.dtype).view(shape))
    is_outside = (places <= -1) | (places >= last + 1)
    return values.masked_fill_(is_outside.view(shape), 0) if is_outside.any() else values


def _oblique(grid: Tensor, where: GridMap, step: int) -> Iterator[Tensor]:
    back, sizes = torch.from_numpy(np.linalg.inv(where.matrix)), torch.tensor(where.shape)
    source, mode = grid[None].float(), "bilinear" if grid.is_floating_point() else "nearest"
    indices = [torch.arange(size, dtype=torch.float64) for size in where.original]
    for first in indices[0].split(step):
        places = torch.stack(torch.meshgrid(first, *indices[1:], indexing="ij"), -1) @ back[:-1, :-1].T + back[:-1, -1]
        scaled = ((2 * places + 1) / sizes - 1).flip(-1).float()
        values = grid_sample(source, scaled[None], mode, "border", align_corners=False)[0]
        yield values.masked_fill_(((places <= -1) | (places >= sizes)).any(-1), 0).to(grid.dtype)
