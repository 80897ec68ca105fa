"""What the three estimators have in common."""

import math
import os
from contextlib import AbstractContextManager
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import kernel_metrics
from sklearn.utils.validation import check_is_fitted

from outsize.kernel.kernels import Kernel
from outsize.kernel.saving import save
from outsize.kernel.workspace import Workspace, workspace


class KernelEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of the three estimators.

    Attributes:
        _not_saved: Fitted attributes that have a row for each sample, or follow from the others.
    """

    _not_saved: ClassVar[tuple[str, ...]] = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors, for `outsize.kernel.load`. Nothing is pickled."""
        check_is_fitted(self)
        save(self, Path(path).expanduser())

    def _kernel(self) -> Kernel:
        if not callable(self.kernel) and self.kernel not in list(kernel_metrics()):
            raise ValueError(f"`kernel` is a function or one of {sorted(kernel_metrics())}, not {self.kernel!r:.60}.")
        stated = {name: value for name in ("gamma", "coef0", "degree") if (value := getattr(self, name)) is not None}
        if callable(self.kernel) and stated:
            raise ValueError("A kernel function takes `kernel_params`, and not gamma, coef0 or degree.")
        for name in stated:
            self._check(name, Real, least={"gamma": 0, "coef0": -math.inf, "degree": 1}[name])
        others = {
            name: value for name, value in (self.kernel_params or {}).items() if name != "gamma" or value is not None
        }
        return Kernel(self.kernel, others | stated)

    def _workspace(self) -> AbstractContextManager[Workspace]:
        return workspace(type(self).__name__, self.memory, self.device)

    def _check(self, name: str, kind: type = Integral, *, least: float = 1, is_excluded: bool = False) -> None:
        value: Any = getattr(self, name)
        number = value if issubclass(type(value), kind) and type(value) is not bool else math.nan
        if not least <= number < math.inf or (is_excluded and number == least):
            what = f"{'a whole number' if kind is Integral else 'a number'} {'above' if is_excluded else 'of at least'}"
            raise ValueError(f"`{name}` has to be {what} {least}, not {value!r:.60}.")

    def _derive_attributes(self) -> None:
        """Set the fitted attributes that follow from the saved ones."""
