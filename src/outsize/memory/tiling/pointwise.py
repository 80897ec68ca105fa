"""Pointwise operations, copies and fills."""

import functools
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, from_schema, tensors_in
from outsize.memory.tiling import layouts, passes
from outsize.memory.tiling.plan import CannotTile, TilePlan
from outsize.runtime import private
from outsize.runtime.private import OpOverload

_OVERWRITERS = {"copy_", "fill_", "zero_"}


def pointwise(plan: TilePlan, call: Call) -> Any:
    reads = {name: tensor for name, tensor in call.named_tensors().items() if name not in call.op.written}
    if call.op.written:
        return _in_place(plan, call, reads)
    results = layouts.results_as_plain(plan, call)
    writer = _out_overload(call.op.func) if isinstance(results, Tensor) else None

    def kernel(*pieces: Tensor) -> None:
        inputs, outputs = dict(zip(reads, pieces, strict=False)), pieces[len(reads) :]
        if writer:
            writer[0](**call.named() | inputs | {writer[1]: outputs[0]})
        else:
            for output, result in zip(outputs, tensors_in(call.run(**inputs)), strict=True):
                output.copy_(result)

    passes.elementwise(plan, kernel, list(reads.values()), tensors_in(results))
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


def one_parameter(plan: TilePlan, call: Call) -> Any:
    """A pointwise `foreach` operation or a fused optimizer, once its lists have been cut down to one entry."""
    lists = {name: value[0] for name, value in call.named().items() if isinstance(value, list) and tensors_in(value)}
    large = {name: tensor for name, tensor in lists.items() if name != "state_steps"}
    if any(tensor.shape != call.args[0][0].shape for tensor in large.values()):
        raise CannotTile
    if "fused" in call.op.name and not all(tensor.is_contiguous() for tensor in large.values()):
        raise CannotTile
    reads = {name: tensor for name, tensor in large.items() if name not in call.op.written}
    updates = {name: tensor for name, tensor in large.items() if name in call.op.written}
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


@functools.cache
def _out_overload(func: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes straight into a given tensor, and the name of that argument."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in private.schema(overload).arguments if not each.is_out]

    for overload in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        outs = [each.name for each in private.schema(overload).arguments if each.is_out]
        if len(outs) == 1 and inputs(overload) == inputs(func) and private.has_own_cpu_kernel(overload):
            return overload, from_schema(overload).written[0]
    return None


def copy(plan: TilePlan, call: Call) -> Tensor:
    return passes.copy(plan, plan.empty_results(), call["self"])


def uninitialised(plan: TilePlan, call: Call) -> Any:
    return plan.empty_results()


def constant(plan: TilePlan, call: Call) -> Tensor:
    """`zeros`, `ones` and `full`, also as `*_like` and `new_*`."""
    return passes.fill(plan, plan.empty_results(), call.get("fill_value", int("ones" in call.op.name)))
