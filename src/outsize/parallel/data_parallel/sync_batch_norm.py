"""Batch normalisation by the statistics of the whole batch. Torch's `SyncBatchNorm` runs only on GPUs, and Keras's
`synchronized` not on torch at all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.separability import batch_norms
from outsize.parallel.separability.counting import Counts
from outsize.runtime import frameworks, private


class SyncBatchNorm(Counts):
    """A mode under which batch norms in training sum their statistics over the processes.

    Attributes:
        is_on: False while the process has the whole batch.
        counts: False while it has a stand-in, which must not move the statistics.
        was_used: Since `begin`.
    """

    def __init__(self, group: Communicator) -> None:
        super().__init__()
        self.group = group
        self.begin(1)

    def begin(self, samples: int | None) -> None:
        """A step on a part of so many samples, or with `None` on the whole batch."""
        self.is_on, self.counts, self.was_used = samples is not None, bool(samples), False
        self.clear()

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        with frameworks.moments_by(model, self._unfused_moments), self:
            yield

    @contextmanager
    def off(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.is_on and (norm := batch_norms.in_training(func, args, kwargs or {})) is not None:
            return self._batch_norm(norm)
        if func is torch.autograd.backward and self.was_used:
            with self:  # Checkpointing runs a block again.
                return private.backward_under_function_modes(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def moments(self, mean: Tensor, variance: Tensor, count: Any) -> tuple[Tensor, Tensor, Tensor]:
        """From this process's. In double precision, in which the difference of squares loses nothing."""
        self.was_used, mean = True, mean.double()
        own = torch.stack([torch.ones_like(mean), mean, variance.double() + mean * mean]) * (count * self.counts)
        count, total, squares = _Sum.apply(own, self.group)
        mean = total / (divisor := count.clamp(min=1))
        return mean, (squares / divisor - mean * mean).clamp(min=0), count

    def _batch_norm(self, norm: batch_norms.Arguments) -> Tensor:
        input, running_mean, running_var, weight, bias, _, momentum, eps = norm
        with torch.no_grad():
            kind = torch.promote_types(input.dtype, torch.float32)
            mean, variance, count = self.moments(*batch_norms.moments_of(norm), input.numel() // input.shape[1])
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        weight = mean.new_ones(mean.shape, dtype=kind) if weight is None else weight.to(kind)
        bias = torch.zeros_like(weight) if bias is None else bias.to(kind)
        return _Normalised.apply(input, weight, bias, mean.to(kind), variance.to(kind), count, eps, self)

    def _unfused_moments(self, usual: Callable[..., Any], inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, variance = usual(inputs, mask)
        if not self.is_on:
            return mean, variance
        count = inputs.numel() // mean.numel() if mask is None else mask.sum()
        whole_mean, whole_variance, _ = self.moments(mean, variance, count)
        return whole_mean.to(mean.dtype), whole_variance.to(variance.dtype)


class _Sum(torch.autograd.Function):
    """An all-reduce that autograd can go through."""

    @staticmethod
    def forward(context: Any, own: Tensor, group: Communicator) -> Tensor:
        context.group = group
        group.all_reduce([total := own.clone()])
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient.contiguous(), context.group), None


class _Normalised(torch.autograd.Function):
    """A batch norm by given statistics. It saves only the input, as the usual kernel does."""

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
        norm: SyncBatchNorm,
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
        context.group.all_reduce([totals := torch.stack([of_weight, of_bias])])
        of_input, scale = None, weight * inverse_deviation
        if context.needs_input_grad[0]:
            # What reaches the input through the statistics is linear in the normalised input.
            slope, offset = totals * (-scale * context.counts / count.clamp(min=1)).to(scale.dtype)
            of_input = torch.native_batch_norm(input, slope, offset, mean, variance, False, 0.0, eps)[0]
            of_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
        return of_input, of_weight, of_bias, None, None, None, None, None
