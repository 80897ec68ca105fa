"""A random function that always gets the same random numbers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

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


class _Centred(TorchFunctionMode):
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
