"""Many lookups in a large table, in a few passes over both.

Each chunk of lookups is sorted by the table's blocks. Then each block is loaded once, and meets its part of each.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import lookups
from outsize.memory.tiling.plan import CannotTile

# A row takes this many times its size while it is worked on, and its index these bytes.
_COPIES, _INDEX_BYTES = 3, 48


class _Partition:
    """Lookups of rows, ordered by block within each chunk. Those of one row keep their order."""

    def __init__(self, table: Tensor, index: Tensor, nbytes: int) -> None:
        row_bytes = math.prod(table.shape[1:]) * table.itemsize
        self._table, self._block = table, max(2, nbytes // (2 * row_bytes))
        self._length = max(2, nbytes // (_COPIES * row_bytes + _INDEX_BYTES))
        self._rows, self._order = (index.new_empty(len(index), dtype=torch.int64) for _ in range(2))
        self._starts = []
        for start in range(0, len(index), self._length):
            chunk, blocks = index[start : start + self._length].clone(), math.ceil(len(table) / self._block)
            keys, order = (chunk // self._block).sort(stable=True)
            self._rows[start : start + len(chunk)], self._order[start : start + len(chunk)] = chunk[order], order
            self._starts.append(list(accumulate(keys.bincount(minlength=blocks).tolist(), initial=start)))

    def chunks(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the lookups' values, each with its order."""
        return zip(values.split(self._length), self._order.split(self._length), strict=True)

    def blocks(self) -> Iterator[tuple[Tensor, Iterator[tuple[slice, Tensor]]]]:
        """Views of the table that are looked up, each with its stretches of the ordered lookups and their rows."""
        for at, block in enumerate(self._table.split(self._block)):
            if spans := [slice(each[at], each[at + 1]) for each in self._starts if each[at] < each[at + 1]]:
                yield block, ((span, self._rows[span] - at * self._block) for span in spans)


def select(call: Call, nbytes: int) -> Tensor:
    """`index_select`, `gather` and `embedding`."""
    if call.op.name == "embedding":
        table, index = call["weight"], call["indices"]
        return table.index_select(0, index.reshape(-1)).view(*index.shape, *table.shape[1:])
    table, index, dim = _arguments(call)
    if call.op.name == "index_select":
        return _rows_at(table.movedim(dim, 0).contiguous(), index, nbytes).movedim(0, dim)
    if _is_one_for_all(index, dim) and (table := lookups.cropped(table, index, dim)).dim() > 1:
        return table.index_select(dim, _along(index, dim))
    table = lookups.cropped(table, index, dim).contiguous()
    return _rows_at(table.view(-1), _flat_positions(table, index, dim), nbytes).view(index.shape)


def _rows_at(table: Tensor, index: Tensor, nbytes: int) -> Tensor:
    partition, result = _Partition(table, index, nbytes), table.new_empty(len(index), *table.shape[1:])
    for block, parts in partition.blocks():
        block = block.clone()
        for span, rows in parts:
            result[span] = block.index_select(0, rows)
    for chunk, order in partition.chunks(lookups.as_movable(result)):
        chunk.copy_(torch.empty_like(chunk).index_copy_(0, order.clone(), chunk.clone()))
    return result


