"""Padding samples of mixed sizes to one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from outsize.data.errors import DataError, some
from outsize.nn.extents import IGNORED


class Padded(NamedTuple):
    shape: tuple[int, ...]
    fill: float
    dtype: torch.dtype | None


class Padding(NamedTuple):
    """Each spatial dimension grows at its end, to the batch's longest and on to a multiple."""

    multiple: int
    channels_last: bool

    def plan(self, samples: Sequence[Any]) -> dict[Any, Padded]:
        """What becomes of the input, and of a target and a weight that have a value for each of its points."""
        first = samples[0]
        if isinstance(first, Mapping) and "input" not in first:
            raise DataError(f"`pad` needs the keys input and target, and a sample has {some(first)}. Keep those names.")
        keys = ["input", "target", "weight"] if isinstance(first, Mapping) else range(min(3, len(first)))
        own = [self._spatial(sample[keys[0]].shape) for sample in samples]
        if len({len(sizes) for sizes in own}) > 1:
            return {}
        common = tuple(-(-max(sizes) // self.multiple) * self.multiple for sizes in zip(*own, strict=True))
        plan = {}
        for role, key in enumerate(keys):
            if isinstance(first, Mapping) and key not in first:
                continue
            shapes = [tuple(getattr(sample[key], "shape", ())) for sample in samples]
            if shapes == own:
                shape = common
            elif [self._spatial(each) for each in shapes] == own and len({self._channels(s) for s in shapes}) == 1:
                shape = (*common, shapes[0][-1]) if self.channels_last else (shapes[0][0], *common)
            else:
                continue
            if role != 1:
                plan[key] = Padded(shape, 0, None)
            elif "float" in str(first[key].dtype):
                plan[key] = Padded(shape, math.nan, None)
            else:
                plan[key] = Padded(shape, IGNORED, torch.int64)
        return plan

    def _spatial(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape if len(shape) < 2 else shape[:-1] if self.channels_last else shape[1:])

    def _channels(self, shape: Sequence[int]) -> int:
        return shape[-1 if self.channels_last else 0]
