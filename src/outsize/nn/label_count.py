"""Counting the labels that a cross-entropy is a mean over."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class LabelCount(TorchFunctionMode):
    """The mode that counts them: those that are not ignored, by the weights of their classes.

    Attributes:
        total: `None` if there was no such mean.
    """

    total: Tensor | None = None
    _only_mean: Tensor | None = None

    def of(self, loss: Any) -> Tensor | None:
        """The total, if the loss is one such mean and nothing else."""
        return self.total if loss is self._only_mean else None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_mean = func in (F.cross_entropy, F.nll_loss) and kwargs and kwargs.get("reduction") == "mean"
        if is_mean and not (target := args[1]).is_floating_point():
            counts, weight = target != kwargs["ignore_index"], kwargs.get("weight")
            count = counts.sum() if weight is None else (weight.detach()[target * counts] * counts).sum()
            self.total, self._only_mean = (count, result) if self.total is None else (self.total + count, None)
        return result
