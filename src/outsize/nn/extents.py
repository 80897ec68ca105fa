"""How padding is marked in a target, and a loss that leaves it out."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from outsize.nn.label_count import LabelCount

# What `cross_entropy` ignores by default. A target of floats is padded with NaN.
IGNORED = -100


def is_padding(target: Tensor) -> Tensor:
    if target.is_floating_point():
        return target.isnan()
    return target == IGNORED if target.dtype.is_signed else torch.zeros_like(target, dtype=torch.bool)


def loss_without_padding(
    loss: Callable[..., Any], output: Tensor, target: Tensor, *weight: Tensor, channels_last: bool = False
) -> Tensor:
    """Any loss, on each sample's own extent alone. The samples count by their sizes, or by a cross-entropy's labels.

    Args:
        loss: `loss(output, target)`, with `weight` third where there is one. Returns a mean, or `(mean, count)`.
        output: The model's, with a dimension of channels.
        target: As a loader has padded it.
        weight: For each sample, or for each point.
        channels_last: Where the channels are.
    """
    return mean_over(loss, without_padding(output, target, *weight, channels_last=channels_last), output)[0]


def mean_over(
    loss: Callable[..., Any], samples: Iterator[tuple[int, list[Tensor]]], output: Tensor
) -> tuple[Tensor, Any]:
    """With what it is a mean over. The mean of nothing is 0, and has a gradient of 0."""
    total, counts = output.new_zeros(()), 0
    for points, own in samples:
        with LabelCount() as labels:
            found = loss(*own)
        if labels.total is None or labels.total:  # Or all its labels are ignored, and its mean is NaN.
            mean, count = found if isinstance(found, tuple) else (found, labels.of(found) or points)
            total, counts = total + mean * count, counts + count
    return (total / counts if counts else output[:0].sum()), counts


def as_one_sample(samples: Iterator[tuple[int, list[Tensor]]], dimensions: int) -> Iterator[tuple[int, list[Tensor]]]:
    """With all their points in a row. The channels come first."""
    if pairs := list(samples):
        columns = zip(*(own for _, own in pairs), strict=True)
        yield 1, [torch.cat([each.flatten(-dimensions) for each in column], -1) for column in columns]


def without_padding(
    output: Tensor, target: Tensor, *weight: Tensor, channels_last: bool, heads: int = 0
) -> Iterator[tuple[int, list[Tensor]]]:
    """For each sample, how many points it has, and its own part of the arguments as a batch of one.

    Args:
        heads: The output's dimensions between the batch and the channels.
    """
    dimensions = output.dim() - 2 - heads

    def cut(batch: Tensor, row: int, extent: list[int]) -> Tensor:
        if batch.dim() <= dimensions:
            return batch[row : row + 1]
        lead = [slice(None)] * (0 if channels_last else batch.dim() - dimensions - 1)
        return batch[(slice(row, row + 1), *lead, *map(slice, extent))]

    for row in range(len(target)):
        if all(extent := extent_of(target[row], dimensions, channels_last)):
            yield math.prod(extent), [cut(batch, row, extent) for batch in (output, target, *weight)]


def extent_of(target: Tensor, dimensions: int, channels_last: bool) -> list[int]:
    """One sample's sizes before it was padded."""
    is_real = ~is_padding(target)
    if is_real.dim() > dimensions:
        is_real = is_real.any(-1 if channels_last else 0)
    lines = [is_real.any([d for d in range(dimensions) if d != axis]) for axis in range(dimensions)]
    return [int((line * torch.arange(1, len(line) + 1, device=line.device)).max()) for line in lines]
