"""Fused attention, block by block.

The kernel itself runs on each block of queries and keys. Forward, the blocks of a row are merged by their softmax's
normalisers. Backward needs no merging, since the kernel is given the normaliser of the whole row.

With dropout it is cut only between heads, whose Philox offsets are known. The CPU spells that case out as products.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiers import cuda
from outsize.memory.tiling import attention_kernels as kernels
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan, by_adding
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


class _Part(NamedTuple):
    """One call of the kernel within a block: the queries and keys that it takes, and how many heads lie before it."""

    rows: tuple[slice, ...]
    columns: tuple[slice, ...]
    options: dict[str, Any]
    heads_before: int = 0


def forward(plan: TilePlan, call: Call) -> tuple[Any, ...]:
    sizes, by_query, by_key, mask = _layout(call)
    result, given = map(plan.empty_like, plan.expected.results[:2])
    total, counts = _wide(plan, result), plan.empty(result.shape[:3], given.dtype)
    normaliser = kernels.normalisers(given, sizes[_QUERIES]) if given.numel() else plan.empty_like(counts)
    if given.numel() > normaliser.numel():
        passes.fill(plan, given, math.inf)
    offsets = kernels.offsets_of_a_head(call) if call["dropout_p"] else 0
    generator: Any = offsets and cuda.default_generator(plan.expected.device)
    first_offset = generator and generator.get_offset()

    def kernel(box: Box, query: Tensor, key: Tensor, value: Tensor, mask: Any, *so_far: Tensor) -> None:
        """So far, a row's normaliser is `count * exp(peak)`."""
        if not box[_KEYS].start:
            for each, start in zip(so_far, (0, -math.inf, 0), strict=True):
                each.fill_(start)
        for rows, columns, options, heads_before in _parts(call, box, mask):
            (total, peak, count), own_count = (each[rows] for each in so_far), torch.ones((), device="cpu")
            if generator:
                generator.set_offset(first_offset + heads_before * offsets)
            out, own = kernels.forward(call, query=query[rows], key=key[columns], value=value[columns], **options)
            if mask is not None:  # The kernel gives 0 for a row that sees no key.
                own.masked_fill_(options["attn_mask"].amax(-1).isneginf(), -math.inf)
                is_cut = len(box[_KEYS]) < sizes[_KEYS]
                if is_cut and ((own < _HEAVILY_MASKED) & own.isfinite() & (own > 2 * peak)).any():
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
    _add_pass(plan, call, sizes, operands, kernel)
    others = kernels.other_results(call, plan.expected.results[2:])
    return result if total is result else passes.copy(plan, result, total), given, *others


