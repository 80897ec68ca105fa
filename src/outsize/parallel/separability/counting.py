"""The numbers that a forward pass divides by, and weighing the parts of a batch by one of them."""

import functools
import itertools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FrameType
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

_Site = tuple[CodeType, int]


class Counts(TorchFunctionMode):
    """A mode that notes each mean and each division of a forward pass, as a candidate for what the loss is a mean over.

    A count's name has the function that took it, and which of that function's it is, as in `div in dice #2`.

    Attributes:
        depth: While it is above 0, only the sites of counts are noted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0
        self._times: Counter[str] = Counter()
        self._found: dict[str, Any] = {}
        self._sites: set[_Site] = set()
        self._scalars: list[tuple[_Site, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        count = _count_in(func, args, kwargs or {}, result) if func in _COUNTING else None
        is_differentiated = isinstance(result, Tensor) and result.grad_fn is not None
        if count is not None or (is_differentiated and not self.depth):
            frame = caller()
            if count is not None:
                self._times[
                    name := f"{'div' if func in _DIVISIONS else func.__name__} in {frame.f_code.co_qualname}"
                ] += 1
                self._found[f"{name} #{self._times[name]}"] = count
            is_differentiated = is_differentiated and not _is_in_kerass_batch_norm(frame)
            if is_differentiated and result.numel() == 1:
                self._scalars.append(((frame.f_code, frame.f_lasti), result.detach()))
            elif is_differentiated and result.numel():
                self._sites.add((frame.f_code, frame.f_lasti))
        return result

    def clear(self) -> None:
        for each in (self._times, self._found, self._sites, self._scalars):
            each.clear()

    def sites(self) -> set[int]:
        """The places in the code at which the pass has computed something, each as a number.

        A single number that is zero does not count, since a term that is empty or switched off shows nothing of itself.
        """
        sites = set(self._sites)
        for device in {scalar.device for _, scalar in self._scalars}:
            own = [(site, scalar.reshape(()) != 0) for site, scalar in self._scalars if scalar.device == device]
            are_active = torch.stack([is_active for _, is_active in own]).tolist()
            sites.update(site for (site, _), is_active in zip(own, are_active, strict=True) if is_active)
        return {_number_of(*site) for site in sites}

    def values(self, samples: int, stated: Any, names: Iterable[str] | None = None) -> dict[str, float]:
        """All, or those of `names` that the pass has had."""
        found: dict[str, Any] = {SAMPLES: samples, SUM: 1} | ({} if stated is None else {STATED: stated}) | self._found
        wanted = list(found) if names is None else [name for name in names if name in found]
        with torch.no_grad():
            return {name: float(found[name]() if callable(found[name]) else found[name]) for name in wanted}


def _is_in_kerass_batch_norm(frame: FrameType) -> bool:
    """A trial holds its statistics constant, so what is differentiated there is not what is in a step."""
    name = frame.f_code.co_qualname
    is_named_so = name in ("moments", "batch_normalization") or name.startswith("BatchNormalization.")
    return is_named_so and frame.f_globals.get("__name__", "").startswith("keras.")


def is_a_divisor(func: Any, position: int) -> bool:
    return func in _DIVISIONS and position == 1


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


def caller() -> FrameType:
    """The code that has called the function which a mode is being shown."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "outsize.parallel.")):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _number_of(code: CodeType, offset: int) -> int:
    """The same in every process, whichever of a call's instructions Python has come to run it at."""
    line, _, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return zlib.crc32(f"{code.co_qualname},{(line or 0) - code.co_firstlineno},{column},{end}".encode())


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
