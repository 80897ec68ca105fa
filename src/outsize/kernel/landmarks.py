"""Choosing the rows whose features span an approximation."""

import warnings
from typing import Any

from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from outsize.kernel.clustering import Lloyd
from outsize.kernel.kernels import Kernel
from outsize.kernel.rows import FLOATS, Array, Rows
from outsize.kernel.workspace import Workspace

_LEAST_ROWS, _MOST_EXACT_ROWS = 10_000, 2000
_WAYS = ("uniform", "kmeans", "kernel_kmeans")
# More rows or iterations would move the landmarks, and hardly improve them.
_ROWS_PER_LANDMARK, _ITERATIONS, _TOLERANCE = 25, 15, 1e-3


def basis_size(clusters: int) -> int:
    return min(max(256, 2 * clusters), 1024)


def choose(
    way: Any, count: int, rows: Rows, kernel: Kernel, generator: Any, work: Workspace
) -> tuple[Array, Array | None]:
    """The landmarks, and their indices if they are rows."""
    if not isinstance(way, str):
        if (given := check_array(way, dtype=FLOATS, copy=True, input_name="landmarks")).shape[1] != rows.columns:
            raise ValueError(f"`landmarks` has {given.shape[1]} features, but X has {rows.columns}.")
        return given, None
    if way not in _WAYS:
        raise ValueError(f"`landmarks` is an array or one of {', '.join(map(repr, _WAYS))}, not {way!r:.60}.")
    if way == "uniform" or count >= len(rows):
        work.require(8 * len(rows), "Drawing landmarks", "")
        return rows.take(indices := generator.permutation(len(rows))[:count]), indices
    size = min(len(rows), max(_LEAST_ROWS, _ROWS_PER_LANDMARK * count))
    work.require(8 * (len(rows) + 4 * size * rows.columns), "Clustering for landmarks")
    indices, points = rows.sample(size, generator)
    if way == "kmeans":
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Landmarks may repeat.
            found = KMeans(count, n_init=1, max_iter=_ITERATIONS, tol=_TOLERANCE, random_state=generator).fit(points)
        return found.cluster_centers_, None
    basis = None if len(points) <= _MOST_EXACT_ROWS else Rows(points).sample(basis_size(count), generator)[1]
    lloyd = Lloyd(kernel, points, basis, count, work)
    medoids = lloyd.run(lloyd.first_labels(lloyd.seeds(generator)), _ITERATIONS, _TOLERANCE).medoids()
    return points[medoids], indices[medoids]
