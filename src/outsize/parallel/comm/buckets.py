"""Tensors travel through buffers of a fixed size, so that those of any size may be spilled meanwhile."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.memory.sizes import MIB


def buffer_bytes(device: torch.device) -> int:
    """Enough that a transfer's latency does not count."""
    return (4 if device.type == "cpu" else 32) * MIB


class Piece(NamedTuple):
    """The elements of one flat tensor that lie at some place in a bucket."""

    number: int
    source: slice
    place: slice


@dataclass
class Bucket:
    """Pieces of tensors that travel in one collective."""

    dtype: torch.dtype
    device: torch.device
    pieces: list[Piece] = field(default_factory=list)
    length: int = 0

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[: self.length * self.dtype.itemsize].view(self.dtype)

    def pack(self, flats: Mapping[int, Tensor], buffer: Tensor) -> None:
        """A tensor that is missing counts as zeros."""
        packed = self.within(buffer)
        for number, source, place in self.pieces:
            packed[place].copy_(flats[number][source]) if number in flats else packed[place].zero_()

    def unpack(self, buffer: Tensor, flats: Mapping[int, Tensor]) -> None:
        packed = self.within(buffer)
        for number, source, place in self.pieces:
            if number in flats:
                flats[number][source].copy_(packed[place])


def buckets_for(tensors: Sequence[Tensor]) -> list[Bucket]:
    """In order, as far as the tensors are of one type."""
    by_kind: dict[tuple[torch.dtype, torch.device], list[Bucket]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        buckets, done = by_kind[tensor.dtype, tensor.device], 0
        capacity = buffer_bytes(tensor.device) // tensor.itemsize
        while done < tensor.numel():
            if not buckets or buckets[-1].length == capacity:
                buckets.append(Bucket(tensor.dtype, tensor.device))
            bucket = buckets[-1]
            count = min(tensor.numel() - done, capacity - bucket.length)
            bucket.pieces.append(Piece(number, slice(done, done + count), slice(bucket.length, bucket.length + count)))
            done, bucket.length = done + count, bucket.length + count
    return [bucket for buckets in by_kind.values() for bucket in buckets]


def flat(tensor: Tensor) -> Tensor:
    """Its elements in their logical order: a view if it is contiguous, and else a copy."""
    return tensor.detach().contiguous().view(-1)