def update(call: Call, nbytes: int) -> Tensor:
    """The scatters, and `index_add`, `index_copy`, `index_fill` and `index_reduce`, in place or not."""
    table, index, dim = _arguments(call)
    source = call[name] if (name := lookups.source_name(call)) else None
    if source is not None and (source.dim() != table.dim() or source.dtype != table.dtype):
        raise CannotTile
    if isinstance(call.get("value"), Tensor):
        func = getattr(torch.ops.aten, call.op.name).int_Scalar
        return func(table, dim, index, call["value"].item())
    result, is_scatter = table if call.op.written else table.clone(), "scatter" in call.op.name
    target = lookups.cropped(result, index, dim) if is_scatter else result
    source = lookups.cropped(source, index, None) if is_scatter and source is not None else source
    if not lookups.is_one_by_one(call):
        assert source is not None
        _reduce(target, dim, index, source, call["reduce"], include_self=call["include_self"])
        return result
    apply = lookups.in_place(call, 0)
    if is_scatter and not _is_one_for_all(index, dim):
        rows = target.contiguous()
        flat, index = rows.view(-1), _flat_positions(rows, index, dim)
        moved, source = target, None if source is None else source.reshape(-1)
    else:
        flat = rows = (moved := target.movedim(dim, 0)).contiguous()
        index, source = _along(index, dim) if is_scatter else index, None if source is None else source.movedim(dim, 0)
    partition = _Partition(flat, index, nbytes)
    if source is not None:
        given, source = source.contiguous(), source.new_empty(source.shape)
        for (chunk, order), (out, _) in zip(partition.chunks(given), partition.chunks(source), strict=True):
            out.copy_(chunk.clone().index_select(0, order.clone()))
    for block, parts in partition.blocks():
        own = block.clone()
        for span, at in parts:
            at = at.view(-1, *[1] * (own.dim() - 1)).expand(-1, *own.shape[1:]) if is_scatter else at
            apply(own, at, None if source is None else source[span].clone())
        block.copy_(own)
    if rows is not moved:
        moved.copy_(rows)
    return result


def _reduce(table: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> None:
    """As updates that can be applied one by one."""
    if index.dim() < table.dim():
        index = index.view([-1 if d == dim else 1 for d in range(table.dim())]).expand(source.shape)
    if table.is_complex() or table.dtype == torch.bool:
        raise CannotTile
    if not include_self:
        info = torch.finfo if table.is_floating_point() else torch.iinfo
        least, most = (-math.inf, math.inf) if info is torch.finfo else (info(table.dtype).min, info(table.dtype).max)
        table.scatter_(dim, index, {"prod": 1, "amax": least, "amin": most}.get(reduce, 0))
    table.scatter_reduce_(dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        counts = torch.full_like(table, int(include_self)).scatter_add_(
            dim, index, table.new_ones(()).expand(index.shape)
        )
        table.div_(counts.clamp_(min=1), rounding_mode=None if table.is_floating_point() else "floor")


def embedding_backward(call: Call, nbytes: int) -> Tensor:
    index, gradient = call["indices"].reshape(-1), call["grad_output"]
    rows, padding = gradient.reshape(len(index), gradient.shape[-1]), call["padding_idx"]
    result = rows.new_zeros(call["num_weights"], rows.shape[1]).index_add_(0, index, rows)
    if call["scale_grad_by_freq"]:
        result /= index.new_zeros(len(result)).index_add_(0, index, torch.ones_like(index)).clamp_(min=1)[:, None]
    if 0 <= padding < len(result):
        result[padding] = 0
    return result


def _arguments(call: Call) -> tuple[Tensor, Tensor, int]:
    table, index = call["self"], call["index"]
    if not (table.dim() and table.numel() and index.dim() and index.numel()):
        raise CannotTile
    dim = call["dim"] % table.dim()
    return table, in_range(index, table.shape[dim], dim, from_end=call.op.name.startswith("index_fill")), dim


def in_range(index: Tensor, size: int, dim: int, *, from_end: bool) -> Tensor:
    """The index with no negative entry. Raises torch's error for one that is out of range."""
    least, most = map(int, index[tuple(slice(None if stride else 1) for stride in index.stride())].aminmax())
    if least < -size * from_end or most >= size:
        raise IndexError(
            f"index {most if most >= size else least} is out of bounds for dimension {dim} with size {size}"
        )
    return index % size if least < 0 else index


def _is_one_for_all(index: Tensor, dim: int) -> bool:
    return all(size == 1 or not index.stride(d) for d, size in enumerate(index.shape) if d != dim)


def _along(index: Tensor, dim: int) -> Tensor:
    return index[tuple(slice(None) if d == dim else 0 for d in range(index.dim()))]


def _flat_positions(table: Tensor, index: Tensor, dim: int) -> Tensor:
    """In a contiguous table."""
    positions = index.long() * table.stride(dim)
    for d in (d for d, size in enumerate(index.shape) if d != dim and size > 1):
        offsets = torch.arange(index.shape[d], device=index.device) * table.stride(d)
        positions += offsets.view(-1, *[1] * (index.dim() - d - 1))
    return positions.reshape(-1)
