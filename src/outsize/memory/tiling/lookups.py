"""Taking rows from a table, and adding to them: embeddings and `index_select`."""

from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box

# The axes are the table's rows, the lookups, and then whatever a row is made of.
_ROWS, _LOOKUPS, _REST = 0, 1, 2


def embedding(plan: TilePlan, call: Call) -> Tensor:
    table, indices = call["weight"], _checked(plan, call["indices"], len(call["weight"]))
    result = plan.empty(plan.expected.results.shape, table.dtype)
    _take(plan, table, indices, result.view(len(indices), *table.shape[1:]))
    return result


def index_select(plan: TilePlan, call: Call) -> Tensor:
    table, dim = call["self"], call["dim"]
    if not table.dim():
        raise CannotTile
    indices = _checked(plan, call["index"], table.shape[dim])
    result = plan.empty(plan.expected.results.shape, table.dtype)
    _take(plan, table.movedim(dim, 0), indices, result.movedim(dim, 0))
    return result


def embedding_backward(plan: TilePlan, call: Call) -> Tensor:
    gradient, indices = call["grad_output"], _checked(plan, call["indices"], call["num_weights"])
    if call["scale_grad_by_freq"] or not gradient.is_contiguous():
        raise CannotTile
    gradient = gradient.view(len(indices), gradient.shape[-1])
    result = plan.empty([call["num_weights"], gradient.shape[-1]], gradient.dtype)

    def kernel(box: Box, indices: Tensor, gradient: Tensor, table: Tensor) -> None:
        if not box[_LOOKUPS].start:
            table.zero_()
        here = _among(indices, box[_ROWS]) & (indices != call["padding_idx"])
        table.index_add_(0, indices[here] - box[_ROWS].start, gradient[here])

    operands = [Operand(indices, [_LOOKUPS]), Operand(gradient, [_LOOKUPS, _REST])]
    sizes = [len(result), *gradient.shape]
    plan.add_pass(sizes, [*operands, Operand(result, [_ROWS, _REST], Access.UPDATE)], kernel)
    return result


def _take(plan: TilePlan, table: Tensor, indices: Tensor, result: Tensor) -> None:
    def kernel(box: Box, indices: Tensor, table: Tensor, out: Tensor) -> None:
        here = _among(indices, box[_ROWS])
        out[here] = table[indices[here] - box[_ROWS].start]

    rest = range(_REST, table.dim() + 1)
    operands = [Operand(indices, [_LOOKUPS]), Operand(table, [_ROWS, *rest])]
    plan.add_pass([len(table), *result.shape], [*operands, Operand(result, [_LOOKUPS, *rest], Access.UPDATE)], kernel)


def _checked(plan: TilePlan, indices: Tensor, rows: int) -> Tensor:
    """The indices, flat. No slab would claim one that is out of range, so torch's own kernel gets to report it."""

    def check(piece: Tensor) -> None:
        if not _among(piece, range(rows)).all():
            raise CannotTile

    if not indices.numel() or not indices.is_contiguous() or indices.is_floating_point():
        raise CannotTile
    passes.elementwise(plan, check, [indices])
    return indices.view(-1)


def _among(indices: Tensor, rows: range) -> Tensor:
    return (indices >= rows.start) & (indices < rows.stop)
