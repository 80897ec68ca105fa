"""Padding samples of mixed sizes to one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import Unread, as_tensor
from outsize.data.errors import DataError, some
from outsize.nn.extents import IGNORED


class Padded(NamedTuple):
    """The shape, the filling and the type that one part of a sample is padded to."""

    shape: tuple[int, ...]
    fill: float
    dtype: torch.dtype | None


class Padding(NamedTuple):
    """How samples are padded.

    Each spatial dimension grows at its end, to the batch's longest and on to a multiple.
    """

    multiple: int
    channels_last: bool

    def plan(self, samples: Sequence[Any]) -> dict[tuple[Any, ...], Padded]:
        """What becomes of the input, and of a target and a weight with a value for each of its points, by path."""
        if not _has_roles(first := samples[0]):
            return {path[1:]: how for path, how in self.plan([(sample,) for sample in samples]).items()}
        if fault := why_not_padded(first):
            raise DataError(f"`pad` {fault}, or leave `pad` out.")
        keys = _keys(first)
        own = [self._spatial(sample[keys[0]].shape) for sample in samples]
        if len({len(sizes) for sizes in own}) > 1:
            return {}
        common = tuple(-(-max(sizes) // self.multiple) * self.multiple for sizes in zip(*own, strict=True))
        plan: dict[tuple[Any, ...], Padded] = {}
        for key in keys:
            shapes = [tuple(getattr(sample[key], "shape", ())) for sample in samples]
            if shapes == own:
                shape = common
            elif [self._spatial(each) for each in shapes] == own and len({self._channels(s) for s in shapes}) == 1:
                shape = (*common, shapes[0][-1]) if self.channels_last else (shapes[0][0], *common)
            else:
                continue
            if key not in (1, "target"):
                plan[key,] = Padded(shape, 0, None)
            elif "float" in str(first[key].dtype):
                plan[key,] = Padded(shape, math.nan, None)
            else:
                plan[key,] = Padded(shape, IGNORED, torch.int64)
        return plan

    def applied(self, samples: Sequence[Any]) -> list[Any]:
        """The samples, each padded by itself, for a `collate_fn`. Arrays stay arrays, and tensors tensors."""
        if not all(map(_has_roles, samples)):
            return [each for (each,) in self.applied([(sample,) for sample in samples])]
        padded: list[Any] = [dict(each) if isinstance(each, Mapping) else list(each) for each in samples]
        for (key,), how in self.plan(samples).items():
            for sample in padded:
                own = as_tensor(sample[key])
                grown = own.new_full(how.shape, how.fill, dtype=how.dtype)
                grown[tuple(map(slice, own.shape))] = own
                sample[key] = grown if isinstance(sample[key], Tensor) else grown.numpy()
        return [tuple(new) if isinstance(old, tuple) else new for old, new in zip(samples, padded, strict=True)]

    def _spatial(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape if len(shape) < 2 else shape[:-1] if self.channels_last else shape[1:])

    def _channels(self, shape: Sequence[int]) -> int:
        return shape[-1 if self.channels_last else 0]


def why_not_padded(sample: Any) -> str | None:
    if isinstance(sample, Mapping) and "input" not in sample:
        return f"needs the keys input and target, and a sample has {some(sample)}. Keep those names"
    input = sample[_keys(sample)[0]] if _has_roles(sample) else sample
    if not isinstance(input, Tensor | np.ndarray | Unread):
        return f"needs an input that is a tensor or an array, and it is a {type(input).__name__}. Convert it"
    return None


def as_plain(sample: Any) -> Any:
    """In a dict or a list, with plain tensors. What a subclass such as MONAI's tells of a shape ends with padding."""
    if not _has_roles(sample):
        return sample.as_subclass(Tensor) if isinstance(sample, Tensor) else sample
    plain: Any = dict(sample) if isinstance(sample, Mapping) else list(sample)
    for key in _keys(sample):
        if isinstance(plain[key], Tensor) and type(plain[key]) is not Tensor:
            plain[key] = plain[key].as_subclass(Tensor)
    return plain


def _has_roles(sample: Any) -> bool:
    return isinstance(sample, Mapping | list | tuple)


def _keys(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return [key for key in ("input", "target", "weight") if key in sample]
    return list(range(min(3, len(sample))))
