"""Tensors whose values only one process has. In the others they are placeholders: the same objects, with no memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from outsize.memory.ops.geometry import Geometry
from outsize.parallel.comm.communicator import Communicator
from outsize.runtime import private


def placeholder(geometry: Geometry, nbytes: int, device: torch.device) -> Tensor:
    """An ordinary tensor to autograd and to views, which no kernel may be given."""
    with private.without_modes():
        return geometry.on(private.storage_without_memory(nbytes, device))


class Ownership:
    """Which process has each tensor that was given away.

    Attributes:
        holders: By the `id` of each tensor.
    """

    def __init__(self, group: Communicator) -> None:
        self.holders: dict[int, int] = {}
        self._group, self._given = group, list[tuple[Tensor, tuple[int, ...]]]()

    def give(self, tensor: Tensor, holder: int) -> None:
        self.holders[id(tensor)] = holder
        self._given.append((tensor, tensor.stride()))
        if holder != self._group.rank:
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def share_all(self) -> None:
        for holder in range(self._group.size if self._given else 0):
            theirs = [each for each in self._given if self.holders[id(each[0])] == holder]
            for tensor, strides in theirs if holder != self._group.rank else ():
                tensor.data = tensor.new_empty_strided(tensor.shape, strides)
            self._group.broadcast([tensor for tensor, _ in theirs], holder)
        self.holders, self._given = {}, []

    @contextmanager
    def as_placeholders(self, among: set[int]) -> Iterator[list[tuple[Tensor, int, Tensor | None]]]:
        """Those with these `id`s look alike in all processes. Gives each with its holder, and there its values."""
        before = [(tensor, tensor.data, strides) for tensor, strides in self._given if id(tensor) in among]
        try:
            for tensor, _, strides in before:
                tensor.data = placeholder(
                    Geometry(tensor.dtype, 0, tensor.shape, strides), tensor.nbytes, tensor.device
                )
            holders = [self.holders[id(tensor)] for tensor, _, _ in before]
            yield [
                (tensor, holder, values if holder == self._group.rank else None)
                for (tensor, values, _), holder in zip(before, holders, strict=True)
            ]
        finally:
            for tensor, values, _ in before:
                tensor.data = values


def separable(tensors: list[Tensor]) -> list[Tensor]:
    """Those that can be given away. Tensors that share memory, as the weights of an RNN do for cuDNN, are parted."""
    plain = [each for each in tensors if private.is_ordinary(each) and each.numel() and 0 not in each.stride()]
    places = Counter((private.storage_id(each.untyped_storage()), each.storage_offset()) for each in plain)
    found = [each for each in plain if places[private.storage_id(each.untyped_storage()), each.storage_offset()] == 1]
    for tensor in found:
        if tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.untyped_storage().resizable():
            tensor.data = tensor.detach().clone()
    return found
