"""A kernel between any rows and some fixed ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics.pairwise import pairwise_kernels
from torch import Tensor

from outsize.kernel.rows import Array

_BY_DISTANCE, _BY_PRODUCT = ("rbf", "laplacian"), ("linear", "poly", "polynomial")
# An RBF exponent is a difference of terms as large as gamma times the points' variance, and has their rounding.
_WIDEST_IN_FLOAT32 = 300


@dataclass(frozen=True)
class Kernel:
    """A kernel function and its parameters.

    With scikit-learn's names and defaults. The kinds that torch does not compute here are left to that.
    """

    kind: str | Callable[..., float]
    options: dict[str, Any]

    def against(self, points: Array, device: torch.device, dtype: Any = np.float64) -> "Against":
        return Against(self, points, device, torch.float32 if dtype == np.float32 else torch.float64)

    def diagonal(self, rows: Array, device: torch.device) -> Tensor:
        if self.kind in _BY_DISTANCE:
            return torch.ones(len(rows), dtype=torch.float64, device=device)
        parts = np.array_split(rows, -(-len(rows) // (1 if callable(self.kind) else 64)))
        return torch.cat([self.against(part, device)(part).diagonal().clone() for part in parts])


class Against:
    """A kernel with one side fixed.

    Calling it gives the kernel of some rows with the points.

    Distances are taken from the points' middle, and products in double precision, so that an offset costs no digits.
    """

    def __init__(self, kernel: Kernel, points: Array, device: torch.device, dtype: torch.dtype) -> None:
        self._kernel, self._points, self.device = kernel, points, device
        self._gamma = kernel.options.get("gamma", 1 / points.shape[1])
        self.dtype = dtype if kernel.kind in _BY_DISTANCE else torch.float64
        if kernel.kind == "rbf" and self._gamma * points.var(0, np.float64).sum() > _WIDEST_IN_FLOAT32:
            self.dtype = torch.float64
        self._middle = points.mean(0, np.float64) if kernel.kind in _BY_DISTANCE else np.zeros(points.shape[1])
        self._right = right = self._centred(points)
        if kernel.kind == "rbf":  # One product then gives the whole exponent.
            lengths = right.square().sum(1, keepdim=True)
            self._right = -self._gamma * torch.cat([-2 * right, torch.ones_like(lengths), lengths], 1)
        self._least_exponent = -40.0 if self.dtype == torch.float32 else -300.0  # Denormal numbers are very slow.

    def __len__(self) -> int:
        return len(self._points)

    def __call__(self, rows: Array) -> Tensor:
        kind, options = self._kernel.kind, self._kernel.options
        if kind not in (*_BY_DISTANCE, *_BY_PRODUCT):
            pair = (np.asarray(each, np.float64) for each in (rows, self._points))
            return torch.tensor(pairwise_kernels(*pair, kind, filter_params=True, **options), device=self.device)
        left = self._centred(rows)
        if kind == "rbf":
            lengths = left.square().sum(1, keepdim=True)
            exponents = torch.cat([left, lengths, torch.ones_like(lengths)], 1) @ self._right.T
            return exponents.clamp_(self._least_exponent, 0).exp_()
        if kind == "laplacian":
            return torch.cdist(left, self._right, 1).mul_(-self._gamma).clamp_(min=self._least_exponent).exp_()
        products = left @ self._right.T
        if kind == "linear":
            return products
        return products.mul_(self._gamma).add_(options.get("coef0", 1)).pow_(options.get("degree", 3))

    def _centred(self, rows: Array) -> Tensor:
        return torch.from_numpy(np.subtract(rows, self._middle, order="C")).to(self.device, self.dtype)


def checked_finite(values: Tensor) -> Tensor:
    """For what is computed from a kernel, since the rows being finite does not make that so."""
    if not values.isfinite().all():
        raise ValueError("The kernel gives NaN or overflows on this data. Scale the features, or check its parameters.")
    return values


def root_of(matrix: Tensor, rounding: float) -> Tensor:
    """The lower Cholesky factor. Its diagonal is raised by a hair, in place, since landmarks may repeat."""
    nudge = rounding * max(float(matrix.diagonal().abs().sum()), 1e-30)
    for _ in range(5):
        matrix.diagonal().add_(nudge)
        root, failure = torch.linalg.cholesky_ex(matrix)
        if not failure and root.diagonal().isfinite().all():
            return root
        nudge *= 10
    raise ValueError("The kernel is not positive semi-definite on this data, or overflows. Scale the features.")
