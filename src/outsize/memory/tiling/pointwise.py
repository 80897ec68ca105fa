"""Pointwise operations, copies and fills."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.tiling import layouts, passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box

_OVERWRITERS = {"copy_", "fill_", "zero_"}


def pointwise(plan: TilePlan, call: Call) -> Any:
    reads = {name: tensor for name, tensor in call.named_tensors().items() if name not in call.op.written}
    if call.op.written:
        return _in_place(plan, call, reads)
    results = layouts.results_as_plain(plan, call)
    writer = passes.out_overload(call.op.func) if isinstance(results, Tensor) else None

    def kernel(*pieces: Tensor) -> None:
        inputs, outputs = dict(zip(reads, pieces, strict=False)), pieces[len(reads) :]
        if writer:
            writer[0](**call.named() | inputs | {writer[1]: outputs[0]})
        else:
            for output, result in zip(outputs, tensors_in(call.run(**inputs)), strict=True):
                output.copy_(result)

    is_lean = writer and len({each.dtype for each in [*reads.values(), results] if each.dim()}) == 1
    passes.elementwise(plan, kernel, list(reads.values()), tensors_in(results), scratch=0 if is_lean else 1)
    return results


def _in_place(plan: TilePlan, call: Call, reads: dict[str, Tensor]) -> Any:
    targets = call.written()
    if [target.shape for target in targets] != [meta.shape for meta in tensors_in(plan.expected.results)]:
        raise CannotTile  # An `out=` tensor that is going to be resized.
    if torch.broadcast_shapes(*(tensor.shape for tensor in call.tensors)) != targets[0].shape:
        raise CannotTile

    def kernel(*pieces: Tensor) -> None:
        call.run(**dict(zip([*reads, *call.op.written], pieces, strict=True)))

    overwrites = call.op.name in _OVERWRITERS or "self" not in call.op.written
    writes, updates = (targets, []) if overwrites else ([], targets)
    passes.elementwise(plan, kernel, list(reads.values()), writes, updates)
    return targets[0] if len(targets) == 1 else tuple(targets)


def out_of_place(plan: TilePlan, call: Call) -> Tensor:
    """What an in-place call would leave in its target."""
    target, reads = call["self"], call.named_tensors()
    if torch.broadcast_shapes(*(tensor.shape for tensor in call.tensors)) != target.shape:
        raise CannotTile
    result = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="meta")
    if call.op.name == "copy_":
        return passes.copy(plan, result, call["src"])
    if call.op.name in _OVERWRITERS:
        del reads["self"]
    is_uniform = all(each.dtype == target.dtype for each in reads.values())
    writer = passes.out_overload(call.op.func) if is_uniform and "self" in reads else None

    def kernel(*pieces: Tensor) -> None:
        inputs, out = dict(zip(reads, pieces, strict=False)), pieces[-1]
        if writer:
            writer[0](**call.named() | inputs | {writer[1]: out})
        else:
            call.run(**inputs | {"self": out.copy_(inputs["self"]) if "self" in inputs else out})

    passes.elementwise(plan, kernel, list(reads.values()), [result], scratch=0 if is_uniform else 1)
    return result


def one_parameter(plan: TilePlan, call: Call) -> Any:
    """A pointwise `foreach` operation or a fused optimizer, once its lists have been cut down to one entry."""
    lists = {name: value[0] for name, value in call.named().items() if isinstance(value, list) and tensors_in(value)}
    large = {name: tensor for name, tensor in lists.items() if name != "state_steps"}
    if any(tensor.shape != call.args[0][0].shape for tensor in large.values()):
        raise CannotTile
    if "fused" in call.op.name and not all(tensor.is_contiguous() for tensor in large.values()):
        raise CannotTile
    reads = {name: tensor for name, tensor in large.items() if name not in call.written_names()}
    updates = {name: tensor for name, tensor in large.items() if name in call.written_names()}
    results = [] if call.op.written else layouts.results_as_plain(plan, call)

    def kernel(*pieces: Tensor) -> None:
        inputs = [*pieces[: len(reads)], *pieces[len(reads) + len(results) :]]
        # The fused kernels walk raw memory, so they need pieces without gaps.
        packed = [piece.contiguous() if "fused" in call.op.name else piece for piece in inputs]
        computed = call.run(**{name: [piece] for name, piece in zip([*reads, *updates], packed, strict=True)})
        for target, result in zip(pieces[len(reads) :], computed or packed[len(reads) :], strict=True):
            target.copy_(result)

    passes.elementwise(plan, kernel, list(reads.values()), results, list(updates.values()))
    return results or None


def copy(plan: TilePlan, call: Call) -> Tensor:
    return passes.copy(plan, plan.empty_results(), call["self"])


def uninitialised(plan: TilePlan, call: Call) -> Any:
    return plan.empty_results()


def constant(plan: TilePlan, call: Call) -> Tensor:
    """`zeros`, `ones` and `full`, also as `*_like` and `new_*`."""
    return passes.fill(plan, plan.empty_results(), call.get("fill_value", int("ones" in call.op.name)))


def arange(plan: TilePlan, call: Call) -> Tensor:
    result, start, step = plan.empty_results(), call.get("start", 0), call.get("step", 1)
    if result.dtype.is_floating_point and result.itemsize < 4:  # The kernel's rounding depends on its vectors.
        raise CannotTile
    if not result.dtype.is_floating_point and not isinstance(start + step, int):
        raise CannotTile

    def kernel(box: Box, out: Tensor) -> None:
        wide = torch.float64 if out.is_floating_point() else torch.int64
        out.copy_(torch.arange(box[0].start, box[0].stop, dtype=wide, device=out.device).mul_(step).add_(start))

    plan.add_pass(result.shape, [Operand(result, [0], Access.WRITE)], kernel, scratch=2)
    return result