def _peak_and_count(call: Call, query: Tensor, key: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A block's normalisers in two parts. Beside a mask such as -1e9, the kernel's logarithm loses the second."""
    scale, found = call["scale"] or query.shape[-1] ** -0.5, []
    keys, step = passes.widen(key)[:, :, None].mT, max(1, key.shape[-1] * key.shape[1] // query.shape[1] // 2)
    for rows, own in zip(query.split(step, 2), mask.expand(-1, -1, query.shape[2], -1).split(step, 2), strict=True):
        scores = (passes.widen(rows).unflatten(1, (key.shape[1], -1)) @ keys).flatten(1, 2).mul_(scale).add_(own)
        peak = scores.amax(-1, keepdim=True)
        found.append((peak[..., 0], scores.sub_(peak.nan_to_num(math.nan, math.inf, 0)).exp_().sum(-1)))
    return torch.cat([peak for peak, _ in found], 2), torch.cat([count for _, count in found], 2)


def backward(plan: TilePlan, call: Call) -> tuple[Tensor | None, ...]:
    sizes, by_query, by_key, mask = _layout(call)
    buffers = plan.empty_results()
    results, grad_mask = buffers[:3], buffers[3] if buffers[3:] else None
    totals = [_wide(plan, each) for each in results]
    of_queries, of_keys = ("grad_out", "query", "out", "logsumexp"), ("key", "value")
    offsets = kernels.offsets_of_a_head(call) if call["dropout_p"] else 0

    def kernel(box: Box, *pieces: Any) -> None:
        *given, mask, to_query, to_key, to_value, to_mask = pieces
        for total, other_axis in ((to_query, _KEYS), (to_key, _QUERIES), (to_value, _QUERIES)):
            if not box[other_axis].start:
                total.zero_()
        for rows, columns, options, heads_before in _parts(call, box, mask):
            named = zip(of_queries + of_keys, given, strict=True)
            parts = {name: piece[columns if name in of_keys else rows] for name, piece in named}
            gradients = kernels.backward(call, heads_before * offsets, **parts, **options)
            for target, gradient in zip((to_query[rows], to_key[columns], to_value[columns]), gradients, strict=False):
                target.add_(gradient)
            if to_mask is not None:
                to_mask[rows].copy_(gradients[3])

    reads = [kernels.argument(call, name) for name in of_queries]
    reads[-1] = kernels.normalisers(reads[-1], sizes[_QUERIES])
    operands = [Operand(each, by_query[: each.dim()]) for each in reads]
    operands += [*(Operand(call[name], by_key) for name in of_keys), mask]
    operands += [Operand(t, cuts, Access.SUM) for t, cuts in zip(totals, (by_query, by_key, by_key), strict=True)]
    operands.append(Operand(grad_mask, [] if grad_mask is None else [*by_query[:3], _KEYS], Access.WRITE))
    _add_pass(plan, call, sizes, operands, kernel)
    gradients = (r if t is r else passes.copy(plan, r, t) for r, t in zip(results, totals, strict=True))
    return (*gradients, grad_mask)[: len(plan.expected.results)]


def _add_pass(plan: TilePlan, call: Call, sizes: list[int], operands: list[Operand], kernel: Any) -> None:
    grains = [1, 1, *sizes[_QUERIES:]] if call["dropout_p"] else None
    merge = by_adding if call.op.name.endswith("_backward") else None
    plan.add_pass(sizes, operands, kernel, scratch=1.5 if call["query"].is_cpu else 2.5, grains=grains, merge=merge)


def _wide(plan: TilePlan, result: Tensor) -> Tensor:
    return result if result.itemsize >= 4 else plan.empty(result.shape, torch.float32)


def _layout(call: Call) -> tuple[list[int], list[Cut], list[Cut], Operand]:
    """The axes' sizes, how queries and keys follow them, and the mask."""
    query, key, mask = call["query"], call["key"], kernels.argument(call, "attn_mask")
    if len(query) != len(key) or call.get("return_debug_mask") or not query.numel() or not key.numel():
        raise CannotTile
    if call["is_causal"] and _is_square_only(call) and query.shape[2] != key.shape[2]:
        raise CannotTile
    heads = Window(_HEADS, _Groups(query.shape[1] // key.shape[1]))
    sizes, cuts = [*key.shape[:2], query.shape[2], key.shape[2]], [_BATCH, heads, _QUERIES, _KEYS]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    by_mask = [] if mask is None else [cut if size > 1 else None for cut, size in zip(cuts, mask.shape, strict=True)]
    return sizes, [_BATCH, heads, _QUERIES, None], [_BATCH, _HEADS, _KEYS, None], Operand(mask, by_mask)  # type: ignore[arg-type]


def _is_square_only(call: Call) -> bool:
    """Flash attention's causal diagonal ends in the last corner, and the others' begins in the first."""
    return call.op.name.removesuffix("_backward").endswith("flash_attention")


def _parts(call: Call, box: Box, mask: Tensor | None) -> Iterator[_Part]:
    queries, keys, everything = box[_QUERIES], box[_KEYS], slice(None)

    def part(rows: slice = everything, columns: slice = everything, **options: Any) -> _Part:
        return _Part((everything, everything, rows), (everything, everything, columns), options)

    if call["dropout_p"]:
        heads, key_heads = call["query"].shape[1], call["key"].shape[1]
        step = len(box[_BATCH]) if len(box[_HEADS]) == key_heads else 1
        for at in range(0, len(box[_BATCH]), step):
            own, before = (slice(at, at + step),), box[_BATCH][at] * heads + box[_HEADS].start * heads // key_heads
            yield _Part(own, own, {"attn_mask": mask if mask is None or len(mask) == 1 else mask[own]}, before)
    elif not call["is_causal"]:
        yield part(attn_mask=mask)
    elif mask is not None:
        is_later = mask.new_ones(len(queries), len(keys), dtype=torch.bool).triu_(queries.start - keys.start + 1)
        yield part(attn_mask=torch.where(is_later, -math.inf, mask), is_causal=False)
    else:
        if keys.start < queries.start:
            yield part(columns=slice(queries.start - keys.start), is_causal=False)
        if (corner := max(keys.start, queries.start)) < (end := min(keys.stop, queries.stop)):
            last, columns = end if _is_square_only(call) else queries.stop, slice(corner - keys.start, end - keys.start)
            yield part(slice(corner - queries.start, last - queries.start), columns)
            if last < queries.stop:
                yield part(slice(last - queries.start, None), columns, is_causal=False)
