"""The numbers that a forward pass divides by, and weighing the parts of a batch by one of them."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Counts that every pass has. The parts of a `SUM` are simply added.
SAMPLES, SUM, STATED = "the samples", "a sum", "the stated count"

_MEANS = {torch.mean, Tensor.mean}
_DIVISIONS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("div", "divide", "true_divide")} | {
    Tensor.div_,
    Tensor.__truediv__,
    Tensor.__itruediv__,
}
_OVER_CLASSES = {F.cross_entropy, F.nll_loss}
_OVER_ELEMENTS = {
    getattr(F, name)
    for name in (
        "binary_cross_entropy binary_cross_entropy_with_logits huber_loss kl_div l1_loss mse_loss poisson_nll_loss "
        "smooth_l1_loss soft_margin_loss"
    ).split()
}
_COUNTING = _MEANS | _DIVISIONS | _OVER_CLASSES | _OVER_ELEMENTS


class Counts(TorchFunctionMode):
    """A mode that notes each mean and each division of a forward pass, as a candidate for what the loss is a mean over.

    A count's name has the function that took it, and which of that function's it is, as in `div in dice #2`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sites: Counter[str] = Counter()
        self._found: dict[str, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _COUNTING and (count := _count_in(func, args, kwargs or {}, result)) is not None:
            self.sites[site := f"{'div' if func in _DIVISIONS else func.__name__} in {_caller()}"] += 1
            self._found[f"{site} #{self.sites[site]}"] = count
        return result

    def clear(self) -> None:
        self.sites.clear()
        self._found.clear()

    def values(self, samples: int, stated: Any, names: Iterable[str] | None = None) -> dict[str, float]:
        """All, or those of `names` that the pass has had."""
        found: dict[str, Any] = {SAMPLES: samples, SUM: 1} | ({} if stated is None else {STATED: stated}) | self._found
        wanted = list(found) if names is None else [name for name in names if name in found]
        with torch.no_grad():
            return {name: float(found[name]() if callable(found[name]) else found[name]) for name in wanted}


def site_of(name: str) -> str:
    return name.partition(" #")[0]


def is_a_division(name: str) -> bool:
    return name.startswith("div in ")


def _count_in(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """A number, a tensor, or a function that gives one."""
    if not isinstance(result, Tensor) or not args:
        return None
    second = args[1] if len(args) > 1 else kwargs.get("other", kwargs.get("target", kwargs.get("dim")))
    if func in _DIVISIONS:
        if isinstance(second, Tensor):
            return second if second.numel() == 1 and not (second.requires_grad or second.is_complex()) else None
        return second if isinstance(second, int | float) and result.numel() == 1 else None
    if not result.requires_grad:
        return None
    if func in _MEANS:
        is_over_rows = second == 0 or (isinstance(second, tuple | list) and 0 in second)
        return args[0].numel() // max(1, result.numel()) if result.numel() == 1 or is_over_rows else None
    if kwargs.get("reduction") not in ("mean", "batchmean") or not isinstance(second, Tensor):
        return None
    if func in _OVER_ELEMENTS or second.is_floating_point():
        return second.numel()
    return functools.partial(_total_weight, second, kwargs.get("weight"), kwargs.get("ignore_index", -100))


def _total_weight(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counts = target != ignored
    return counts.sum() if weight is None else weight[target[counts].long()].double().sum()


def _caller() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "outsize.parallel.")):
        frame = frame.f_back
    return frame.f_code.co_qualname


def shares_by(name: str, parts: Sequence[Mapping[str, float]]) -> list[float]:
    """The batch's loss is the sum of its parts' times these."""
    counts = [part[name] if part[SAMPLES] else 0.0 for part in parts]
    return counts if name == SUM else [count / (sum(counts) or 1) for count in counts]


def weighted(values: Sequence[float], shares: Sequence[float]) -> float:
    """The mean of nothing is NaN."""
    terms = [value * share for value, share in zip(values, shares, strict=True) if share]
    return sum(terms) if terms else sum(values) / len(values)


def silence(loss: Tensor) -> None:
    """For a loss that counts for nothing. A factor of zero would not do, since a mean of nothing divides by zero."""

    def without_nan(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None or each.is_sparse else each.nan_to_num(0, 0, 0) for each in gradients)

    for node in nodes_from(loss):
        node.register_hook(without_nan)


def nodes_from(loss: Tensor, stops_at: Callable[[Any, int], bool] = lambda *_: False) -> set[Any]:
    """The nodes of its graph, short of the edges at which to stop."""
    edges, found = [(loss.grad_fn, loss.output_nr)], set[Any]()
    while edges:
        node, number = edges.pop()
        if node is not None and not stops_at(node, number) and node not in found:
            found.add(node)
            edges += node.next_functions
    return found
