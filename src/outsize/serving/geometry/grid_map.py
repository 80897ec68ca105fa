"""`GridMap`: where the points of one grid lie on another."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class GridMap:
    """A grid that was made of an original one.

    Attributes:
        matrix: Affine. Takes a point's index to its index on the original.
    """

    matrix: NDArray[np.float64]
    shape: Shape
    original: Shape

    @staticmethod
    def stretching(shape: Sequence[int], original: Sequence[int]) -> "GridMap":
        """Both cover the same extent, as after resizing."""
        steps = np.divide(original, shape)
        matrix = np.diag([*steps, 1])
        matrix[:-1, -1] = (steps - 1) / 2
        return GridMap(matrix, tuple(shape), tuple(original))

    @staticmethod
    def padding(shape: Sequence[int], original: Sequence[int], start: Any = 0) -> "GridMap":
        """It begins at that index of the original, and may end before or after that does."""
        matrix = np.eye(len(shape) + 1)
        matrix[:-1, -1] = start
        return GridMap(matrix, tuple(shape), tuple(original))

    def turning(self, original: Shape) -> "GridMap":
        """All of that grid, with only this one's turns and flips. It must not be oblique."""
        matrix = np.eye(len(original) + 1)
        matrix[:-1, :-1] = signs = np.sign(self.matrix[:-1, :-1].round(6))
        matrix[:-1, -1] = (signs.sum(1) < 0) * (np.array(original) - 1)
        return GridMap(matrix, tuple(original[axis] for axis in self.axes or ()), original)

    def extent(self) -> list[slice]:
        """The part of the original that it covers, if it is not oblique."""
        corners = np.array([[*[-0.5] * len(self.shape), 1], [*np.subtract(self.shape, 0.5), 1]])
        ends = (np.sort(self.matrix[:-1] @ corners.T) + 0.5).round().clip(0, np.array(self.original)[:, None])
        return [slice(*each) for each in ends.astype(int).tolist()]

    @staticmethod
    def between(affine: Any, shape: Sequence[int], original_affine: Any, original: Sequence[int]) -> "GridMap":
        """By where both lie in space. Their affines may be of three dimensions though they have two."""
        kept = np.ix_(*[[*range(len(shape)), -1]] * 2)
        matrix = np.linalg.solve(np.asarray(original_affine, float), np.asarray(affine, float))[kept]
        is_whole = np.abs(matrix - matrix.round()) < _ROUNDING / np.array([*shape, 1]).clip(1) * [*[10] * len(shape), 1]
        return GridMap(np.where(is_whole, matrix.round(), matrix), tuple(shape), tuple(original))

    def then(self, earlier: "GridMap") -> "GridMap":
        """On to the grid that the original was itself made of."""
        return GridMap(earlier.matrix @ self.matrix, self.shape, earlier.original)

    @property
    def is_identity(self) -> bool:
        return self.shape == self.original and np.array_equal(self.matrix, np.eye(len(self.matrix)))

    @property
    def is_exact(self) -> bool:
        """Whether each point is one of the original's, as after flips, turns, crops and padding."""
        return bool((self.matrix % 1 == 0).all() and (np.abs(self.matrix[:-1, :-1]).sum(1) == 1).all())

    @property
    def axes(self) -> list[int] | None:
        """For each of its axes, the original's that it runs along. `None` if it is oblique."""
        moves = np.abs(self.matrix[:-1, :-1]) * self.shape > _ROUNDING
        return moves.argmax(0).tolist() if (moves.sum(0) == 1).all() and (moves.sum(1) == 1).all() else None

    def covers_the_original(self) -> bool:
        corners = np.array([[*corner, 1] for corner in itertools.product(*((0, n - 1) for n in self.original))])
        places = np.linalg.solve(self.matrix, corners.T)[:-1].T
        return bool(((places > -1) & (places < self.shape)).all())
