"""Losses that reduce inside their own kernel. Others, such as Dice, are pointwise operations and sums."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import layouts, passes
from outsize.memory.tiling.plan import CannotTile, TilePlan
from outsize.memory.tiling.pointwise import pointwise

_NONE, _MEAN, _SUM = 0, 1, 2


def elementwise_loss(plan: TilePlan, call: Call) -> Any:
    if call["reduction"] == _NONE:
        return pointwise(plan, call)
    arguments, count = _tensor_arguments(call), _count(call)
    total = passes.accumulator(plan, [], call["self"].dtype)

    def add(*pieces: Tensor) -> None:
        losses = call.run(**dict(zip(arguments, pieces, strict=False)), reduction=_NONE)
        passes.add_sum(pieces[-1], passes.widen(losses))

    passes.elementwise(plan, add, list(arguments.values()), updates=[total], scratch=2)
    return _quotient(plan, total, count, plan.expected.results.dtype)


def elementwise_loss_backward(plan: TilePlan, call: Call) -> Any:
    arguments, count, result = _tensor_arguments(call), _count(call), layouts.results_as_plain(plan, call)

    def kernel(*pieces: Tensor) -> None:
        wide = {name: passes.widen(piece) for name, piece in zip(arguments, pieces, strict=False)}
        pieces[-1].copy_(call.run(**wide, reduction=_NONE).div_(count))

    passes.elementwise(plan, kernel, list(arguments.values()), [result], scratch=2)
    return result


def _tensor_arguments(call: Call) -> dict[str, Tensor]:
    if call["self"].shape != call["target"].shape or not call["self"].numel():
        raise CannotTile
    return call.named_tensors()


def _count(call: Call) -> int:
    return int(call["self"].numel()) if call["reduction"] == _MEAN else 1


def nll_loss(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor]:
    scores, target = _scores_and_target(call)
    losses = plan.empty_results()[0] if call["reduction"] == _NONE else None
    total, total_weight = (passes.accumulator(plan, [], scores.dtype) for _ in range(2))

    def kernel(scores: Tensor, target: Tensor, weight: Any, out: Any, total: Tensor, total_weight: Tensor) -> None:
        pieces = {"self": passes.widen(scores), "target": target.squeeze(1), "weight": _flat(weight)}
        if out is None:
            loss, weight_sum = call.run(**pieces, reduction=_SUM)
            total += loss
            total_weight += weight_sum
        else:
            out.copy_(call.run(**pieces)[0].unsqueeze(1))

    reads, writes = [scores, target, _class_weights(call)], [None if losses is None else losses.unsqueeze(1)]
    passes.elementwise(plan, kernel, reads, writes, [total, total_weight], whole_dims=[1])
    if losses is None:
        losses = _quotient(plan, total, total_weight if call["reduction"] == _MEAN else 1, scores.dtype)
    return losses, _quotient(plan, total_weight, 1, scores.dtype)


def _quotient(plan: TilePlan, total: Tensor, divisor: Tensor | int, dtype: torch.dtype) -> Tensor:
    result = plan.empty([], dtype)
    if isinstance(divisor, Tensor):
        passes.elementwise(plan, lambda total, divisor, out: out.copy_(total / divisor), [total, divisor], [result])
    else:
        passes.elementwise(plan, lambda total, out: out.copy_(total / divisor), [total], [result])
    return result


def nll_loss_backward(plan: TilePlan, call: Call) -> Tensor:
    (scores, target), gradient = _scores_and_target(call), call["grad_output"]
    result = plan.empty(scores.shape, scores.dtype)
    per_element = call["reduction"] == _NONE

    def kernel(target: Tensor, gradient: Tensor, weight: Any, out: Tensor) -> None:
        # The kernel takes only a shape from the scores, so they need not be read.
        pieces = {"grad_output": gradient.squeeze(1) if per_element else gradient, "target": target.squeeze(1)}
        arguments = call.named() | pieces | {"self": out, "weight": None if weight is None else weight.flatten()}
        if (writer := passes.out_overload(call.op.func)) and out.is_contiguous():
            writer[0](**arguments | {"self": out.new_empty(()).expand(out.shape), writer[1]: out})
        else:
            out.copy_(call.op.func(**arguments))

    reads = [target, gradient.unsqueeze(1) if per_element else gradient, _class_weights(call)]
    passes.elementwise(plan, kernel, reads, [result], whole_dims=[1])
    return result


def _scores_and_target(call: Call) -> tuple[Tensor, Tensor]:
    if call["self"].dim() < 2 or not call["self"].numel():
        raise CannotTile
    return call["self"], call["target"].unsqueeze(1)


def _class_weights(call: Call) -> Tensor | None:
    weight: Tensor | None = call["weight"]
    return None if weight is None else weight.view(-1, *[1] * (call["self"].dim() - 2))


def _flat(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else passes.widen(weight).flatten()
