"""Finding the dimensions along which an operator treats each position by itself, from what torch knows of it."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.threads.membership import TRANSFER_PREFIX
from outsize.runtime import private, trees


class Axis(NamedTuple):
    """One way to cut a call: the dimension that follows it in each of its tensors, and in each result.

    An argument with `None` is needed whole. A result with `None` is the sum over the pieces.
    """

    size: int
    arguments: tuple[int | None, ...]
    results: tuple[int | None, ...]


_declared: dict[private.OpOverload, tuple[list[list[str]], list[list[str]]]] = {}


def register_tiling(operator: Any, equation: str) -> None:
    """Say how an operator of your own may be cut into slabs.

    ```python
    outsize.register_tiling(torch.ops.mine.scale_rows, "... n _, n -> ... n _")
    ```

    Args:
        operator: One that `torch.library` has registered, with a fake kernel.
        equation: The dimensions of its tensor arguments and then of its results, as for `einops`. A name may be
            cut, and so may the leading dimensions `...`. `_` stays whole. A result that lacks a name is summed over it.

    Raises:
        ValueError: The equation cannot be read, or has not as many tensors as the operator.
    """
    func = private.overload_of(operator)
    sides = [[term.split() for term in side.split(",")] for side in equation.split("->")]
    names = [(at, name) for side in sides for term in side for at, name in enumerate(term)]
    if len(sides) != 2 or not all(re.fullmatch(r"\w+", name) or (at, name) == (0, "...") for at, name in names):
        raise ValueError(f'Cannot read {equation!r:.80}. Write it like "... n _, n -> ... n _", with spaces.')
    schema = private.schema(func)
    counts = [sum("Tensor" in str(each.type) for each in group) for group in (schema.arguments, schema.returns)]
    if counts != list(map(len, sides)):
        raise ValueError(f"{func} takes {counts[0]} tensors and gives {counts[1]}, but {equation!r} does not.")
    _declared[func] = sides[0], sides[1]


def is_declared(call: Call) -> bool:
    return call.op.func in _declared


def candidates(call: Call, results: Any) -> list[Axis]:
    """From each source in turn, those that no earlier one has taken a dimension of."""
    found: list[Axis] = []
    outputs = tensors_in(results)
    sources = [_from_equation] if is_declared(call) else [_across_dim, _from_sharding_rules, _from_batching_rules]
    for source in sources:
        for arguments, dims in source(call, outputs):
            followers = [(t, dim) for t, dim in zip(call.tensors + outputs, arguments + dims, strict=True)]
            sizes = {t.shape[dim] if dim < t.dim() else 0 for t, dim in followers if dim is not None}
            if len(sizes) == 1 and (size := sizes.pop()) > 1 and any(dim is not None for dim in arguments):
                axis = Axis(size, arguments, dims)
                found += [axis] * (not any(_clash(axis, other) for other in found))
    return found


def _clash(a: Axis, b: Axis) -> bool:
    return any(x == y and x is not None for x, y in zip(a.arguments + a.results, b.arguments + b.results, strict=True))


_Dims = tuple[int | None, ...]


def _from_equation(call: Call, outputs: list[Tensor]) -> Iterator[tuple[_Dims, _Dims]]:
    given = [call[each.name] for each in private.schema(call.op.func).arguments if "Tensor" in str(each.type)]
    terms, result_terms = _declared[call.op.func]
    named = []
    for tensor, term in zip(given + outputs, terms + result_terms, strict=False):
        if tensor is not None:
            leading = tensor.dim() - len(term) + 1 if term[:1] == ["..."] else None
            if (leading or 0) < 0 or (leading is None and len(term) != tensor.dim()):
                raise ValueError(f"{call.op.func} has a tensor {list(tensor.shape)}, which is no {' '.join(term)!r}.")
            named.append((tensor, term if leading is None else [*map(str, range(-leading, 0)), *term[1:]]))
    for name in dict.fromkeys(name for _, term in named for name in term if name != "_"):
        dims = tuple(term.index(name) if name in term and t.shape[term.index(name)] > 1 else None for t, term in named)
        yield dims[: len(call.tensors)], dims[len(call.tensors) :]


def _across_dim(call: Call, outputs: list[Tensor]) -> Iterator[tuple[_Dims, _Dims]]:
    """By torch's convention, one of its operators that takes a `dim` works along that alone."""
    along, rank = call.get("dim", -1 if call.op.name == "sort" else None), max(t.dim() for t in call.tensors)
    if call.op.func.namespace == "aten" and along not in (None, []) and rank:
        yield from across(call, outputs, [each % rank for each in ([along] if isinstance(along, int) else along)])


