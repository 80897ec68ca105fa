"""Fused attention on the CPU, block by block. With dropout it arrives as products and a softmax instead.

The kernel itself runs on each block of queries and keys. Forward, the blocks of a row are merged by their softmax's
normalisers. Backward needs no merging, since the kernel is given the normaliser of the whole row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box, Cut, Window

# The heads are those of the keys. Each has a group of the queries'.
_BATCH, _HEADS, _QUERIES, _KEYS = range(4)
_HEAVILY_MASKED = -100.0


@dataclass(frozen=True)
class _Groups:
    """The queries' heads for a stretch of the keys'."""

    size: int

    def __call__(self, heads: range) -> range:
        return range(heads.start * self.size, heads.stop * self.size)


def forward(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor]:
    sizes, by_query, by_key, mask = _layout(call)
    result, normaliser = plan.empty_results()
    total, counts = _wide(plan, result), plan.empty(normaliser.shape, normaliser.dtype)

    def kernel(box: Box, query: Tensor, key: Tensor, value: Tensor, mask: Any, *so_far: Tensor) -> None:
        """So far, a row's normaliser is `count * exp(peak)`."""
        if not box[_KEYS].start:
            for each, start in zip(so_far, (0, -math.inf, 0), strict=True):
                each.fill_(start)
        for rows, columns, options in _parts(call, box, mask):
            (total, peak, count), own_count = (each[:, :, rows] for each in so_far), torch.ones(())
            out, own = call.run(query=query[:, :, rows], key=key[:, :, columns], value=value[:, :, columns], **options)
            if mask is not None:  # The kernel gives 0 for a row that sees no key.
                own.masked_fill_(options["attn_mask"].amax(-1).isneginf(), -math.inf)
                if ((own < _HEAVILY_MASKED) & own.isfinite() & (own > 2 * peak)).any():
                    own, own_count = _peak_and_count(call, query, key, options["attn_mask"])
            base = (higher := torch.maximum(peak, own)).nan_to_num(math.nan, math.inf, 0)
            before, added = count * (peak - base).exp_(), own_count * (own - base).exp_()
            both = torch.add(before, added, out=count).clamp(min=1)
            total.mul_((before / both)[..., None]).addcmul_(out, (added / both)[..., None])
            peak.copy_(higher)
        if box[_KEYS].stop == sizes[_KEYS]:
            so_far[1].add_(so_far[2].log()).nan_to_num_(math.nan, math.inf, 0)

    operands = [Operand(call["query"], by_query), Operand(call["key"], by_key), Operand(call["value"], by_key), mask]
    operands += [Operand(each, by_query[: each.dim()], Access.SUM) for each in (total, normaliser, counts)]
    plan.add_pass(sizes, operands, kernel, scratch=1.5)
    return result if total is result else passes.copy(plan, result, total), normaliser


def _peak_and_count(call: Call, query: Tensor, key: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A block's normalisers in two parts. Beside a mask such as -1e9, the kernel's logarithm loses the second."""
    scale, found = call["scale"] or query.shape[-1] ** -0.5, []
    keys, step = passes.widen(key)[:, :, None].mT, max(1, key.shape[-1] * key.shape[1] // query.shape[1] // 2)
    for rows, own in zip(query.split(step, 2), mask.expand(-1, -1, query.shape[2], -1).split(step, 2), strict=True):
        scores = (passes.widen(rows).unflatten(1, (key.shape[1], -1)) @ keys).flatten(1, 2).mul_(scale).add_(own)
        peak = scores.amax(-1, keepdim=True)
        found.append((peak[..., 0], scores.sub_(peak.nan_to_num(math.nan, math.inf, 0)).exp_().sum(-1)))
    return torch.cat([peak for peak, _ in found], 2), torch.cat([count for _, count in found], 2)


def backward(plan: TilePlan, call: Call) -> tuple[Tensor, ...]:
    sizes, by_query, by_key, mask = _layout(call)
    results = plan.empty_results()
    totals = [_wide(plan, each) for each in results]
    of_queries, of_keys = ("grad_out", "query", "out", "logsumexp"), ("key", "value")

    def kernel(box: Box, *pieces: Any) -> None:
        *given, mask, to_query, to_key, to_value = pieces
        for total, other_axis in ((to_query, _KEYS), (to_key, _QUERIES), (to_value, _QUERIES)):
            if not box[other_axis].start:
                total.zero_()
        for rows, columns, options in _parts(call, box, mask):
            named = zip(of_queries + of_keys, given, strict=True)
            parts = {name: piece[:, :, columns if name in of_keys else rows] for name, piece in named}
            targets = to_query[:, :, rows], to_key[:, :, columns], to_value[:, :, columns]
            for target, gradient in zip(targets, call.run(**parts, **options), strict=True):
                target.add_(gradient)

    operands = [Operand(call[name], by_query[: call[name].dim()]) for name in of_queries]
    operands += [*(Operand(call[name], by_key) for name in of_keys), mask]
    operands += [Operand(t, cuts, Access.SUM) for t, cuts in zip(totals, (by_query, by_key, by_key), strict=True)]
    plan.add_pass(sizes, operands, kernel, scratch=1.5)
    return tuple(r if t is r else passes.copy(plan, r, t) for r, t in zip(results, totals, strict=True))


def _wide(plan: TilePlan, result: Tensor) -> Tensor:
    return result if result.itemsize >= 4 else plan.empty(result.shape, torch.float32)


def _layout(call: Call) -> tuple[list[int], list[Cut], list[Cut], Operand]:
    """The axes' sizes, how queries and keys follow them, and the mask."""
    query, key, mask = call["query"], call["key"], call["attn_mask"]
    if len(query) != len(key) or call["dropout_p"] or not query.numel() or not key.numel():
        raise CannotTile
    heads = Window(_HEADS, _Groups(query.shape[1] // key.shape[1]))
    sizes, cuts = [*key.shape[:2], query.shape[2], key.shape[2]], [_BATCH, heads, _QUERIES, _KEYS]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    by_mask = [] if mask is None else [cut if size > 1 else None for cut, size in zip(cuts, mask.shape, strict=True)]
    return sizes, [_BATCH, heads, _QUERIES, None], [_BATCH, _HEADS, _KEYS, None], Operand(mask, by_mask)  # type: ignore[arg-type]


def _parts(call: Call, box: Box, mask: Tensor | None) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """The rows and columns of a block that see each other, with the kernel's options for them."""
    queries, keys, everything = box[_QUERIES], box[_KEYS], slice(None)
    if not call["is_causal"]:
        yield everything, everything, {"attn_mask": mask}
    elif mask is not None:
        is_later = torch.ones(len(queries), len(keys), dtype=torch.bool).triu_(queries.start - keys.start + 1)
        yield everything, everything, {"attn_mask": torch.where(is_later, -math.inf, mask), "is_causal": False}
    else:
        if keys.start < queries.start:
            yield everything, slice(queries.start - keys.start), {"is_causal": False}
        if (corner := max(keys.start, queries.start)) < min(keys.stop, queries.stop):
            yield slice(corner - queries.start, None), slice(corner - keys.start, queries.stop - keys.start), {}
