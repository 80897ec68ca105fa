"""Where a strided view lies in its storage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.runtime import private


class Geometry(NamedTuple):
    """A tensor, less its storage."""

    dtype: torch.dtype
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def key(self) -> "Geometry":
        """The same, hashable."""
        return Geometry(self.dtype, self.offset, tuple(self.shape), tuple(self.strides))

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return private.set_on(tensor, storage, self.offset, self.shape, self.strides)


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    if device.type == "cpu":  # In deterministic mode, `empty` would fill it and so make it resident.
        return UntypedStorage(nbytes, device=device)
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def bytes_of(storage: UntypedStorage) -> Tensor:
    return Geometry(torch.uint8, 0, [storage.nbytes()], [1]).on(storage)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return bytes_of(storage).clone().untyped_storage()


def first_byte(tensor: Tensor) -> int:
    """`data_ptr`, without counting as a loan of the address."""
    return private.address_of(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.itemsize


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


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if no byte belongs to both. Views with equal strides may interleave, as `x[:, 0]` and `x[:, 1]` do."""
    distance = first_byte(b) - first_byte(a)
    if distance >= span_bytes(a) or -distance >= span_bytes(b):
        return False
    if (a.shape, a.stride(), a.itemsize) != (b.shape, b.stride(), b.itemsize):
        return True
    dims = sorted((stride * a.itemsize, size) for stride, size in zip(a.stride(), a.shape, strict=True) if size > 1)
    run = a.itemsize
    for position, (step, size) in enumerate(dims):
        period = math.gcd(*(outer for outer, _ in dims[position:]))
        if period and run <= distance % period <= period - run:
            return False
        run += (size - 1) * step
    return True
