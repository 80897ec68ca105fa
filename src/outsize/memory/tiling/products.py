"""Matrix products."""

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan, by_adding
from outsize.memory.tiling.slabs import Box


def factors(call: Call) -> tuple[list[Tensor], float]:
    return call.tensors[-2:], call.tensors[-1].shape[-2]


def matrix_product(plan: TilePlan, call: Call) -> Tensor:
    """`mm` and `bmm`, and `addmm` and `baddbmm`, which add a scaled term."""
    *terms, left, right = call.tensors
    if not left.numel() or not right.numel() or "out_dtype" in call.op.positions:
        raise CannotTile
    result: Tensor = plan.empty_results()
    alpha, beta = call.get("alpha", 1), call.get("beta", 0)
    *batch, rows, columns, inner = range(result.dim() + 1)
    add_product = torch.baddbmm if batch else torch.addmm
    term = terms[0].expand(result.shape) if terms and beta else None

    def kernel(box: Box, left: Tensor, right: Tensor, term: Tensor | None, out: Tensor) -> None:
        if box[inner].start:
            add_product(out, left, right, alpha=alpha, out=out)
        else:
            add_product(out if term is None else term, left, right, alpha=alpha, beta=beta, out=out)

    operands = [
        Operand(left, [*batch, rows, inner]),
        Operand(right, [*batch, inner, columns]),
        Operand(term, [*batch, rows, columns]),
        Operand(result, [*batch, rows, columns], Access.SUM),
    ]
    # Partial sums kept in half precision would lose too much.
    grains = [1] * result.dim() + [1 if result.itemsize >= 4 else left.shape[-1]]
    plan.add_pass([*result.shape, left.shape[-1]], operands, kernel, scratch=0.5, grains=grains, merge=by_adding)
    return result
