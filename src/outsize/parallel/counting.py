"""What a mean loss is a mean over. A part of a batch counts by that, and autograd has kept it."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

from outsize.memory import private
from outsize.training.losses import Outcome

_MEAN, _SUM = 1, 2
_ELEMENTWISE = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "SoftMarginLoss")
_TRANSPARENT = ("ToCopy", "Neg", "Where", "View", "Squeeze", "Clone", "Alias", "Stack")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mean", "Sum")
_MOST_TERMS = 1000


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


@contextmanager
def noting_keras_masks() -> Iterator[list[Tensor]]:
    """Keras folds a mask into the weights, so the graph does not show what it has counted."""
    masks: list[Tensor] = []
    losses: Any = sys.modules.get("keras.src.losses.loss")
    usual = losses and losses.apply_mask

    def apply_mask(sample_weight: Any, mask: Any, dtype: Any, reduction: str) -> Any:
        if mask is not None and reduction in ("mean", "sum_over_batch_size"):
            masks.append(mask)
        return usual(sample_weight, mask, dtype, reduction)

    with mock.patch.object(losses, "apply_mask", apply_mask) if losses else nullcontext():
        yield masks


def count_of(outcome: Outcome, samples: int, keras_masks: Sequence[Tensor] = ()) -> float | None:
    """Of a loss with several terms, that of the first mean. The others may be penalties."""
    if not samples:
        return 0
    if outcome.count is not None:
        return float(outcome.count)
    if keras_masks:
        return float(keras_masks[0].bool().sum())
    root = outcome.required_loss().grad_fn
    if outcome.padding and _kind(root) == "Div":
        return _divisor(root)
    terms = list(itertools.islice(_terms(root), _MOST_TERMS))
    if means := [term for term in terms if term.over is not None]:
        return min(means, key=lambda term: term.may_be_a_penalty).over
    return None if terms and all(term.is_sum for term in terms) else samples


class _Term(NamedTuple):
    """A mean `over` so many, a sum, or neither."""

    over: float | None = None
    is_sum: bool = False
    may_be_a_penalty: bool = False


def _terms(root: Any) -> Iterator[_Term]:
    """Going through the arithmetic on single numbers, down to each reduction."""
    nodes = [root]
    while nodes:
        kind, inner = _kind(node := nodes.pop()), _inner(node) if node else None
        is_reduction = kind in ("Mean", "Sum") and not _kind(inner).startswith("Stack") and _size(node) > 1
        if kind.startswith(("NllLoss", *_ELEMENTWISE)):
            yield _loss_term(node)
        elif is_reduction and kind == "Sum":
            yield _Term(is_sum=_kind(inner) not in ("Mean", "Div"))
        elif kind == "Mean" and (is_reduction or not _is_reduced(inner)):
            while _kind(_inner(node)) == "Mean":
                node = _inner(node)
            yield _Term(_size(node), may_be_a_penalty=True)
        elif kind == "Sum" and not _is_reduced(inner):
            yield _Term(is_sum=True)
        elif kind == "Div" and all(term.is_sum for term in itertools.islice(_terms(inner), _MOST_TERMS)):
            yield _Term(_divisor(node))
        elif kind in _ARITHMETIC or kind.startswith(_TRANSPARENT):
            nodes += reversed([each for each, _ in node.next_functions if each])
        else:
            yield _Term()


def _loss_term(node: Any) -> _Term:
    if private.saved(node, "reduction") != _MEAN:
        return _Term(is_sum=private.saved(node, "reduction") == _SUM)
    is_nll = _kind(node).startswith("NllLoss")
    return _Term(float(private.saved(node, "total_weight")) if is_nll else private.saved(node, "self").numel())


def _is_reduced(node: Any) -> bool:
    """Whether it gives single numbers, and not what a part of one sample has."""
    while _kind(node) in ("Add", "Sub", "Mul", "Div") or _kind(node).startswith(_TRANSPARENT):
        node = _inner(node)
    is_loss = _kind(node).startswith(("NllLoss", *_ELEMENTWISE)) and private.saved(node, "reduction")
    return bool(is_loss) or (_kind(node) in ("Mean", "Sum") and private.saved(node, "dim") is None)


def _size(reduction: Any) -> int:
    return math.prod(private.saved(reduction, "self_sym_sizes"))


def _divisor(node: Any) -> float:
    other = private.saved(node, "other")
    is_number = isinstance(other, Tensor) and other.is_cpu and other.untyped_storage().data_ptr()
    with private.without_modes() if is_number else nullcontext():  # A mode would get a Python number for it.
        return float(other)


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inner(node: Any) -> Any:
    return next((each for each, _ in node.next_functions if each), None)


def silence(loss: Tensor) -> None:
    """Its gradient becomes zero. A factor of zero would not do, since a mean of nothing divides by zero."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    while nodes:
        (node := nodes.pop()).register_hook(
            lambda found, _: tuple(g if g is None else g.new_zeros(g.shape) for g in found)
        )
        if (_kind(node) in _ARITHMETIC or _kind(node).startswith(_TRANSPARENT)) and _is_reduced(_inner(node)):
            nodes += [each for each, _ in node.next_functions if each and _kind(each) != "AccumulateGrad"]
