"""Recognising a batch norm in training, however it is called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Arguments(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


_ORDERS = {
    F.batch_norm: Arguments._fields,
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"),
}


def in_training(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments | None:
    """The arguments, if a function mode has been shown a batch norm that takes the batch's statistics."""
    if (order := _ORDERS.get(func)) is None:
        return None
    named = dict(zip(order, args, strict=False)) | kwargs
    found = Arguments(**{name: value for name, value in named.items() if name in order})
    return found if found.training else None


@torch.no_grad()
def moments_of(norm: Arguments) -> tuple[Tensor, Tensor]:
    """The norm's own kernel is several times faster than `var_mean`, though it also writes an output."""
    ones = norm.input.new_ones(norm.input.shape[1], dtype=torch.promote_types(norm.input.dtype, torch.float32))
    if not norm.input.numel():
        return ones, ones
    _, mean, inverse_deviation = torch.native_batch_norm(norm.input, ones, ones, None, None, True, 0.0, norm.eps)
    return mean, inverse_deviation.double() ** -2 - norm.eps
