"""cuDNN's RNN, LSTM and GRU, by batch.

The forward kernel leaves the gates of every time step in an opaque reserve, which cannot be cut. So a tiled forward
leaves that empty, and the backward kernel computes it again for the batch that it is given.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, from_schema
from outsize.memory.ops.workspace import cudnn_rnn_bytes
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box
from outsize.runtime import private

_SEQUENCES, _STATES = ("input", "output", "grad_output"), ("hx", "cx", "grad_hy", "grad_cy")


def backward_results(call: Call) -> tuple[Any, ...]:
    """Torch has no meta kernel for it."""
    gradients = [
        None if call[name] is None else call[name].new_empty(call[name].shape) for name in ("input", "hx", "cx")
    ]
    return *gradients, [each.new_empty(each.shape) for each in call["weight"]]


def backward_kernel(*args: Any, **kwargs: Any) -> Any:
    """On a copy of the reserve. cuDNN spoils that before its last allocations, and a refused call is tried again."""
    call = Call(from_schema(private.CUDNN_RNN[1]), args, kwargs)
    return call.run(reserve=call["reserve"].clone())


def forward(plan: TilePlan, call: Call) -> tuple[Tensor, ...]:
    _let_backward_make_its_reserve()
    if call["weight_buf"] is None:  # The weights do not lie in one buffer, and only cuDNN knows how to make that.
        raise CannotTile
    output, hidden, cell = plan.expected.results[:3]
    # The kernel gives it time first, and transposes that.
    order = [1, 0, 2] if call["batch_first"] else [0, 1, 2]
    results = [plan.empty([output.shape[dim] for dim in order], output.dtype).permute(order), plan.empty_like(hidden)]
    results.append(plan.empty(cell.shape, output.dtype))
    cuts = [_cuts(call, "output"), _cuts(call, "hx"), _cuts(call, "cx")]
    writes = [Operand(t, own, Access.WRITE) for t, own in zip(results, cuts, strict=True) if t.numel()]

    def finish(arguments: dict[str, Any], outs: tuple[Tensor, ...]) -> None:
        for out, result in zip(outs, call.run(**arguments, train=False), strict=False):
            out.copy_(result)

    _add_pass(plan, call, writes, finish, cudnn_rnn_bytes(call)[0])
    return *results, plan.empty([0], torch.uint8), call["weight_buf"]


def backward(plan: TilePlan, call: Call) -> tuple[Any, ...]:
    _let_backward_make_its_reserve()
    *states, weights = plan.empty_results()
    totals = [passes.accumulator(plan, each.shape, each.dtype) for each in weights if call["output_mask"][3]]
    named = zip(("input", "hx", "cx"), states, strict=True)
    writes = [Operand(each, _cuts(call, name), Access.WRITE) for name, each in named if each is not None]

    def finish(arguments: dict[str, Any], outs: tuple[Tensor, ...]) -> None:
        computed = call.run(**arguments, reserve=call["reserve"].new_empty(0))
        for out, result in zip(outs[: len(writes)], computed, strict=False):
            out.copy_(result)
        for total, result in zip(outs[len(writes) :], computed[3], strict=False):
            total += result

    sums = [Operand(total, [None] * total.dim(), Access.UPDATE) for total in totals]
    _add_pass(plan, call, writes + sums, finish, sum(cudnn_rnn_bytes(call)))
    return *states, [passes.copy(plan, each, total) for each, total in zip(weights, totals, strict=False)]


def _cuts(call: Call, name: str) -> list[int | None]:
    return [0, None, None] if name in _SEQUENCES and call["batch_first"] else [None, 0, None]


def _add_pass(plan: TilePlan, call: Call, results: list[Operand], finish: Any, workspace_bytes: int) -> None:
    if call["batch_sizes"] or (call["dropout"] and call["train"] and call["num_layers"] > 1):
        raise CannotTile  # Its masks follow from a state that depends on the batch.
    reads = {name: call[name] for name in _SEQUENCES + _STATES if call.get(name) is not None}
    shapes = [each.shape for each in call["weight"]]

    def kernel(_: Box, buffer: Tensor, *pieces: Tensor) -> None:
        arguments = {name: piece.contiguous() for name, piece in zip(reads, pieces, strict=False)}
        if call["batch_first"] and "output" in arguments:  # Backward takes the layout that forward gives for granted.
            arguments["output"] = arguments["output"].transpose(0, 1).contiguous().transpose(0, 1)
        # Beside a buffer, the kernel reads only the weights' shapes.
        weight = [buffer.view(-1)[: shape.numel()].view(shape) for shape in shapes]
        finish(arguments | {"weight": weight, "weight_buf": buffer}, pieces[len(reads) :])

    cut = [Operand(each, _cuts(call, name)) for name, each in reads.items()] + results
    buffer = Operand(call["weight_buf"], [None] * call["weight_buf"].dim())
    scratch = 1 + workspace_bytes / sum(each.tensor.nbytes for each in cut if each.tensor is not None)
    plan.add_pass([call["hx"].shape[1]], [buffer, *cut], kernel, scratch=scratch, tables=[0])


@functools.cache
def _let_backward_make_its_reserve() -> object:
    """For good, since backward may come after the budget has ended. The cache keeps the registration alive."""
    operator, first = (from_schema(func) for func in private.CUDNN_RNN[::-1])

    def with_reserve(*args: Any) -> tuple[Any, ...]:
        call = Call(operator, args, {})
        if call["reserve"].numel():
            return args
        return *args[:-2], first.func(*(call[name] for name in first.positions))[3], args[-1]

    return private.amend_arguments(operator.func, with_reserve)
