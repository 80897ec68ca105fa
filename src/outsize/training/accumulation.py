"""Gradient accumulation: one step's gradient from several batches, as if they had been one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from outsize.data.samples import rows_of
from outsize.training.strategy import StepResult


def accumulated(
    differentiate: Callable[[Any, int], StepResult], batches: Sequence[Any], parameters: list[Tensor]
) -> StepResult:
    """`differentiate` gets a batch and its number, and leaves that batch's gradients on the parameters."""
    sums: dict[int, Tensor] = {}
    total, loss, parts = 0.0, 0.0, defaultdict[str, float](float)
    for number, batch in enumerate(batches):
        stepped = differentiate(batch, number)
        if not (count := rows_of(batch) if stepped.terms is None else stepped.terms):
            continue  # Its loss is a mean of nothing.
        if not stepped.is_finite:
            return stepped._replace(failed_batch=number)
        # They stay a mean, since sums over many tokens would overflow in half precision.
        share, total = count / (total + count), total + count
        for each in sums.values():
            each.mul_(1 - share)
        for at, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is not None:
                sums[at] = sums[at].add_(gradient, alpha=share) if at in sums else gradient * share
            parameter.grad = None
        loss += count * stepped.loss
        for name, part in stepped.parts.items():
            parts[name] += count * float(part)
    for at, parameter in enumerate(parameters):
        parameter.grad = sums.get(at)
    return StepResult.of_numbers(loss / (total or 1), {name: part / total for name, part in parts.items()}, total)
