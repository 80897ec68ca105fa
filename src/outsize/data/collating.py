"""Putting samples together as `DataLoader` does, with the large copies left as tasks that any thread can do."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from outsize.data.arrays import Unread, as_tensor, is_numeric, torch_dtype
from outsize.data.buffers import Buffers
from outsize.data.padding import Padded, Padding, as_plain
from outsize.data.samples import input_of, target_of
from outsize.memory.sizes import MIB, SMALLEST_BLOCK

_LARGE = 4 * MIB
Path = tuple[Any, ...]


class Mismatch(Exception):
    """The first sample and the one at `other` do not go together."""

    def __init__(self, path: Path, other: int, reason: str) -> None:
        self.other = other
        self.reason = f"{'sample' + ''.join(f'[{key!r}]' for key in path) if path else 'it'} {reason}"


class Collation:
    """One batch. It is whole once every task in `copies` has run, and those read files if it `reads`.

    Args:
        are_batches: The samples have a batch dimension already, and are joined along it.
    """

    def __init__(
        self, samples: Sequence[Any], buffers: Buffers, padding: Padding | None = None, *, are_batches: bool = False
    ) -> None:
        self.copies: list[Callable[[], None]] = []
        self.reads = False
        self._buffers, self._are_batches = buffers, are_batches
        samples = list(map(as_plain, samples)) if padding and not are_batches else samples
        self._padded = padding.plan(samples) if padding and not are_batches else {}
        self.batch = self._merge(samples, ())

    def _merge(self, column: Sequence[Any], path: Path) -> Any:
        first = column[0]
        if (
            self._are_batches
            and path
            and type(first) is list
            and all(isinstance(v, int | float | np.number) for v in first)
        ):
            return as_tensor(np.concatenate(column))  # A batch's labels, and not a sample's parts.
        if self._are_batches and (_is_array(first) or first is None):
            return as_tensor(first) if len(column) == 1 or first is None else _joined(column, path)
        if all(map(_is_array, column)):
            return self._stack(column, path)
        if type(first) is dict:
            _require_equal([sorted(map(str, s)) if isinstance(s, Mapping) else None for s in column], path, "the keys")
            return {key: self._merge([sample[key] for sample in column], (*path, key)) for key in first}
        if type(first) in (list, tuple):
            _require_equal([len(s) if isinstance(s, Sequence) else None for s in column], path, "a length of")
            return [self._merge(values, (*path, at)) for at, values in enumerate(zip(*column, strict=True))]
        _require_equal([getattr(value, "shape", ()) for value in column], path, "the shape")
        try:
            return default_collate(list(column))
        except (RuntimeError, TypeError, ValueError) as error:
            other = next((at for at, value in enumerate(column) if type(value) is not type(first)), 0)
            kinds = " and ".join(dict.fromkeys(type(column[at]).__name__ for at in (0, other)))
            raise Mismatch(path, other, f"is of type {kinds} ({error!s:.100})") from None

    def _stack(self, column: Sequence[Any], path: Path) -> Tensor:
        first, padded = column[0], self._padded.get(path)
        if not padded:
            _require_equal([leaf.shape for leaf in column], path, "the shape")
        if not padded and first.nbytes * len(column) < _LARGE:
            if not all(isinstance(leaf, np.ndarray) for leaf in column):
                return torch.stack([leaf if type(leaf) is Tensor else as_tensor(leaf) for leaf in column])
            stacked = as_tensor(np.stack(column))
            return stacked.clone() if stacked.nbytes >= SMALLEST_BLOCK else stacked  # Torch's own is cheaper to spill.
        if any(isinstance(leaf, Tensor) and (leaf.requires_grad or not leaf.is_cpu) for leaf in column) and not padded:
            return torch.stack(list(map(as_tensor, column)))
        dtypes = {torch_dtype(leaf) for leaf in {leaf.dtype: leaf for leaf in column}.values()}
        dtype = (padded and padded.dtype) or functools.reduce(torch.promote_types, dtypes)
        shape = padded.shape if padded else tuple(first.shape)
        batch, memory = self._buffers.empty([len(column), *shape], dtype)
        self.reads |= isinstance(first, Unread)
        step = max(1, _LARGE // max(1, math.prod(shape) * dtype.itemsize))
        for start in range(0, len(column), step):
            self.copies.append(functools.partial(_copy, column[start : start + step], start, batch, memory, padded))
        return batch


def _copy(
    leaves: Sequence[Any], start: int, batch: Tensor, memory: NDArray[np.uint8] | None, padded: Padded | None
) -> None:
    for at, leaf in enumerate(leaves, start):
        row = batch[at]
        if padded and row.shape != leaf.shape:
            row = row.fill_(padded.fill)[tuple(map(slice, leaf.shape))]
        elif isinstance(leaf, Unread) and memory is not None and torch_dtype(leaf) == batch.dtype:
            leaf.read_into(memory[at * leaf.nbytes : (at + 1) * leaf.nbytes])
            continue
        row.copy_(as_tensor(leaf))


def _is_array(leaf: Any) -> bool:
    if type(leaf) is Tensor:
        return leaf.layout is torch.strided and not leaf.is_nested
    return isinstance(leaf, np.ndarray | Unread) and is_numeric(leaf)


def _joined(column: Sequence[Any], path: Path) -> Tensor:
    _require_equal([tuple(leaf.shape[1:]) for leaf in column], path, "samples of the shape")
    return torch.cat(list(map(as_tensor, column)))


def _require_equal(traits: list[Any], path: Path, name: str) -> None:
    if traits.count(traits[0]) != len(traits):
        other = next(at for at, trait in enumerate(traits) if trait != traits[0])
        one, another = (list(t) if isinstance(t, tuple) else t for t in (traits[0], traits[other]))
        raise Mismatch(path, other, f"has {name} {one!s:.200} in one and {another!s:.200} in the other")


def unstacked(samples: Sequence[Any]) -> Any:
    """A `collate_fn` for samples of any length: arrays stay a list of tensors, and single numbers are stacked.

    ```python
    loader = outsize.Loader(sentences, 32, collate_fn=outsize.data.unstacked)
    ```
    """
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: unstacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return [unstacked(column) for column in zip(*samples, strict=True)]
    if isinstance(first, int | float) or getattr(first, "ndim", None) == 0:
        return default_collate(list(samples))
    return list(map(as_tensor, samples))


def with_listed_targets(samples: Sequence[Any]) -> Any:
    """The `collate_fn` for boxes. The targets stay a list, and so do images of different sizes."""
    inputs = [as_tensor(input_of(each)) for each in samples]
    stacked = torch.stack(inputs) if len({each.shape for each in inputs}) == 1 else inputs
    return {"input": stacked, "target": list(map(target_of, samples))}
