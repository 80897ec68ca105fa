"""Batch normalisation by the statistics of the whole batch. Torch's `SyncBatchNorm` runs only on GPUs, and Keras's
`synchronized` not on torch at all.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outsize.nn.keras_models import is_keras, layers_of
from outsize.parallel.talking.group import Group


class WholeBatchNorm:
    """While it is installed, batch norms in training sum their statistics over the processes.

    Attributes:
        counts: False while the process has a stand-in, which must not move the statistics.
        was_used: Since it was last installed.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.counts, self.was_used = group, True, False

    @contextmanager
    def installed(self, model: nn.Module, *, counts: bool) -> Iterator[None]:
        """The function is replaced, since a mode is not on when checkpointing runs a block again."""
        self.counts, self.was_used = counts, False
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(F, "batch_norm", functools.partial(self._batch_norm, F.batch_norm)))
            for layer in layers_of(model):
                if is_keras(layer, "BatchNormalization"):
                    vars(layer)["_moments"] = functools.partial(self._keras_moments, layer._moments)
                    stack.callback(vars(layer).pop, "_moments")
            yield

    def moments(self, mean: Tensor, variance: Tensor, count: Any) -> tuple[Tensor, Tensor, Tensor]:
        """From this process's. In double precision, in which the difference of squares loses nothing."""
        self.was_used, mean = True, mean.double()
        own = torch.stack([torch.ones_like(mean), mean, variance.double() + mean * mean]) * (count * self.counts)
        count, total, squares = _Sum.apply(own, self.group)
        mean = total / (divisor := count.clamp(min=1))
        return mean, (squares / divisor - mean * mean).clamp(min=0), count

    def _batch_norm(
        self,
        usual: Callable[..., Tensor],
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return usual(input, running_mean, running_var, weight, bias, training, momentum, eps)
        with torch.no_grad():
            kind = torch.promote_types(input.dtype, torch.float32)
            mean, variance, count = self.moments(*_own_moments(input, kind, eps), input.numel() // input.shape[1])
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        weight = mean.new_ones(mean.shape, dtype=kind) if weight is None else weight.to(kind)
        bias = torch.zeros_like(weight) if bias is None else bias.to(kind)
        return _Normalised.apply(input, weight, bias, mean.to(kind), variance.to(kind), count, eps, self)

    def _keras_moments(self, usual: Callable[..., Any], inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, variance = usual(inputs, mask)
        count = inputs.numel() // mean.numel() if mask is None else mask.sum()
        whole_mean, whole_variance, _ = self.moments(mean, variance, count)
        return whole_mean.to(mean.dtype), whole_variance.to(variance.dtype)


def _own_moments(input: Tensor, kind: torch.dtype, eps: float) -> tuple[Tensor, Tensor]:
    """The norm's own kernel is several times faster than `var_mean`, though it also writes an output."""
    ones = input.new_ones(input.shape[1], dtype=kind)
    if not input.numel():
        return ones, ones
    _, mean, inverse_deviation = torch.native_batch_norm(input, ones, ones, None, None, True, 0.0, eps)
    return mean, inverse_deviation.double() ** -2 - eps


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: Group) -> Tensor:
        context.group = group
        group.add_up([total := own.clone()])
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient.contiguous(), context.group), None


class _Normalised(torch.autograd.Function):
    """It keeps only the input, as the usual kernel does."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        norm: WholeBatchNorm,
    ) -> Tensor:
        context.save_for_backward(input, weight, mean, variance, count)
        context.eps, context.group, context.counts = eps, norm.group, norm.counts
        return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight, mean, variance, count), eps = context.saved_tensors, context.eps
        inverse_deviation = (variance + eps).rsqrt()
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, mean, variance, mean, inverse_deviation, False, eps, [False, True, True]
        )
        context.group.add_up([totals := torch.stack([of_weight, of_bias])])
        of_input, scale = None, weight * inverse_deviation
        if context.needs_input_grad[0]:
            # What reaches the input through the statistics is linear in the normalised input.
            slope, offset = totals * (-scale * context.counts / count.clamp(min=1)).to(scale.dtype)
            of_input = torch.native_batch_norm(input, slope, offset, mean, variance, False, 0.0, eps)[0]
            of_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
        return of_input, of_weight, of_bias, None, None, None, None, None