def across(call: Call, outputs: list[Tensor], along: list[int]) -> Iterator[tuple[_Dims, _Dims]]:
    """The other dimensions, if each tensor has them all. A result may have lost those `along`."""
    rank = max(tensor.dim() for tensor in call.tensors)
    if all(t.dim() == rank for t in call.tensors) and all(t.dim() in (rank, rank - len(along)) for t in outputs):
        for at, dim in enumerate(each for each in range(rank) if each not in along):
            yield (dim,) * len(call.tensors), tuple(dim if each.dim() == rank else at for each in outputs)


def _from_sharding_rules(call: Call, outputs: list[Tensor]) -> Iterator[tuple[_Dims, _Dims]]:
    for dims in private.sharding_rules(call.op.func, call.named(), len(outputs)):
        if len(dims) == len(outputs) + len(call.tensors):
            yield dims[len(outputs) :], dims[: len(outputs)]


def _from_batching_rules(call: Call, outputs: list[Tensor]) -> Iterator[tuple[_Dims, _Dims]]:
    """A leading dimension is a batch if `vmap` over it comes down to this very call."""
    if call.op.is_random or not outputs or not private.has_batching_rule(call.op.func):
        return
    arguments = trees.map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), call.named())
    # `vmap` needs dispatch keys that are switched off here, and a new thread has them all.
    with ThreadPoolExecutor(1, TRANSFER_PREFIX) as thread:
        batches = thread.submit(lambda: list(_leading_batches(call.op.func, arguments))).result()
    for depth, dims in enumerate(batches):
        yield dims, (depth,) * len(outputs)


def _leading_batches(func: private.OpOverload, arguments: dict[str, Any]) -> Iterator[_Dims]:
    arguments, taken = dict(arguments), {name: 0 for name, each in arguments.items() if isinstance(each, Tensor)}
    # An operator along the last dimension takes a scalar too, and its author's rule need not be right for that.
    least_rank = 0 if func.namespace == "aten" and "dim" not in arguments else 1
    while taken and (first := max((arguments[name] for name in taken), key=Tensor.dim)).dim() > least_rank:
        batched = [name for name in taken if arguments[name].shape[:1] == first.shape[:1]]
        # An example may keep a batch of one, which the rule then folds back.
        is_dropped = _maps_to_itself(func, arguments, batched, keep_dim=False)
        if not is_dropped and not _maps_to_itself(func, arguments, batched, keep_dim=True):
            return
        yield tuple(taken[name] if name in batched else None for name in taken)
        if not is_dropped:
            return
        for name in batched:
            arguments[name], taken[name] = arguments[name][0], taken[name] + 1


def _maps_to_itself(func: private.OpOverload, arguments: dict[str, Any], batched: list[str], *, keep_dim: bool) -> bool:
    def example(*tensors: Tensor) -> list[Tensor]:
        return tensors_in(func(**arguments | dict(zip(batched, tensors, strict=True))))

    batches = [arguments[name].unsqueeze(1) if keep_dim else arguments[name] for name in batched]
    with suppress(RuntimeError, IndexError, ValueError, AssertionError):
        example(*(each[0] for each in batches))  # A rule does not check that, and would take a matrix for a batch.
        with _CallLog() as log:
            func(**arguments)
            torch.vmap(example)(*batches)
        return len(log.calls) == 2 and log.calls[0] == log.calls[1]
    return False


class _CallLog(private.Mode):
    """Notes the operations that compute, with their arguments' shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.calls.append((func, trees.map_only(Tensor, lambda tensor: tuple(tensor.shape), (args, kwargs))))
        return func(*args, **kwargs or {})
