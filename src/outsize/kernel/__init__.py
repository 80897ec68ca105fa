"""Kernel methods on millions of rows, as scikit-learn estimators. None holds a matrix with a row for each sample."""

try:
    import sklearn as _  # noqa: F401
except ImportError:
    raise ImportError('Kernel methods need scikit-learn: pip install "outsize[kernel]"') from None

from outsize.kernel.kmeans import KernelKMeans
from outsize.kernel.loading import load
from outsize.kernel.nystroem import Nystroem
from outsize.kernel.regressor import KernelRegressor

__all__ = ["KernelKMeans", "KernelRegressor", "Nystroem", "load"]
