"""`KernelKMeans`."""

from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClusterMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from outsize.data.errors import check_choice
from outsize.kernel.clustering import Centres, Lloyd, fill_empty_clusters
from outsize.kernel.estimator import KernelEstimator
from outsize.kernel.kernels import checked_finite
from outsize.kernel.landmarks import basis_size
from outsize.kernel.rows import Array, Rows
from outsize.kernel.workspace import Workspace

_MOST_EXACT_ROWS = 10_000


class KernelKMeans(ClusterMixin, KernelEstimator):  # type: ignore[misc]
    """K-means in a kernel's feature space, in blocks. No cluster is empty.

    Args:
        algorithm: `"exact"` takes time with the square of the rows, and keeps them all. `"nystroem"` keeps the centres
            in the span of `n_components` rows. `"auto"` is exact up to 10,000 rows.
        max_samples: With `"nystroem"`, the centres are found on this many rows, or on all for `None`.
        init: `"k-means++"`, or an array with a point for each cluster.
        n_init: The best of this many starts is kept.
        tol: It ends when the inertia falls by less than this share, or when no label changes.
        memory: A limit, in any form that `budget` takes.
        device: Such as `"cuda"`.

    Attributes:
        labels_: Of the rows that it was fitted on.
        inertia_: The sum of their squared distances to their centres.
        components_: The rows that the centres are made of.
    """

    _not_saved = ("labels_",)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        kernel: Any = "rbf",
        gamma: float | None = None,
        coef0: float | None = None,
        degree: float | None = None,
        kernel_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        n_components: int | None = None,
        max_samples: int | None = 200_000,
        init: Any = "k-means++",
        n_init: int = 3,
        max_iter: int = 100,
        tol: float = 1e-4,
        random_state: Any = None,
        memory: int | str = "auto",
        device: str | None = None,
    ) -> None:
        self.n_clusters, self.algorithm = n_clusters, algorithm
        self.n_components, self.max_samples = n_components, max_samples
        self.kernel, self.kernel_params = kernel, kernel_params
        self.gamma, self.coef0, self.degree = gamma, coef0, degree
        self.init, self.n_init, self.max_iter, self.tol = init, n_init, max_iter, tol
        self.random_state, self.memory, self.device = random_state, memory, device

    def fit(self, X: Any, y: Any = None) -> Self:
        kernel, generator, rows = self._kernel(), check_random_state(self.random_state), self._checked(X)
        is_exact = self.algorithm == "exact" or (self.algorithm == "auto" and len(rows) <= _MOST_EXACT_ROWS)
        size = len(rows) if is_exact else min(len(rows), max(self.max_samples or len(rows), self.n_clusters))
        with self._workspace() as work:
            work.require(8 * (5 * len(rows) + size * rows.columns), "Holding the rows", ", or lower `max_samples`")
            points = rows.sample(size, generator)[1]
            basis_rows = self.n_components or basis_size(self.n_clusters)
            basis = None if is_exact else Rows(points).sample(basis_rows, generator)[1]
            lloyd, is_given = Lloyd(kernel, points, basis, self.n_clusters, work), not isinstance(self.init, str)
            starts = [check_array(self.init)] if is_given else (lloyd.seeds(generator) for _ in range(self.n_init))
            runs = (lloyd.run(lloyd.first_labels(seeds), self.max_iter, self.tol) for seeds in starts)
            best = min(runs, key=lambda each: float(each.distances.sum()))
            self.components_, self.n_iter_ = points if basis is None else basis, best.iterations
            self.weights_, self.lengths_ = (each.cpu().numpy() for each in (best.centres.weights, best.centres.lengths))
            labels, distances = (best.labels, best.distances) if size == len(rows) else self._nearest(rows, work)
            fill_empty_clusters(labels, distances, self.n_clusters)
            self.labels_, self.inertia_ = labels.cpu().numpy(), float(distances.sum())
        return self

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        with self._workspace() as work:
            return self._nearest(Rows.checked(self, X, is_fitting=False), work)[0].cpu().numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The opposite of the inertia."""
        check_is_fitted(self)
        with self._workspace() as work:
            return -float(self._nearest(Rows.checked(self, X, is_fitting=False), work)[1].sum())

    def _checked(self, X: Any) -> Rows:
        stated = [name for name in ("n_components", "max_samples") if getattr(self, name) is not None]
        for name in ("n_clusters", "n_init", "max_iter", *stated):
            self._check(name)
        self._check("tol", Real, least=0)
        check_choice("algorithm", self.algorithm, ["auto", "exact", "nystroem"])
        if len(rows := Rows.checked(self, X, is_fitting=True)) < self.n_clusters:
            raise ValueError(f"n_samples={len(rows)} should be >= n_clusters={self.n_clusters}.")
        is_named = isinstance(self.init, str) and self.init == "k-means++"
        if not is_named and np.shape(self.init) != (self.n_clusters, rows.columns):
            raise ValueError(f'`init` is "k-means++", or an array of {self.n_clusters} by {rows.columns}.')
        return rows

    def _nearest(self, rows: Rows, work: Workspace) -> tuple[Tensor, Tensor]:
        work.require(24 * len(rows) + 4 * self.components_.nbytes + self.weights_.nbytes, "Labelling the rows", "")
        kernel, device = self._kernel(), work.device
        against = kernel.against(self.components_, device, self.components_.dtype)
        centres = Centres(against, *(torch.tensor(each, device=device) for each in (self.weights_, self.lengths_)))
        labels, distances = torch.empty(len(rows), dtype=torch.int64, device=device), work.zeros(len(rows))
        for span, block in rows.blocks(2**12):
            distances[span] = kernel.diagonal(block, device)
        for span, _, nearest, partial in centres.nearest(rows, work):
            labels[span] = nearest
            distances[span] += partial
        return labels, checked_finite(distances).clamp_(min=0)
