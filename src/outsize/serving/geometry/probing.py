"""Finding where a transform moves the points of a grid, by the patterns that it is given to move.

A pattern has only two values, so it is a valid mask and outlasts any change of brightness. What tells the two apart is
the difference between the results for the pattern and for its complement. A guess is checked with one pattern. Without
one, each bit of each index is a pattern, as in a scanner with structured light.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.serving.geometry.grid_map import GridMap, Shape

# Takes a pattern to what the transform makes of it, channels first.
Move = Callable[[Tensor], Tensor]
_MOST_POINTS, _LEAST_SURE = 2**14, 16


def blocks(shape: Shape, step: float = 1) -> Tensor:
    """A pattern that no flip, turn or shift leaves as it is. A block is about four points of a grid with that step."""
    sides = [min(4 * math.ceil(step), max(1, size // 8)) for size in shape]
    counts = [-(-size // side) for size, side in zip(shape, sides, strict=True)]
    pattern = torch.from_numpy(np.random.default_rng(0).integers(0, 2, counts, bool))
    for dim, (size, side) in enumerate(zip(shape, sides, strict=True)):
        pattern = pattern.index_select(dim, torch.arange(size) // side)
    return pattern


def find_map(move: Move, original: Shape, claims: list[GridMap], guesses: list[GridMap]) -> GridMap | None:
    """`None` if the transform is not affine, or turns a pattern into something else.

    Args:
        claims: What the transform itself says. That takes less proof than `guesses`.
    """
    pattern = blocks(original, max(np.divide(sorted(original), sorted(guesses[0].shape))))
    difference = move(pattern) - move(~pattern)
    channel = int(difference.flatten(1).abs().sum(1).argmax())
    seen = difference[channel].nan_to_num()
    if not seen.any():
        return None
    points = _points(seen.shape)
    signs = _signs(seen, points)
    for guess in (*claims, *guesses):
        least = _LEAST_SURE if guess.is_exact or guess in claims else _LEAST_SURE**2
        if guess.shape == seen.shape and _explains(guess, pattern, points, signs, least):
            return guess
    is_seen = seen.abs() > 1e-3 * seen.abs().max()
    spans = [is_seen.movedim(dim, 0).flatten(1).any(1).nonzero()[[0, -1], 0].tolist() for dim in range(seen.dim())]
    # The middle, since padding may mirror the edges.
    middle = _points([high + 1 - low - 2 * ((high + 1 - low) // 4) for low, high in spans])
    middle += [low + (high + 1 - low) // 4 for low, high in spans]
    bits = [
        [_signs((move(plane) - move(~plane))[channel], middle) > 0 for plane in _gray_planes(original, dim)]
        for dim in range(len(original))
    ]
    for is_inverted in (False, True):
        indices = np.stack([_decoded(each, len(middle), is_inverted) for each in bits], 1)
        if not (fitted := _fitted(middle, indices, tuple(seen.shape), original)):
            continue
        is_near = np.abs(_places(fitted, middle) - indices) <= _steps(fitted) + 0.5
        if is_near.all(1).mean() > 0.9 and _explains(fitted, pattern, points, signs, 0):
            return fitted
    return None


def _points(shape: Iterable[int]) -> NDArray[np.int64]:
    sizes = list(shape)
    if np.prod(sizes) <= _MOST_POINTS:
        return np.indices(sizes).reshape(len(sizes), -1).T
    return np.random.default_rng(0).integers(0, sizes, (_MOST_POINTS, len(sizes)))


def _at(grid: Tensor, points: NDArray[Any]) -> NDArray[Any]:
    return grid[tuple(torch.from_numpy(points.T.copy()))].numpy()


def _signs(difference: Tensor, points: NDArray[np.int64]) -> NDArray[Any]:
    return np.sign(_at(difference, points))


def _places(where: GridMap, points: NDArray[np.int64]) -> NDArray[np.float64]:
    return points @ where.matrix[:-1, :-1].T + where.matrix[:-1, -1]


def _steps(where: GridMap) -> NDArray[np.float64]:
    return np.abs(where.matrix[:-1, :-1]).sum(1).clip(1)


def _explains(where: GridMap, pattern: Tensor, points: NDArray[np.int64], signs: NDArray[Any], least: int) -> bool:
    """Whether it agrees, or disagrees, at all points that rounding cannot have taken over the edge of a block."""
    places, last = _places(where, points), np.array(where.original) - 1
    margin = 0 if where.is_exact else _steps(where) / 2 + 1e-3
    neighbours = np.indices([3] * pattern.dim()).reshape(pattern.dim(), -1).T - 1
    around = [_at(pattern, (places + margin * each).round().clip(0, last).astype(int)) for each in neighbours]
    is_sure = ((places > -0.5) & (places < last + 0.5)).all(1) & (np.min(around, 0) == np.max(around, 0))
    if is_sure.sum() < least:
        return False
    agreement = signs[is_sure] * (2 * around[0][is_sure].astype(int) - 1)
    return bool(abs(agreement.sum()) >= (1 if where.is_exact else 0.99) * len(agreement))


def _gray_planes(shape: Shape, dim: int) -> Iterable[Tensor]:
    """From the highest bit down. Neighbours differ in one bit, so interpolating between them gives one of the two."""
    index = torch.arange(shape[dim]).view([-1 if each == dim else 1 for each in range(len(shape))])
    for bit in reversed(range((shape[dim] - 1).bit_length())):
        yield ((index ^ index >> 1) >> bit & 1).bool().expand(shape)


def _decoded(bits: list[NDArray[np.bool_]], count: int, is_inverted: bool) -> NDArray[np.int64]:
    index = np.zeros(count, np.int64)
    for bit in bits:
        index = index << 1 | (index & 1) ^ (bit != is_inverted)
    return index


def _fitted(points: NDArray[np.int64], indices: NDArray[np.int64], shape: Shape, original: Shape) -> GridMap | None:
    """By least squares. Along an axis, the original's edges are then put on the edges of the grid's points."""
    matrix = np.eye(len(shape) + 1)
    matrix[:-1] = np.linalg.lstsq(np.column_stack([points, np.ones(len(points))]), indices, rcond=None)[0].T
    for axis, row in enumerate(matrix[:-1]):
        own = int(np.abs(row[:-1]).argmax())
        step, others = row[own], np.abs(row[:-1]) * shape * (np.arange(len(shape)) != own)
        if abs(step) < 1e-6 or others.max() > max(1, abs(step)) / 2:
            continue
        if abs(abs(step) - 1) * shape[own] < 0.25:
            step = np.sign(step)
            offset = np.round(np.mean(indices[:, axis] - step * points[:, own]))
        else:
            offset = np.mean(indices[:, axis] - step * points[:, own])
            edges = (np.array([0, original[axis]]) - 0.5 - offset) / step + 0.5
            ends, reach = np.array([0, shape[own]])[:: int(np.sign(step))], 1 + 0.5 / abs(step)
            edges = np.where(np.abs(edges - ends) <= reach, ends, edges.round())
            step = original[axis] / (edges[1] - edges[0] or 1)
            offset = -0.5 - step * (edges[0] - 0.5)
        row[:], row[own], row[-1] = 0, step, offset
    return GridMap(matrix, shape, original) if abs(np.linalg.det(matrix)) > 1e-9 else None
