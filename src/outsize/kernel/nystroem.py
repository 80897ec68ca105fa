"""`Nystroem`."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from outsize.kernel import landmarks as choosing
from outsize.kernel.estimator import KernelEstimator
from outsize.kernel.kernels import checked_finite
from outsize.kernel.rows import Array, Rows
from outsize.kernel.workspace import Workspace
from outsize.memory import room
from outsize.runtime.durable import whole_file


class Nystroem(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):  # type: ignore[misc]
    """Features whose products approximate a kernel, as scikit-learn's `Nystroem` gives them.

    Args:
        landmarks: `"uniform"`, `"kmeans"`, `"kernel_kmeans"`, or an array of them.
        n_jobs: Taken for scikit-learn's sake. Torch uses all cores.
        memory: A limit, in any form that `budget` takes.
        device: Such as `"cuda"`.

    Attributes:
        components_: The landmarks.
        component_indices_: Their rows, or `None` if they are none.
        normalization_: The inverse square root of their kernel matrix.
    """

    _not_saved = ("normalization_",)

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        gamma: float | None = None,
        coef0: float | None = None,
        degree: float | None = None,
        kernel_params: dict[str, Any] | None = None,
        n_components: int = 100,
        landmarks: Any = "uniform",
        random_state: Any = None,
        n_jobs: int | None = None,
        memory: int | str = "auto",
        device: str | None = None,
    ) -> None:
        self.kernel, self.kernel_params = kernel, kernel_params
        self.gamma, self.coef0, self.degree = gamma, coef0, degree
        self.n_components, self.landmarks, self.n_jobs = n_components, landmarks, n_jobs
        self.random_state, self.memory, self.device = random_state, memory, device

    def fit(self, X: Any, y: Any = None) -> Self:
        self._check("n_components")
        kernel, generator = self._kernel(), check_random_state(self.random_state)
        rows = Rows.checked(self, X, is_fitting=True)
        if isinstance(self.landmarks, str) and self.n_components > len(rows):
            warnings.warn(f"n_components > n_samples, so there are only {len(rows)} features.", stacklevel=2)
        with self._workspace() as work:
            found = choosing.choose(self.landmarks, self.n_components, rows, kernel, generator, work)
        self.components_, self.component_indices_ = found
        self._derive_attributes()
        return self

    def transform(self, X: Any, out: str | os.PathLike[str] | None = None) -> Array:
        """With `out`, the features go to that `.npy` file as they come, and a memory map of it is returned."""
        check_is_fitted(self)
        rows = Rows.checked(self, X, is_fitting=False)
        shape = len(rows), len(self.components_)
        with self._workspace() as work:
            if out is None:
                room.require_room(shape[0] * shape[1] * rows.dtype.itemsize, "Holding the features", ", or give `out`")
                features = np.empty(shape, rows.dtype)
                for span, block in self._blocks(rows, work):
                    features[span] = block
                return features
            with whole_file(path := Path(out).expanduser()) as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                )
                file.writelines(block.astype(rows.dtype, copy=False).data for _, block in self._blocks(rows, work))
        return np.load(path, mmap_mode="r")

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _blocks(self, rows: Rows, work: Workspace) -> Iterator[tuple[slice, Array]]:
        work.require(self.normalization_.nbytes, "The features")
        against = self._kernel().against(self.components_, work.device, np.result_type(rows.dtype, self.components_))
        normalization = torch.tensor(self.normalization_, dtype=against.dtype, device=work.device)
        for span, block in work.blocks(rows, against):
            yield span, (block @ normalization).cpu().numpy()

    def _derive_attributes(self) -> None:
        """Directions that are only rounding, as between repeated landmarks, are left out."""
        with self._workspace() as work:
            work.require(8 * 5 * len(self.components_) ** 2, "The landmarks' kernel matrix")
            against = self._kernel().against(self.components_, work.device)
            values, vectors = torch.linalg.eigh(checked_finite(against(self.components_)))
            least = values.abs().max() * max(1e-14, float(np.finfo(self.components_.dtype).eps) ** 1.5)
            scales = torch.where(values.abs() > least, values.sign() * values.abs().rsqrt(), 0)
            self.normalization_ = ((vectors * scales) @ vectors.T).cpu().numpy()
