"""Softmax: by whole lines, or in several passes over a line that is too long."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import passes, reductions
from outsize.memory.tiling.independent import by_lines
from outsize.memory.tiling.plan import CannotTile, TilePlan

# A line is kept whole if this many of it fit in a slab.
_LINES_PER_SLAB = 16


def _shape_across(tensor: Tensor, dim: int) -> tuple[int, ...]:
    if not tensor.dim() or not tensor.numel():
        raise CannotTile
    return tuple(passes.kept_shape(tensor.shape, [dim % tensor.dim()]))


def forward(plan: TilePlan, call: Call) -> Any:
    source, dim = call["self"], call["dim"]
    if _line_fits(plan, source, dim):
        return by_lines(plan, call)
    result, shape = plan.empty_results(), _shape_across(source, dim)
    peak = plan.empty(shape, source.dtype)
    reductions.fold_into(plan, peak, source, [dim % source.dim()], torch.amax, torch.maximum)
    total = passes.accumulator(plan, shape, source.dtype)

    def add(piece: Tensor, peak: Tensor, total: Tensor) -> None:
        passes.add_sum(total, (passes.widen(piece) - peak).exp_())

    def normalise(piece: Tensor, peak: Tensor, total: Tensor, out: Tensor) -> None:
        shifted = passes.widen(piece) - peak
        if call.op.name == "_log_softmax":
            out.copy_(shifted.sub_(total.log().to(shifted.dtype)))
        else:
            out.copy_(shifted.exp_().div_(total.to(shifted.dtype)))

    passes.elementwise(plan, add, [source, peak], updates=[total], scratch=2)
    passes.elementwise(plan, normalise, [source, peak, total], [result])
    return result


def backward(plan: TilePlan, call: Call) -> Any:
    gradient, output, dim = call["grad_output"], call["output"], call["dim"]
    if _line_fits(plan, output, dim):
        return by_lines(plan, call)
    is_log = call.op.name == "_log_softmax_backward_data"
    result, total = plan.empty_results(), passes.accumulator(plan, _shape_across(output, dim), output.dtype)

    def add(gradient: Tensor, output: Tensor, total: Tensor) -> None:
        passes.add_sum(total, passes.widen(gradient) if is_log else passes.widen(gradient) * output)

    def finish(gradient: Tensor, output: Tensor, total: Tensor, out: Tensor) -> None:
        output = passes.widen(output)
        total = total.to(output.dtype)
        out.copy_(gradient - output.exp().mul_(total) if is_log else (gradient - total).mul_(output))

    passes.elementwise(plan, add, [gradient, output], updates=[total])
    passes.elementwise(plan, finish, [gradient, output, total], [result])
    return result


def _line_fits(plan: TilePlan, tensor: Tensor, dim: int) -> bool:
    return not tensor.dim() or tensor.shape[dim] * tensor.itemsize * _LINES_PER_SLAB <= plan.slab_bytes
