"""What a mean loss is a mean over. A part of a batch counts by that, and autograd has kept it."""

import math
from typing import Any

from torch import Tensor

from outsize.memory import private
from outsize.training.losses import Outcome

_MEAN, _SUM = 1, 2
_ELEMENTWISE = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "SoftMarginLoss")
_TRANSPARENT = ("ToCopy", "Neg", "Where", "View", "Squeeze", "Clone", "Alias")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MOST_NODES = 64


def shares_of(counts: list[float | None]) -> list[float]:
    """The batch's loss is the sum of its parts' times these. A part whose loss is a sum has the count `None`."""
    if None in counts:
        return [float(count is None) for count in counts]
    total = sum(filter(None, counts))
    return [(count or 0) / (total or 1) for count in counts]


def weighted(values: list[float], shares: list[float]) -> float:
    """The mean of nothing is NaN."""
    terms = [value * share for value, share in zip(values, shares, strict=True) if share]
    return sum(terms) if terms else sum(values) / len(values)


def count_of(outcome: Outcome, samples: int) -> float | None:
    if not samples:
        return 0
    if outcome.count is not None:
        return float(outcome.count)
    if isinstance(mask := getattr(outcome.output, "_keras_mask", None), Tensor):
        return float(mask.sum())
    root: Any = outcome.required_loss().grad_fn
    while _kind(root).startswith(_TRANSPARENT):
        root = _inner(root)
    if _kind(root) == "Mean":
        while _kind(_inner(root)) == "Mean":
            root = _inner(root)
        return float(private.saved(root, "self_sym_numel"))
    if _kind(root) == "Div" and (outcome.padding or _kind(_inner(root)) == "Sum" or _is_sum(_inner(root))):
        return float(private.saved(root, "other"))
    return None if _is_sum(root) else _count_of_a_term(root, samples)


def _count_of_a_term(root: Any, samples: int) -> float:
    """Of the first of torch's own losses in a sum, which may also have a penalty."""
    nodes = [root]
    for _ in range(_MOST_NODES):
        if not nodes:
            break
        kind = _kind(node := nodes.pop())
        if kind.startswith("NllLoss") and private.saved(node, "reduction") == _MEAN:
            return float(private.saved(node, "total_weight"))
        if kind.startswith(_ELEMENTWISE) and private.saved(node, "reduction") == _MEAN:
            return math.prod(private.saved(node, "self").shape)
        if kind in _ARITHMETIC or kind.startswith(_TRANSPARENT):
            nodes += reversed([each for each, _ in node.next_functions if each])
    return samples


def _is_sum(node: Any) -> bool:
    return _kind(node).startswith(("NllLoss", *_ELEMENTWISE)) and private.saved(node, "reduction") == _SUM


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inner(node: Any) -> Any:
    return next((each for each, _ in node.next_functions if each), None)


def silence(loss: Tensor) -> None:
    """Its gradient becomes zero. A factor of zero would not do, since a mean of nothing divides by zero."""
    if loss.grad_fn:
        loss.grad_fn.register_hook(
            lambda gradients, _: tuple(g if g is None else g.new_zeros(g.shape) for g in gradients)
        )
