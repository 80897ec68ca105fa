"""Finding where a transform moves the points of a grid, by the patterns that it is given to move.

A pattern has only two values, so it is a valid mask and outlasts any change of brightness. What tells the two apart is
the difference between the results for the pattern and for its complement. A guess is checked with one pattern. Without
one, each bit of each index is a pattern, as in a scanner with structured light.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.serving.geometry.grid_map import GridMap, Shape

# Takes a pattern to what the transform makes of it, channels first.
Move = Callable[[Tensor], Tensor]
_BLOCKS, _MOST_POINTS, _LEAST_SURE = 8, 2**14, 0.05


def blocks(shape: Shape) -> Tensor:
    """A pattern that no flip, turn or shift leaves as it is."""
    counts = [min(size, _BLOCKS) for size in shape]
    pattern = torch.from_numpy(np.random.default_rng(0).permutation(np.prod(counts)).reshape(counts) % 2 == 0)
    for dim, (size, count) in enumerate(zip(shape, counts, strict=True)):
        pattern = pattern.index_select(dim, torch.arange(size) * count // size)
    return pattern


def find_map(move: Move, original: Shape, guesses: Iterable[GridMap]) -> GridMap | None:
    """`None` if the transform is not affine, or turns a pattern into something else."""
    pattern = blocks(original)
    difference = move(pattern) - move(~pattern)
    channel = int(difference.flatten(1).abs().sum(1).argmax())
    seen = difference[channel].nan_to_num()
    if not seen.any():
        return None
    points = _points(seen.shape)
    signs = _signs(seen, points)
    for guess in guesses:
        if guess.shape == seen.shape and _explains(guess, pattern, points, signs):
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
        if (fitted := _fitted(middle, indices, tuple(seen.shape), original)) and _explains(
            fitted, pattern, points, signs
        ):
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


def _explains(guess: GridMap, pattern: Tensor, points: NDArray[np.int64], signs: NDArray[Any]) -> bool:
    """Whether it agrees, or disagrees, at all points that rounding cannot have taken over the edge of a block."""
    places = points @ guess.matrix[:-1, :-1].T + guess.matrix[:-1, -1]
    margin = 0 if guess.is_exact else np.abs(guess.matrix[:-1, :-1]).sum(1).clip(1) / 2 + 1e-3
    is_inside = ((places > -0.5) & (places < np.array(guess.original) - 0.5)).all(1)
    corners = np.indices([2] * pattern.dim()).reshape(pattern.dim(), -1).T * 2 - 1
    around = [
        _at(pattern, (places + margin * c).round().clip(0, np.array(guess.original) - 1).astype(int)) for c in corners
    ]
    is_sure = is_inside & (np.min(around, 0) == np.max(around, 0)) & ((signs != 0) | guess.is_exact)
    if not is_sure.sum() > _LEAST_SURE * is_inside.sum() or len(set(around[0][is_sure])) < 2:
        return False
    agreement = np.mean(signs[is_sure] * (2 * around[0][is_sure].astype(int) - 1))
    return bool(abs(agreement) >= (1 if guess.is_exact else 0.97))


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
