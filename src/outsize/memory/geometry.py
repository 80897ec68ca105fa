"""Where a strided view lies in its storage."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage


class Geometry(NamedTuple):
    """A tensor, less its storage."""

    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's first byte to past its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements have no gaps between them. Broadcast dimensions do not count."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride:
            if stride != expected:
                return False
            expected *= size
    return True
