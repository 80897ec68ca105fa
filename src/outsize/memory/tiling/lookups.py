"""Reading and updating a table at given positions: embeddings, `index_select`, `gather`, `index_add` and scatters.

A table that fits a slab stays in memory while the lookups pass by. A larger one passes by a few lookups. Where both
are large the rule declines, and `lowering.lookups` sorts the lookups by the table's blocks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.ops.runs import Runs
from outsize.memory.sizes import KIB, MIB
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, Pass, TilePlan, by_adding
from outsize.memory.tiling.slabs import Box

# The table's rows may be read this many times, and in so many transfers of so few bytes.
_MOST_READINGS, _MOST_SHORT_RUNS, _SHORT_RUN = 4, 2**15, 32 * KIB

# Of a piece of the table, an index into that piece, and the piece of the result or of the source.
_Kernel = Callable[[Tensor, Tensor, Any], object]


def embedding(plan: TilePlan, call: Call) -> Tensor:
    table, indices = call["weight"], _flat(call["indices"])
    result = plan.empty(plan.expected.results.shape, table.dtype)
    _read(plan, table, 0, indices, result.view(len(indices), *table.shape[1:]))
    return result


def select(plan: TilePlan, call: Call) -> Tensor:
    """`index_select` and `gather`."""
    table, index = call["self"], call["index"]
    if not table.dim() or not index.dim():
        raise CannotTile
    result, dim = plan.empty(plan.expected.results.shape, table.dtype), call["dim"] % table.dim()
    _read(plan, table if index.dim() == 1 else cropped(table, index, dim), dim, index, result)
    return result


def embedding_backward(plan: TilePlan, call: Call) -> Tensor:
    gradient, indices, padding = call["grad_output"], _flat(call["indices"]), call["padding_idx"]
    if call["scale_grad_by_freq"] or not gradient.is_contiguous():
        raise CannotTile
    result = passes.fill(plan, plan.empty([call["num_weights"], gradient.shape[-1]], gradient.dtype), 0)
    rows = gradient.view(len(indices), gradient.shape[-1])
    _update(plan, result, 0, indices, rows, lambda table, index, rows: table.index_add_(0, index, rows))
    plan.passes[-1] = plan.passes[-1]._replace(merge=by_adding)
    if 0 <= padding < len(result):
        passes.fill(plan, result[padding], 0)
    return result


def update(plan: TilePlan, call: Call) -> Tensor:
    """The scatters, and `index_add`, `index_copy`, `index_fill` and `index_reduce`, in place or not."""
    table, index, name = call["self"], call["index"], source_name(call)
    source = call[name] if name else None
    if not (table.dim() and index.dim() and is_one_by_one(call)) or (
        source is not None and source.dim() != table.dim()
    ):
        raise CannotTile
    if len(call.tensors) != 2 + bool(name):  # The value to fill with is a tensor.
        raise CannotTile
    dim = call["dim"] % table.dim()
    result = table if call.op.written else passes.copy(plan, plan.empty_results(), table)
    target, apply = result, in_place(call, dim)
    if "scatter" in call.op.name:
        target, source = cropped(result, index, dim), source if source is None else cropped(source, index, None)
    _update(plan, target, dim, index, source, apply)
    return result


def source_name(call: Call) -> str | None:
    return next((name for name in ("source", "src") if name in call.op.positions), None)


def is_one_by_one(call: Call) -> bool:
    """Whether updates may be applied in several calls. A mean may not, nor one that leaves out the table's values."""
    return bool(call.get("include_self", True) and call.get("reduce") != "mean")


def in_place(call: Call, dim: int) -> _Kernel:
    """The call's update, for other tensors."""
    func = getattr(getattr(torch.ops.aten, call.op.name.removesuffix("_") + "_"), call.op.overload)
    name, others = source_name(call), {k: v for k, v in call.named().items() if not isinstance(v, Tensor)}
    return lambda table, index, source: func(
        **others | {"self": table, "dim": dim, "index": index} | ({name: source} if name else {})
    )


def as_movable(tensor: Tensor) -> Tensor:
    """Not every kernel that moves values takes fp8 or the wider unsigned types, so those are viewed as integers."""
    is_rare = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) or "float8" in str(tensor.dtype)
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")) if is_rare else tensor


def cropped(tensor: Tensor, index: Tensor, dim: int | None) -> Tensor:
    """As far as the index reaches, except along `dim`."""
    return tensor[tuple(slice(None if d == dim else size) for d, size in enumerate(index.shape))]


