"""The matrix of Nystroem features with a column for the intercept, which is multiplied by and never held."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.kernel.kernels import Kernel, checked_finite, root_of
from outsize.kernel.rows import Array, Rows
from outsize.kernel.workspace import Workspace

_LEAST_ROWS = 4096


class Features:
    """The Nystroem features of all rows, as an operator.

    They are whitened by the landmarks' Cholesky factor, so a function's norm is that of its weights.

    Attributes:
        is_penalised: 1 for each weight, and 0 for the intercept, which is last.
    """

    def __init__(
        self, rows: Rows, kernel: Kernel, landmarks: Array, work: Workspace, dtype: Any, *, has_intercept: bool
    ) -> None:
        self._rows, self._work, self._constant = rows, work, float(has_intercept)
        self._against = kernel.against(landmarks, work.device, dtype)
        self.is_float32 = self._against.dtype == torch.float32
        rounding = torch.finfo(self._against.dtype).eps / (64 if self.is_float32 else 1)
        self._root = root_of(kernel.against(landmarks, work.device)(landmarks), rounding)
        self.is_penalised = torch.cat([work.zeros(len(landmarks), 1) + 1, work.zeros(1, 1)])

    def coefficients(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Of the kernel's columns, and the intercept."""
        return torch.linalg.solve_triangular(self._root.T, weights[:-1], upper=True), self._constant * weights[-1]

    def times(self, weights: Tensor) -> Tensor:
        """One pass."""
        (slopes, intercept), found = self.coefficients(weights), self._work.zeros(len(self._rows), weights.shape[1])
        slopes = slopes.to(self._against.dtype)
        for span, block in self._work.blocks(self._rows, self._against):
            found[span] = block @ slopes
        return found.add_(intercept)

    def transposed_times(self, values_of: Callable[[slice, Tensor], Tensor], count: int) -> Tensor:
        """One pass. The values for each block of rows may depend on its kernel."""
        sums = self._work.zeros(len(self.is_penalised), count)
        for span, block in self._work.blocks(self._rows, self._against):
            values = values_of(span, block)
            sums[:-1] += (values.T.to(block.dtype) @ block).T
            sums[-1] += self._constant * values.sum(0)
        sums[:-1] = torch.linalg.solve_triangular(self._root, sums[:-1], upper=False)
        return checked_finite(sums)

    def gram_times(self, weights: Tensor, row_weights: Tensor) -> Tensor:
        """Also one pass."""
        slopes, intercept = self.coefficients(weights)
        slopes = slopes.to(self._against.dtype)
        return self.transposed_times(
            lambda span, block: row_weights[span] * (block @ slopes + intercept), slopes.shape[1]
        )

    def misfit(self, weights: Tensor, targets: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        """One pass: the transpose times the weighted errors, and their sum of squares."""
        (slopes, intercept), squares = self.coefficients(weights), self._work.zeros(targets.shape[1])
        slopes = slopes.to(self._against.dtype)

        def weighted_errors(span: slice, block: Tensor) -> Tensor:
            errors = targets[span] - block @ slopes - intercept
            squares.add_((row_weights[span] * errors.square()).sum(0))
            return row_weights[span] * errors

        return self.transposed_times(weighted_errors, targets.shape[1]), squares

    def preconditioner(
        self, row_weights: Tensor, penalty: float, rows_per_landmark: int, generator: np.random.RandomState
    ) -> Callable[[Tensor], Tensor]:
        """It inverts the weighted Gram matrix plus the penalty, as a sample of the rows tells that.

        This is Falkon's, which takes the landmarks themselves as the sample. A larger one also suits landmarks that
        were not drawn uniformly, and saves many passes.
        """
        shares, size = row_weights[:, 0].cpu().numpy(), len(self._root)
        wanted = max(_LEAST_ROWS, rows_per_landmark * size)
        takes_all = np.count_nonzero(shares) <= wanted
        chances = (shares > 0).astype(float) if takes_all else np.minimum(1, shares * wanted / shares.sum())
        indices = np.flatnonzero(generator.random_sample(len(shares)) < chances)
        root = self._root.to(self._against.dtype)
        scales = torch.tensor(shares[indices] / chances[indices]).sqrt().to(root)
        gram = root.new_zeros(size + 1, size + 1)
        for span, block in self._work.blocks(Rows(self._rows.take(indices)), self._against) if len(indices) else ():
            features = torch.linalg.solve_triangular(root.T, block, upper=True, left=False)
            features = torch.nn.functional.pad(features, (0, 1), value=self._constant).mul_(scales[span, None])
            gram.addmm_(features.T, features)
        del root
        rounding, gram = torch.finfo(gram.dtype).eps / 64, gram.double()
        gram.diagonal().add_(penalty * self.is_penalised[:, 0])
        gram[-1, -1] += 0 if self._constant and len(indices) else max(penalty, 1e-12)
        factor = root_of(gram, rounding)
        return lambda values: torch.linalg.solve_triangular(
            factor.T, torch.linalg.solve_triangular(factor, values, upper=False), upper=True
        )
