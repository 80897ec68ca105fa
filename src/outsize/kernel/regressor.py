"""`KernelRegressor`."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from outsize.data.errors import check_choice
from outsize.data.records import Records
from outsize.kernel import landmarks as choosing
from outsize.kernel import solvers
from outsize.kernel.estimator import KernelEstimator
from outsize.kernel.features import Features
from outsize.kernel.rows import Array, Rows, field
from outsize.kernel.workspace import Workspace
from outsize.memory import room

# In double precision: the square matrices of the landmarks, and the vectors with a number for each sample.
_MATRICES, _VECTORS = 4, {"squared_error": 3, "epsilon_insensitive": 10}


class KernelRegressor(MultiOutputMixin, RegressorMixin, KernelEstimator):  # type: ignore[misc]
    """Kernel ridge or support vector regression on landmarks, in time that is linear in the rows.

    Args:
        loss: `"squared_error"` with `alpha`, as in `KernelRidge`, or `"epsilon_insensitive"` with `C` and `epsilon`, as
            in `SVR`.
        n_components: The number of landmarks.
        landmarks: `"uniform"`, `"kmeans"`, `"kernel_kmeans"`, or an array of them.
        fit_intercept: It is not penalised. `KernelRidge` has none, and `SVR` has one.
        tol: It ends when the objective can fall by about this share at most.
        memory: A limit, in any form that `budget` takes.
        device: Such as `"cuda"`.

    Attributes:
        components_: The landmarks.
        dual_coef_: A prediction is its kernel with the landmarks times these, plus `intercept_`.
    """

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        loss: str = "squared_error",
        alpha: float = 1.0,
        C: float = 1.0,
        epsilon: float = 0.1,
        gamma: float | None = None,
        coef0: float | None = None,
        degree: float | None = None,
        kernel_params: dict[str, Any] | None = None,
        n_components: int = 1000,
        landmarks: Any = "uniform",
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        memory: int | str = "auto",
        device: str | None = None,
    ) -> None:
        self.kernel, self.kernel_params = kernel, kernel_params
        self.gamma, self.coef0, self.degree = gamma, coef0, degree
        self.loss, self.alpha, self.C, self.epsilon, self.fit_intercept = loss, alpha, C, epsilon, fit_intercept
        self.n_components, self.landmarks, self.tol, self.max_iter = n_components, landmarks, tol, max_iter
        self.random_state, self.memory, self.device = random_state, memory, device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """A source of `data.open` brings its own `target` and `weight`."""
        self._check_parameters()
        kernel, generator = self._kernel(), check_random_state(self.random_state)
        rows = Rows.checked(self, X, is_fitting=True)
        y, sample_weight = self._checked_targets(X, y, sample_weight, len(rows))
        with self._workspace() as work:
            points = choosing.choose(self.landmarks, self.n_components, rows, kernel, generator, work)[0]
            vectors = _VECTORS[self.loss] * len(rows) + 3 * y.size
            work.require(8 * (_MATRICES * len(points) ** 2 + vectors + 20 * points.size), "Kernel regression")
            targets, row_weights = (
                torch.tensor(each.reshape(len(y), -1), device=work.device) for each in (y, sample_weight)
            )
            middle = (row_weights * targets).sum(0) / row_weights.sum() * bool(self.fit_intercept)
            targets.sub_(middle)
            for dtype in dict.fromkeys([rows.dtype, np.dtype(np.float64)]):
                features = Features(rows, kernel, points, work, dtype, has_intercept=bool(self.fit_intercept))
                solution = self._solve(features, targets, row_weights, generator, work)
                slopes, intercept = features.coefficients(solution.weights)
                if solution.has_converged or not features.is_float32:
                    break
                del features
        self.n_iter_ = solution.iterations
        if not solution.has_converged:
            advice = "Raise `max_iter` or `tol`, or regularise more."
            warnings.warn(
                f"It has not converged in {self.n_iter_} iterations. {advice}", ConvergenceWarning, stacklevel=2
            )
        self.components_, self.dual_coef_ = points, slopes.cpu().numpy().reshape(len(points), *y.shape[1:])
        self.intercept_ = (intercept + middle).cpu().numpy().reshape(y.shape[1:])
        self.precision_ = dtype.name
        return self

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        rows = Rows.checked(self, X, is_fitting=False)
        with self._workspace() as work:
            room.require_room(len(rows) * self.dual_coef_[0].nbytes, "Holding the predictions", "")
            work.require(4 * self.components_.nbytes + self.dual_coef_.nbytes, "Predicting", "")
            against = self._kernel().against(self.components_, work.device, np.result_type(self.precision_, rows.dtype))
            slopes = torch.tensor(self.dual_coef_, dtype=against.dtype, device=work.device)
            found = np.empty((len(rows), *slopes.shape[1:]))
            for span, block in work.blocks(rows, against):
                found[span] = (block @ slopes).cpu().numpy()
        return np.add(found, self.intercept_, out=found)

    def _solve(
        self, features: Features, targets: Tensor, row_weights: Tensor, generator: Any, work: Workspace
    ) -> solvers.Solution:
        common = self.max_iter, self.tol, generator, work
        if self.loss == "squared_error":
            found = [solvers.least_squares(features, targets, row_weights, self.alpha, *common)]
        else:
            costs = self.C * row_weights
            found = [
                solvers.epsilon_insensitive(features, each, costs, self.epsilon, *common)
                for each in targets.split(1, 1)
            ]
        weights, iterations, have_converged = zip(*found, strict=True)
        return solvers.Solution(torch.cat(weights, 1), max(iterations), all(have_converged))

    def _check_parameters(self) -> None:
        check_choice("loss", self.loss, list(_VECTORS))
        for name in ("n_components", "max_iter"):
            self._check(name)
        for name in ("alpha", "C", "epsilon", "tol"):
            self._check(name, Real, least=0, is_excluded=name == "C")

    def _checked_targets(self, X: Any, y: Any, weights: Any, count: int) -> tuple[Array, Array]:
        if isinstance(X, Records):
            y = field(X, np.arange(count), "target") if y is None else y
            weights = field(X, np.arange(count), "weight") if weights is None and "weight" in X[0] else weights
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        check_consistent_length(range(count), y := check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))
        if weights is None or isinstance(weights, Real):
            weights = np.full(count, 1.0 if weights is None else weights)
        weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if weights.shape != (count,) or weights.min() < 0 or not weights.any():
            raise ValueError(f"`sample_weight` needs {count} numbers, none negative, and a weight that is not zero.")
        return np.ascontiguousarray(y), np.ascontiguousarray(weights)
