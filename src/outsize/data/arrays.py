"""Arrays on their way from a file to a tensor."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outsize.data.samples import map_leaves


class Unread(ABC):
    """An array that is still in its file, so that it can be read straight into its place in a batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int

    @abstractmethod
    def read_into(self, out: NDArray[Any]) -> None: ...


def is_numeric(array: NDArray[Any] | Unread) -> bool:
    return array.dtype.kind in "biufc"


def as_tensor(leaf: Any) -> Any:
    """A tensor of any array of numbers, on the same memory if possible. Other leaves stay as they are."""
    if isinstance(leaf, Unread):
        leaf.read_into(array := np.empty(leaf.shape, leaf.dtype))
        return torch.from_numpy(array)
    if not isinstance(leaf, np.ndarray) or not is_numeric(leaf):
        return leaf
    if not leaf.dtype.isnative or not leaf.flags.writeable or any(s < 0 or s % leaf.itemsize for s in leaf.strides):
        leaf = np.array(leaf, leaf.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(leaf)


def read_in(sample: Any) -> Any:
    return map_leaves(lambda leaf: as_tensor(leaf) if isinstance(leaf, Unread) else leaf, sample)


def torch_dtype(leaf: Any) -> torch.dtype:
    if isinstance(leaf.dtype, torch.dtype):
        return leaf.dtype
    return torch.from_numpy(np.empty(0, leaf.dtype.newbyteorder("="))).dtype
