"""The weighted mean of one tensor over many files, a piece at a time and in double precision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from outsize.weights.averaging.inputs import Input
from outsize.weights.errors import WeightsError

_PIECE, _SAMPLE = 2**18, 2**12


class Correlation:
    """How the weights of each file correlate with the first one's. Models from different starts do not at all."""

    def __init__(self, files: int) -> None:
        self._sums, self._counts = [0.0] * files, [0] * files

    def note(self, file: int, first: Tensor, other: Tensor) -> None:
        if first.is_complex() or len(first) < 2:
            return
        pair = torch.stack([first[:_SAMPLE], other[:_SAMPLE]]).double()
        if math.isfinite(correlation := float(pair.corrcoef()[0, 1])):
            self._sums[file] += correlation * len(first)
            self._counts[file] += len(first)

    def correlations(self) -> list[float]:
        return [total / count if count else 1.0 for total, count in zip(self._sums, self._counts, strict=True)]


@dataclass
class TensorMean:
    """The mean of the tensor with one name.

    Attributes:
        shares: Of the inputs. They add up to 1.
    """

    name: str
    inputs: list[Input]
    shares: list[float]
    kinship: Correlation

    def pieces(self) -> Iterator[Tensor]:
        """What is the same in all files, such as a frozen layer or a mask with infinities, keeps its every bit."""
        own = self.inputs[0].tensors[self.name]
        wide = torch.complex128 if own.dtype.is_complex else torch.float64
        for start, stop in _spans(own.shape):
            first, change = own.read_span(start, stop), None
            for at, (each, share) in enumerate(zip(self.inputs, self.shares, strict=True)):
                if at and share and not _same_bits(first, other := each.tensors[self.name].read_span(start, stop)):
                    if change is None:
                        base, change = first.to(wide), torch.zeros(len(first), dtype=wide, device="cpu")
                    change.add_(self._difference(other.to(wide), base, each), alpha=share)
                    if len(own.shape) > 1:  # Biases and scales start alike in any model.
                        self.kinship.note(at, first, other)
            yield first if change is None else change.add_(base).to(own.dtype)

    def _difference(self, other: Tensor, base: Tensor, source: Input) -> Tensor:
        if (difference := other - base).sum().isfinite():
            return difference
        if (is_spoiled := ~(difference := difference.masked_fill(other == base, 0)).isfinite()).any():
            path = (self.inputs[0] if other[is_spoiled].isfinite().all() else source).path
            raise WeightsError(f"{self.name!r:.120} is not finite in {path}, which would spoil the mean. Leave it out.")
        return difference


def differs(name: str, inputs: list[Input]) -> bool:
    first, *others = (each.tensors[name] for each in inputs)
    pairs = ((first.read_span(*span), other.read_span(*span)) for span in _spans(first.shape) for other in others)
    return not all(_same_bits(*pair) for pair in pairs)


def copied(name: str, source: Input) -> Iterator[Tensor]:
    return (source.tensors[name].read_span(*span) for span in _spans(source.tensors[name].shape))


def _spans(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    size = math.prod(shape)
    return ((start, min(size, start + _PIECE)) for start in range(0, size, _PIECE))


def _same_bits(first: Tensor, other: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), other.view(torch.uint8))
