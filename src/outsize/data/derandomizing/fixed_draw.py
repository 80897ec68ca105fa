"""A random function that always gets the same random numbers."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outsize.data.samples import has_rows, leaves, rows_of
from outsize.runtime.rng import Generators, generator_of

# A loop that draws until it is content would never end.
_MOST_CENTRED = 1000
_CENTRES = {torch.rand: 0.5, torch.rand_like: 0.5, torch.randn: 0.0, torch.randn_like: 0.0}


@dataclass(frozen=True)
class FixedDraw:
    """A loader seeds its generators with `fixed_seed`, whatever the sample.

    Attributes:
        is_centred: Torch's uniform and normal numbers are their means, so that noise and jitter are nil.
    """

    function: Callable[[Any], Any]
    fixed_seed: str
    is_centred: bool = False

    def __call__(self, sample: Any) -> Any:
        with _Centred() if self.is_centred else nullcontext():
            return self.function(sample)


@dataclass(frozen=True)
class EachAlone:
    """A `batch_transform` that is held to one draw for each sample, so that none is mixed with another."""

    fixed: FixedDraw

    def __call__(self, batch: Any) -> Any:
        device = next((each.device for each in leaves(batch) if isinstance(each, Tensor)), None)
        generators, count, results = Generators.of_data(self.fixed, generator_of(device)), rows_of(batch), []
        for at in range(count):
            with generators.seeded(self.fixed.fixed_seed):
                results.append(self.fixed(_row(batch, at, count)))
        return _joined(results)


def _row(batch: Any, at: int, count: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(each, at, count) for key, each in batch.items()}
    if isinstance(batch, list | tuple) and any(has_rows(each) and len(each) == count for each in leaves(batch)):
        return [_row(each, at, count) for each in batch]
    return batch[at : at + 1] if (has_rows(batch) or isinstance(batch, list)) and len(batch) == count else batch


def _joined(results: list[Any]) -> Any:
    """What has no rows, such as mixup's share, is the same for all."""
    if isinstance(first := results[0], Mapping):
        return {key: _joined([each[key] for each in results]) for key in first}
    if isinstance(first, list | tuple) and any(map(has_rows, leaves(first))):
        return [_joined(list(column)) for column in zip(*results, strict=True)]
    if isinstance(first, list):
        return [item for each in results for item in each]
    return torch.cat(list(map(torch.as_tensor, results))) if has_rows(first) else first


class _Centred(TorchFunctionMode):
    """The mode under which torch's uniform and normal numbers are their means."""

    _count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        # A generator of the function's own may be seeded by it, as for a fixed projection.
        if self._count >= _MOST_CENTRED or kwargs.get("generator") or (centre := _centre(func, args, kwargs)) is None:
            return result
        self._count += 1
        return result.copy_(torch.as_tensor(centre))


def _centre(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is Tensor.uniform_:
        given = {"from": 0, "to": 1} | dict(zip(("from", "to"), args[1:], strict=False)) | kwargs
        return (given["from"] + given["to"]) / 2
    if func in (Tensor.normal_, torch.normal):
        return kwargs.get("mean", next(iter(args[func is Tensor.normal_ :]), 0))
    return _CENTRES.get(func) if callable(func) else None
