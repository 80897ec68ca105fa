"""Training for a few steps in several ways, to see which the job should take."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding
from outsize.training.doctor.flow import Gradients, check_dead_units, dead_layer

# As shares of the first loss: a fall that counts as learning, one that is slight, and one that is next to none.
_LEARNS, _STALLS, _STANDS = 0.1, 0.03, 0.01
_MOST_DECADES = 7
_BATCHES_FOR_STATISTICS = 8


def check_input_scale(experiment: Experiment) -> list[Finding]:
    """An odd scale is a fault only if the model learns better without it. Later checks then get it standardised."""
    inputs = [_input_of(batch) for batch in experiment.batches[:_BATCHES_FOR_STATISTICS]]
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in inputs):
        return []
    is_table = all(each.dim() == 2 and each.shape[1] == inputs[0].shape[1] for each in inputs)
    mean, spread = _moments(inputs, by_column=False)
    seen = f"The inputs have a mean of {float(mean):.3g} and a standard deviation of {float(spread):.3g}"
    is_odd = not (0.02 < spread < 10 and abs(mean) < 5 * spread)
    if is_table:
        means, spreads = _moments(inputs, by_column=True)
        if (sizes := torch.hypot(means, spreads)).max() > max(10, 30 * float(sizes.median())):
            mean, spread, is_odd = means, torch.where(spreads > 0, spreads, 1), True
            seen = f"The input's column {sizes.argmax()} is about {sizes.max():.3g}, and most {sizes.median():.2g}"
    if not is_odd or not spread.all():
        return []
    standardised = [
        _with_input(batch, ((x := _input_of(batch)) - mean.to(x)) / spread.to(x)) for batch in experiment.batches
    ]
    (_, own), (_, better) = experiment.train(1), experiment.train(1, standardised)
    start = experiment.loss(experiment.fresh(), standardised)
    if not (better < start - _STALLS * abs(start) and better + 2 * _LEARNS * abs(better) < own):
        return []
    experiment.batches = standardised
    how = "each column by its own mean and standard deviation" if mean.dim() else f"(x - {mean:.3g}) / {spread:.3g}"
    message = (
        f"{seen}. After {experiment.steps} steps the loss {_is(own)}, and with standardised inputs it {_is(better)}."
    )
    return [Finding("input-scale", message, f"Standardise them in a `transform`, and alike when predicting: {how}.")]


def check_learning(experiment: Experiment, gradients: Gradients) -> list[Finding]:
    start = experiment.loss(experiment.fresh())
    learner, own = experiment.train(1)
    dead = dead_layer(experiment, learner) if math.isfinite(own) else None
    stalls = not own < start - _STALLS * abs(start)
    if stalls and (vanishing := gradients.check_vanishing()):
        return vanishing
    scores = _sweep(experiment, start, own) if experiment.rates else {0: own}
    best = min(scores, key=scores.__getitem__)
    gain, best_gain = start - own, start - scores[best]
    is_too_low = best >= 2 and gain < _STANDS * abs(start)
    is_too_high = best < 0 and (gain < 0.35 * best_gain or (best <= -2 and 0 < 3 * scores[best] < own))
    can_do_better = best_gain > _LEARNS * abs(start) or (own > start + abs(start) and best_gain > 0)
    if can_do_better and (is_too_low or is_too_high):
        # The very best often lies at the edge of diverging.
        safe = min(at for at, score in scores.items() if start - score >= 0.85 * best_gain)
        experiment.factor, rate = 10.0**safe, max(experiment.rates)
        tried = ", ".join(f"{scores[at]:.3g} at {rate * 10.0**at:.2g}" for at in sorted(scores))
        message = (
            f"A learning rate of {rate:.2g} is too {'low' if is_too_low else 'high'}. From {start:.3g}, the loss after "
            f"{experiment.steps} steps is {tried}.{f' At its own rate, {dead}.' * bool(dead)}"
        )
        return [
            Finding(
                "learning-rate", message, f"Set it to about {rate * experiment.factor:.2g}.", rate * experiment.factor
            )
        ]
    if dead:
        return check_dead_units(experiment, experiment.train(1)[0], f"After {experiment.steps} steps")
    if not math.isfinite(own):
        message = f"The loss is not finite within {experiment.steps} steps, and no lower learning rate learns."
        return [Finding("non-finite", message, "Give the job a `clip_norm`, and guard logs, roots and quotients.")]
    return _check_one_batch(experiment, 10.0**best) if stalls and best_gain < _LEARNS * abs(start) else []


def _sweep(experiment: Experiment, start: float, own: float) -> dict[int, float]:
    """By powers of ten, each way until the loss has clearly turned for the worse."""
    scores = {0: own}
    for direction in (-1, 1):
        for decades in range(direction, direction * (_MOST_DECADES + 1), direction):
            last = scores[decades - direction]
            has_levelled = abs(last - start) < _STALLS * abs(start) and min(scores.values()) < last
            if (direction < 0 and decades < -3 and has_levelled) or (direction > 0 and not last < start + abs(start)):
                break
            if not experiment.has_time:
                experiment.notes.append(f"There was time for only {len(scores)} learning rates.")
                return scores
            scores[decades] = experiment.train(10.0**decades)[1]
            if last < start - _LEARNS * abs(start) and scores[decades] > last:
                break
    return scores


def _check_one_batch(experiment: Experiment, factor: float) -> list[Finding]:
    one = experiment.batches[:1]
    start = experiment.loss(experiment.fresh(), one)
    end = min(experiment.train(each, one)[1] for each in {1.0, factor, 10 * factor})
    if end < start - _LEARNS * abs(start):
        experiment.notes.append(
            f"The model can overfit one batch, from {start:.3g} to {end:.3g}, but {experiment.steps} steps on "
            "new batches hardly lower the loss. If a longer run does not either, check that the targets belong to "
            "their inputs."
        )
        return []
    message = (
        f"In {experiment.steps} steps on one and the same batch, the loss only goes from {start:.3g} to {end:.3g}."
    )
    fix = "Unless it is trained already, check that the inputs differ and that the output can reach the targets."
    return [Finding("underfitting", message, f"{fix} Then try a larger model.")]


def _is(loss: float) -> str:
    return f"is {loss:.3g}" if math.isfinite(loss) else "has diverged"


def _moments(inputs: list[Tensor], *, by_column: bool) -> tuple[Tensor, Tensor]:
    found = [torch.var_mean(each.float(), 0 if by_column else None, correction=0) for each in inputs]
    variances, means = (torch.stack(each).cpu() for each in zip(*found, strict=True))
    return means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()


def _input_of(batch: Any) -> Any:
    return batch.get("input") if isinstance(batch, Mapping) else batch[0] if isinstance(batch, list) else None


def _with_input(batch: Any, input: Tensor) -> Any:
    changed = copy.copy(batch)
    changed["input" if isinstance(batch, Mapping) else 0] = input
    return changed
