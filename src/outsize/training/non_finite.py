"""Finding where a NaN or an infinity first appeared."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from outsize.training.job import Job
from outsize.training.layers import Layers, floats_in, named_weights
from outsize.training.learner import Learner


def is_finite(tensor: Tensor) -> bool:
    """By a sum, which needs no second tensor. It overflows only where the values are about to."""
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    return math.isfinite(values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).abs())


def spoiled_anywhere(learner: Learner) -> str | None:
    return _last_of(learner, spoiled_weights(learner.model, learner.strategy.holds))


def _last_of(learner: Learner, finding: str | None) -> str | None:
    return next(filter(None, reversed(learner.strategy.gather(finding))), None)


def spoiled_weights(model: nn.Module, holds: Callable[[Tensor], bool] = lambda weight: True) -> str | None:
    """A bad gradient flows towards the input, so the last weight that has it is the nearest to its source."""
    weights = reversed(named_weights(model).items())
    name = next((name for name, weight in weights if holds(weight) and not is_finite(weight)), None)
    return name and f"an update has spoiled the weights, from {name!r} back towards the input"


def spoiled_gradient(model: nn.Module) -> str | None:
    weights = reversed(named_weights(model).items())
    name = next((name for name, weight in weights if weight.grad is not None and not is_finite(weight.grad)), None)
    return name and f"the gradient is not finite, from {name!r} back towards the input"


def is_in_batch(job: Job, batch: Any) -> bool:
    is_padded = any(each.samples.padding for each in job.loading if each)
    return not all(map(is_finite, floats_in(batch)[: 1 if is_padded else None]))  # Targets are padded with NaN.


def origin(learner: Learner, batch: Any, loss: float) -> str:
    """Of the step that has just failed, which is run once more."""
    if math.isfinite(loss):
        return _last_of(learner, spoiled_gradient(learner.model)) or "the gradient's norm overflows"
    if spoiled := spoiled_anywhere(learner):
        return spoiled
    learner.rewind_random_numbers()
    where = _last_of(learner, _first_layer(learner, batch))
    where = where or "every layer's output is finite, so it first appears in the loss itself"
    is_bad_batch = any(learner.strategy.gather(is_in_batch(learner.job, batch)))
    return f"the batch has values that are not finite, and {where}" if is_bad_batch else where


def _first_layer(learner: Learner, batch: Any) -> str | None:
    layers, found = Layers(learner.model), list[str]()

    def look(layer: nn.Module, inputs: Any, output: Any) -> None:
        # Minus infinity is how attention is masked, so it counts only once it has become a NaN.
        if not found and any(not is_finite(each.clamp(min=0)) for each in floats_in(output)):
            if all(map(is_finite, floats_in(inputs))):
                found.append(f"it first appears in the output of {layers.name(layer)}")
            else:
                found.append(f"it first appears in the input of {layers.name(layer)}")

    with torch.no_grad(), layers.watched(look):
        learner.evaluate(batch)
    return found[0] if found else None
