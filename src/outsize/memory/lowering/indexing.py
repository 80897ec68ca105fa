"""Indexing with tensors and masks, and unpooling, as lookups along one dimension."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.memory.lowering.lookups import in_range
from outsize.memory.ops.calls import Call
from outsize.memory.tiling.lookups import as_movable
from outsize.memory.tiling.plan import CannotTile

_BYTES_A_POSITION = 24


class _Lookup(NamedTuple):
    """The indexed dimensions of a tensor, as one.

    Attributes:
        moved: The tensor with those dimensions side by side, from `dim` on.
        table_shape: Its shape with them merged.
        shape: That of the values that are looked up.
    """

    moved: Tensor
    table_shape: list[int]
    dim: int
    rows: Tensor
    shape: list[int]


def _lookup(source: Tensor, indices: list[Tensor | None]) -> _Lookup:
    dims, positions, dim = list[int](), list[tuple[Tensor, int]](), 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        span = range(dim, dim := dim + (index.dim() if index is not None and is_mask else 1))
        if index is None:
            continue
        if not span or dim > source.dim() or not index.numel() or index.is_floating_point():
            raise CannotTile
        if is_mask and index.shape != source.shape[span.start : span.stop]:
            raise CannotTile
        size, index = math.prod(source.shape[span.start : span.stop]), index.to(source.device)
        flat = index.reshape(-1).nonzero()[:, 0] if is_mask else in_range(index, size, span.start, from_end=True)
        dims += span
        positions.append((flat.long(), size))
    if not dims or not source.numel():
        raise CannotTile
    first = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    moved, merged = source.movedim(dims, list(range(first, first + len(dims)))), positions[0][0]
    for flat, size in positions[1:]:
        merged = merged * size + flat
    before, after = list(moved.shape[:first]), list(moved.shape[first + len(dims) :])
    table_shape = [*before, math.prod(size for _, size in positions), *after]
    return _Lookup(moved, table_shape, first, merged.reshape(-1), [*before, *merged.shape, *after])


def index(call: Call, nbytes: int) -> Tensor:
    found = _lookup(call["self"], call["indices"])
    return found.moved.reshape(found.table_shape).index_select(found.dim, found.rows).view(found.shape)


def index_put(call: Call, nbytes: int) -> Tensor:
    result, values = call["self"] if call.op.written else call["self"].clone(), call["values"]
    found = _lookup(result, call["indices"])
    values = values.to(result.device, result.dtype if values.numel() == 1 else values.dtype)[
        (0,) * max(0, values.dim() - len(found.shape))
    ].expand(found.shape)
    table = found.moved.reshape(found.table_shape)
    values = values.reshape([len(found.rows) if d == found.dim else n for d, n in enumerate(found.table_shape)])
    if call["accumulate"]:
        table.index_add_(found.dim, found.rows, values)
    else:
        as_movable(table).index_copy_(found.dim, found.rows, as_movable(values))
    if table.untyped_storage() is not result.untyped_storage():
        found.moved.copy_(table.view(found.moved.shape))
    return result


def masked_select(call: Call, nbytes: int) -> Tensor:
    source, mask = torch.broadcast_tensors(call["self"], call["mask"])
    length = max(4, nbytes // (2 * _BYTES_A_POSITION))
    result, at = source.new_empty(int(mask.count_nonzero())), 0
    for chunk, chosen in zip(source.reshape(-1).split(length), mask.reshape(-1).split(length), strict=True):
        found = chunk.clone().masked_select(chosen.clone())
        result[at : (at := at + len(found))] = found
    return result


def masked_scatter(call: Call, nbytes: int) -> Tensor:
    target, mask = torch.broadcast_tensors(call["self"], call["mask"])
    if not target.dim() or (count := int(mask.count_nonzero())) > call["source"].numel():
        raise CannotTile
    result = call["self"] if call.op.written else target.clone(memory_format=torch.contiguous_format)
    return result.index_put_((mask,), call["source"].reshape(-1)[:count])


def nonzero(call: Call, nbytes: int) -> Tensor:
    source, length = call["self"], max(4, nbytes // _BYTES_A_POSITION)
    columns, at = source.new_empty(source.dim(), int(source.count_nonzero()), dtype=torch.int64), 0
    for nth, chunk in enumerate(source.reshape(-1).split(length)):
        flat = chunk.clone().nonzero()[:, 0].add_(nth * length)
        for dim, column in enumerate(columns):
            column[at : at + len(flat)] = flat // math.prod(source.shape[dim + 1 :]) % source.shape[dim]
        at += len(flat)
    return columns.t()


def repeat_interleave(call: Call, nbytes: int) -> Tensor:
    """Each position belongs to the run after all those that have ended by then."""
    repeats = call["repeats"]
    if repeats.dim() != 1 or not len(repeats) or repeats.dtype not in (torch.int32, torch.int64) or repeats.min() < 0:
        raise CannotTile
    ends = repeats.cumsum(0)
    if call.get("output_size") not in (None, total := int(ends[-1])):
        raise CannotTile
    ended = repeats.new_zeros(total + 1).index_add_(0, ends, torch.ones_like(repeats))
    return ended[:-1].cumsum(0, dtype=repeats.dtype)


def unpool(call: Call, nbytes: int) -> Tensor:
    source, size = call["self"], call["output_size"]
    planes = source.shape[: -len(size)]
    result = source.new_zeros(*planes, math.prod(size))
    return result.scatter_(-1, call["indices"].flatten(len(planes)), source.flatten(len(planes))).view(*planes, *size)