def _read(plan: TilePlan, table: Tensor, dim: int, index: Tensor, result: Tensor) -> None:
    def whole(table: Tensor, index: Tensor, out: Tensor) -> None:
        (torch.index_select if index.dim() == 1 else torch.gather)(table, dim, index, out=out)

    def part(table: Tensor, index: Tensor, out: Tensor) -> None:
        here, table, out = _among(index, table.shape[dim]), as_movable(table), as_movable(out)
        if index.dim() == 1:
            out.index_copy_(dim, at := here.nonzero()[:, 0], table.index_select(dim, index[at]))
        else:
            torch.where(here, table.gather(dim, index * here), out, out=out)

    _add_pass(plan, Operand(table, ()), dim, index, Operand(result, (), Access.WRITE), whole, part)


def _update(plan: TilePlan, table: Tensor, dim: int, index: Tensor, source: Tensor | None, apply: _Kernel) -> None:
    def part(table: Tensor, index: Tensor, source: Tensor | None) -> None:
        here = _among(index, rows := table.shape[dim])
        if index.dim() == 1:
            apply(table, index[at := here.nonzero()[:, 0]], None if source is None else source.index_select(dim, at))
        else:  # What belongs to other rows goes to a spare one.
            apply(padded := torch.cat([table, table.narrow(dim, 0, 1)], dim), index.where(here, rows), source)
            table.copy_(padded.narrow(dim, 0, rows))

    _add_pass(plan, Operand(table, (), Access.UPDATE), dim, index, Operand(source, ()), apply, part)


def _add_pass(
    plan: TilePlan, table: Operand, dim: int, index: Tensor, other: Operand, whole: _Kernel, part: _Kernel
) -> None:
    """The axes are the dimensions of the lookups' values, and then the table's rows."""
    assert table.tensor is not None
    shape, rank = table.tensor.shape, table.tensor.dim()
    if not index.numel() or not shape.numel() or index.dtype not in (torch.int32, torch.int64):
        raise CannotTile
    _check_range(plan, index, shape[dim])
    sizes = list(index.shape) if index.dim() > 1 else [len(index) if d == dim else n for d, n in enumerate(shape)]
    lookups, other = Operand(index, range(rank) if index.dim() > 1 else [dim]), other._replace(cuts=range(rank))
    if plan.may_keep(table.tensor):

        def on_all_rows(box: Box, table: Tensor, index: Tensor, other: Tensor | None) -> None:
            spans = (slice(None) if d == dim else slice(each.start, each.stop) for d, each in enumerate(box))
            whole(table[tuple(spans)], index, other)

        return plan.add_pass(sizes, [table._replace(cuts=[None] * rank), lookups, other], on_all_rows, tables=[0])

    def kernel(box: Box, table: Tensor, index: Tensor, other: Tensor | None) -> None:
        if len(box[-1]) == shape[dim]:
            whole(table, index, other)
        else:
            part(table, index - box[-1].start, other)

    table = table._replace(cuts=[rank if d == dim else d for d in range(rank)])
    other = other._replace(access=Access.UPDATE if other.access is Access.WRITE else other.access)
    plan.add_pass([*sizes, shape[dim]], [table, lookups, other], kernel, scratch=1 if index.dim() == 1 else 2)
    _require_few_readings(plan, plan.passes[-1], dim)


def _require_few_readings(plan: TilePlan, planned: Pass, dim: int) -> None:
    grid = planned.grid(plan.slab_bytes)
    counts = [math.ceil(size / extent) for size, extent in zip(grid.sizes, grid.extents, strict=True)]
    for tensor, cuts, _ in planned.operands:
        if tensor is not None and tensor.nbytes > MIB:
            runs = Runs([grid.extents[c] for c in cuts if isinstance(c, int)], tensor.stride(), tensor.itemsize)
            is_scattered = runs.length < _SHORT_RUN and runs.count * math.prod(counts) > _MOST_SHORT_RUNS
            if is_scattered or min(counts[dim], counts[-1]) > _MOST_READINGS:
                raise CannotTile


def _check_range(plan: TilePlan, index: Tensor, rows: int) -> None:
    """Before anything is written or deferred. The lowering reports it, or counts from the end where torch does."""

    def check(piece: Tensor) -> None:
        if not _among(piece, rows).all():
            raise CannotTile

    passes.elementwise(plan, check, [index[tuple(slice(None if stride else 1) for stride in index.stride())]])
    plan.passes.insert(0, plan.passes.pop())


def _flat(indices: Tensor) -> Tensor:
    if not indices.is_contiguous():
        raise CannotTile
    return indices.view(-1)


def _among(index: Tensor, rows: int) -> Tensor:
    return (index >= 0) & (index < rows)
