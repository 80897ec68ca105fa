"""Fitting weights to features, by passes over the rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.kernel.features import Features
from outsize.kernel.workspace import Workspace

# The true residual has rounding of its own, so it may be that many times the tolerance.
_RESTARTS, _SLACK = 2, 10
_PATIENCE, _PATIENCE_FOR_SVR = 10, 25
_NARROWING, _NARROWEST, _HALVINGS = 0.3, 1e-5, 30
# The rows for each landmark that a preconditioner is taken on.
_SAMPLE_FOR_ALL_STEPS, _SAMPLE_FOR_ONE_STEP = 12, 6


class Solution(NamedTuple):
    """The weights that a solver has found."""

    weights: Tensor
    iterations: int
    has_converged: bool


class _Patience:
    """Tells when a solver has stalled.

    If so many iterations in float32 have not halved what is left, its rounding is in the way.
    """

    def __init__(self, iterations: int, features: Features) -> None:
        self._iterations, self._applies, self._least = iterations, features.is_float32, [math.inf]

    def is_over(self, left: float) -> bool:
        least = self._least
        least.append(min(least[-1], left))
        return self._applies and len(least) > self._iterations and least[-1] >= least[-self._iterations - 1] / 2


def least_squares(
    features: Features,
    targets: Tensor,
    row_weights: Tensor,
    alpha: float,
    most_iterations: int,
    tolerance: float,
    generator: np.random.RandomState,
    work: Workspace,
) -> Solution:
    """Preconditioned conjugate gradients, for all targets at once, until the objective can fall by `tol` at most.

    In float32, the residual that they keep drifts from the true one. So they start again from that until both agree.
    """
    solve = features.preconditioner(row_weights, alpha, _SAMPLE_FOR_ALL_STEPS, generator)
    weights, penalties = work.zeros(len(features.is_penalised), targets.shape[1]), alpha * features.is_penalised
    floor = 1e-12 * (row_weights * targets.square()).sum(0)  # Where the fit is perfect, only rounding is left.
    iterations = 0
    for attempt in range(_RESTARTS + 1):
        residual, objective = features.misfit(weights, targets, row_weights)
        residual, objective = residual - penalties * weights, objective + (penalties * weights.square()).sum(0)
        left = (residual * (direction := solve(residual))).sum(0)
        if attempt and (left <= _SLACK * tolerance * objective.maximum(floor)).all():
            return Solution(weights, iterations, True)
        best, least, patience = weights, left, _Patience(_PATIENCE, features)  # Rounding can lead the steps astray.
        while True:
            if attempt == _RESTARTS or iterations == most_iterations:
                return Solution(best, iterations, False)
            iterations += 1
            product = features.gram_times(direction, row_weights) + penalties * direction
            step = _ratio(left, (direction * product).sum(0))
            weights, residual, objective = (
                weights + step * direction,
                residual - step * product,
                objective - step * left,
            )
            before, left = left, (residual * (solved := solve(residual))).sum(0)
            direction = solved + _ratio(left, before) * direction
            best, least = torch.where(left < least, weights, best), left.fmin(least)
            work.tell(f"iteration {iterations}  objective {float(objective.sum()):.6g}")
            if (left <= tolerance * objective.maximum(floor)).all():
                break
            if patience.is_over(float(_ratio(left, objective.maximum(floor)).max())):
                return Solution(best, iterations, False)
        if not features.is_float32:
            break
    return Solution(weights, iterations, True)


def epsilon_insensitive(
    features: Features,
    target: Tensor,
    costs: Tensor,
    epsilon: float,
    most_iterations: int,
    tolerance: float,
    generator: np.random.RandomState,
    work: Workspace,
) -> Solution:
    """SVR's objective for one target, by the method of multipliers, until the duality gap is within `tol` of it.

    The loss's two corners are rounded over a `width` that narrows. Each iteration is a Newton step, whose curvature
    comes from the rows at the corners.
    """

    def slopes_at(errors: Tensor) -> Tensor:
        shifted = errors + width * multipliers
        return shifted.sign() * ((shifted.abs() - epsilon) / width).clamp_(0, 1)

    is_penalised, patience = features.is_penalised, _Patience(_PATIENCE_FOR_SVR, features)
    weights, errors, multipliers = torch.zeros_like(is_penalised), target.clone(), torch.zeros_like(target)
    width = float(target.abs().mean() + target.std(correction=0)) or 1.0
    narrowest = _NARROWEST * width
    for iteration in range(1, most_iterations + 1):
        pulls = costs * (slopes := slopes_at(errors))
        descent = features.transposed_times(lambda span, _, pulls=pulls: pulls[span], 1) - is_penalised * weights  # type: ignore[misc]
        curvatures = costs * ((slopes != 0) & (slopes.abs() < 1)) / width
        direction = features.preconditioner(curvatures, 1.0, _SAMPLE_FOR_ONE_STEP, generator)(descent)
        del pulls, slopes, curvatures  # Each has a number for every row.
        changes, decrement = features.times(direction), float((descent * direction).sum())
        low, high = 0.0, 2.0
        for _ in range(_HALVINGS):  # The derivative along the line rises, and needs no pass.
            middle = (low + high) / 2
            rise = (is_penalised * (weights + middle * direction) * direction).sum()
            is_short = rise < (costs * slopes_at(errors - middle * changes) * changes).sum()
            low, high = (middle, high) if is_short else (low, middle)
        weights, errors = weights + low * direction, errors - low * changes
        slopes, losses = slopes_at(errors), (errors.abs() - epsilon).clamp_(min=0)
        objective = float((costs * losses).sum() + (is_penalised * weights.square()).sum() / 2)
        gap = float((costs * (losses - slopes * errors + epsilon * slopes.abs())).sum())
        work.tell(f"iteration {iteration}  objective {objective:.6g}")
        del changes, losses
        if gap + decrement <= tolerance * objective:
            return Solution(weights, iteration, True)
        if patience.is_over(gap + decrement):
            return Solution(weights, iteration, False)
        # Once the width stays, multipliers from a rough solution would go round in a circle.
        if decrement <= (2 if width > narrowest else 0.1) * gap:
            multipliers, width = slopes, max(_NARROWING * width, narrowest)
    return Solution(weights, most_iterations, False)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(below > 0, above / below, 0)
