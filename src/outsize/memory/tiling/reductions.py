"""Reductions, over any dimensions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box

# How to reduce one slab, and how to merge that with the slabs before it.
_FOLDS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "amax": (torch.amax, torch.maximum),
    "amin": (torch.amin, torch.minimum),
    "max": (torch.amax, torch.maximum),
    "min": (torch.amin, torch.minimum),
    "any": (torch.any, torch.logical_or),
    "all": (torch.all, torch.logical_and),
    "logsumexp": (torch.logsumexp, torch.logaddexp),
}


def _reduced(call: Call) -> tuple[Tensor, list[int], list[int]]:
    """The input, the dimensions to reduce, and the result's shape with those kept."""
    source, dim = call["self"], call.get("dim")
    if not source.dim() or not source.numel() or (dim == [] and call.op.name in ("any", "all")):
        raise CannotTile
    dims = [each % source.dim() for each in ([dim] if isinstance(dim, int) else dim or range(source.dim()))]
    return source, dims, passes.kept_shape(source.shape, dims)


def total(plan: TilePlan, call: Call) -> Tensor:
    """`sum`, `nansum`, `mean` and `count_nonzero`."""
    source, dims, shape = _reduced(call)
    result: Tensor = plan.empty_results()
    sums = passes.accumulator(plan, shape, result.dtype)

    def add(piece: Tensor, sums: Tensor) -> None:
        piece = passes.widen((piece != 0 if call.op.name == "count_nonzero" else piece).to(result.dtype))
        sums += (torch.nansum if call.op.name == "nansum" else torch.sum)(piece, dims, keepdim=True).to(sums.dtype)

    passes.elementwise(plan, add, [source], updates=[sums], scratch=3 if source.dtype != result.dtype else 1)

    def finish(sums: Tensor, out: Tensor) -> None:
        out.copy_(sums / (source.numel() // result.numel()) if call.op.name == "mean" else sums)

    passes.elementwise(plan, finish, [sums], [result.view(shape)])
    return result


def fold(plan: TilePlan, call: Call) -> Any:
    """Reductions whose partial results merge pairwise: extremes, `any`, `all` and `logsumexp`."""
    source, dims, shape = _reduced(call)
    results = plan.empty_results()
    names = ["amin", "amax"] if call.op.name == "aminmax" else [call.op.name]
    for name, result in zip(names, tensors_in(results), strict=True):
        fold_into(plan, result.view(shape), source, dims, *_FOLDS[name])
    return results


def fold_into(
    plan: TilePlan,
    result: Tensor,
    source: Tensor,
    dims: list[int],
    reduce: Callable[..., Tensor],
    merge: Callable[..., Tensor],
) -> None:
    def kernel(box: Box, piece: Tensor, so_far: Tensor) -> None:
        partial = reduce(piece, dims, keepdim=True)
        so_far.copy_(partial if _is_first(box, dims) else merge(so_far, partial))

    operands = [Operand(source, range(source.dim())), _partial_result(result, dims)]
    plan.add_pass(source.shape, operands, kernel, scratch=2)


def extreme(plan: TilePlan, call: Call) -> Any:
    """`max`, `min`, `argmax` and `argmin`. The first of equal values wins, and NaN beats every number."""
    if "other" in call.op.positions:
        raise CannotTile
    if "dim" not in call.op.positions:
        return fold(plan, call)
    source, dims, shape = _reduced(call)
    if len(dims) > 1:
        if not source.is_contiguous():
            raise CannotTile
        source, dims, shape = source.view(-1), [0], [1]
    results = plan.empty_results()
    values, indices = results if isinstance(results, tuple) else (plan.empty(shape, source.dtype), results)
    pick, beats = (torch.max, torch.gt) if call.op.name.endswith("max") else (torch.min, torch.lt)

    def kernel(box: Box, piece: Tensor, values: Tensor, indices: Tensor) -> None:
        value, index = pick(piece, dims[0], keepdim=True)
        index += box[dims[0]].start
        if not _is_first(box, dims):
            wins = beats(value, values) | (value.isnan() & ~values.isnan())
            value, index = value.where(wins, values), index.where(wins, indices)
        values.copy_(value)
        indices.copy_(index)

    partials = [_partial_result(result.view(shape), dims) for result in (values, indices)]
    plan.add_pass(source.shape, [Operand(source, range(source.dim())), *partials], kernel, scratch=3)
    return results


def product(plan: TilePlan, call: Call) -> Tensor:
    source, dims, shape = _reduced(call)
    result: Tensor = plan.empty_results()

    def multiply(piece: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        for dim in dims:
            piece = piece.prod(dim, keepdim, dtype=result.dtype)
        return piece

    fold_into(plan, result.view(shape), source, dims, multiply, torch.mul)
    return result


def variance(plan: TilePlan, call: Call) -> Any:
    """`var` and `std`, with or without the mean."""
    source, dims, shape = _reduced(call)
    freedom = source.numel() // math.prod(shape) - (1 if call["correction"] is None else call["correction"])
    if source.is_complex() or freedom <= 0:
        raise CannotTile
    results = plan.empty_results()

    def finish(mean: Tensor, squares: Tensor, spread: Tensor, mean_out: Tensor | None = None) -> None:
        spread.copy_((squares / freedom).sqrt() if call.op.name.startswith("std") else squares / freedom)
        if mean_out is not None:
            mean_out.copy_(mean)

    outputs = [result.view(shape) for result in tensors_in(results)]
    passes.elementwise(plan, finish, passes.moments(plan, source, dims), outputs)
    return results


def vector_norm(plan: TilePlan, call: Call) -> Tensor:
    source, dims, shape = _reduced(call)
    # The meta kernel of torch 2.11 keeps a dimension of size 1 that is counted from the end.
    left = shape if call["keepdim"] else [size for dim, size in enumerate(shape) if dim not in dims]
    result, order = plan.empty(left, plan.expected.results.dtype), call["ord"]
    norms = passes.accumulator(plan, shape, result.dtype)

    def reduce(piece: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        wide = torch.promote_types(piece.dtype, norms.dtype)
        return torch.linalg.vector_norm(piece.to(wide), order, dims, keepdim)

    def merge(a: Tensor, b: Tensor) -> Tensor:
        return a + b if order == 0 else torch.linalg.vector_norm(torch.stack([a, b.to(a.dtype)]), order, 0)

    fold_into(plan, norms, source, dims, reduce, merge)
    passes.copy(plan, result.view(shape), norms)
    return result


def _partial_result(tensor: Tensor, dims: list[int]) -> Operand:
    return Operand(tensor, [None if dim in dims else dim for dim in range(tensor.dim())], Access.UPDATE)


def _is_first(box: Box, dims: list[int]) -> bool:
    return not any(box[dim].start for dim in dims)
