"""The CPU's fused LSTM, by batch.

Its forward kernel leaves the gates of every time step in an opaque workspace, which cannot be cut. So a
tiled forward leaves that empty, and the backward kernel computes it again for the batch that it is given.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, from_schema
from outsize.memory.ops.workspace import RNN_VALUES_PER_UNIT
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box
from outsize.runtime import private

_SETTINGS = "reverse batch_sizes mode hidden_size num_layers has_biases bidirectional batch_first train".split()


def forward(plan: TilePlan, call: Call) -> tuple[Tensor, ...]:
    _let_backward_make_its_workspace()
    reads = _tensor_arguments(call)
    results = [plan.empty_like(meta) for meta in plan.expected.results[:3]]

    def kernel(_: Box, *pieces: Tensor) -> None:
        with torch.no_grad():
            computed = call.run(**{name: piece.contiguous() for name, piece in zip(reads, pieces, strict=False)})
        for out, result in zip(pieces[len(reads) :], computed, strict=False):
            out.copy_(result)

    _add_pass(plan, call, reads, [_by_batch(result, Access.WRITE) for result in results], kernel)
    return (*results, plan.empty([0], torch.uint8))


def backward(plan: TilePlan, call: Call) -> tuple[Tensor, ...]:
    _let_backward_make_its_workspace()
    reads = _tensor_arguments(call)
    grad_input, *weights, grad_hidden, grad_cell = plan.expected.results
    weights[2:] = [grad_input.new_empty(len(weights[0]))] * 2  # Without biases, torch 2.11 forecasts another shape.
    states = [plan.empty_like(meta) for meta in (grad_input, grad_hidden, grad_cell)]
    totals = [passes.accumulator(plan, meta.shape, meta.dtype) for meta in weights]

    def kernel(_: Box, *pieces: Tensor) -> None:
        inputs = {name: piece.contiguous() for name, piece in zip(reads, pieces, strict=False)}
        computed = call.run(**inputs, workspace=call["workspace"].new_empty(0))
        for out, result in zip(pieces[len(reads) :], (computed[0], *computed[-2:]), strict=False):
            out.copy_(result)
        for total, result in zip(pieces[-len(totals) :], computed[1:-2], strict=True):
            total += result

    sums = [Operand(total, [None] * total.dim(), Access.UPDATE) for total in totals]
    _add_pass(plan, call, reads, [*(_by_batch(state, Access.WRITE) for state in states), *sums], kernel)
    grad_weights = [passes.copy(plan, plan.empty_like(meta), t) for meta, t in zip(weights, totals, strict=True)]
    return states[0], *grad_weights, *states[1:]


def _tensor_arguments(call: Call) -> dict[str, Tensor]:
    if call["batch_sizes"] or call["input"].dtype != torch.float32:
        raise CannotTile
    return {name: tensor for name, tensor in call.named_tensors().items() if name != "workspace"}


def _by_batch(tensor: Tensor, access: Access) -> Operand:
    return Operand(tensor, [*[None] * (tensor.dim() - 2), 0, None], access)


def _add_pass(plan: TilePlan, call: Call, reads: dict[str, Tensor], results: list[Operand], kernel: Any) -> None:
    operands = [
        Operand(tensor, [None] * tensor.dim()) if name.startswith("weight") else _by_batch(tensor, Access.READ)
        for name, tensor in reads.items()
    ]
    _, batch, features = call["input"].shape
    units = call["hidden_size"]
    scratch = 1 + RNN_VALUES_PER_UNIT * max(units, features) / (units + features)
    plan.add_pass([batch], [*operands, *results], kernel, scratch=scratch)


@functools.cache
def _let_backward_make_its_workspace() -> object:
    """For good, since backward may come after the budget has ended. The cache keeps the registration alive."""
    operator = from_schema(torch.ops.aten.mkldnn_rnn_layer_backward.default)

    def with_workspace(*args: Any) -> tuple[Any, ...]:
        call = Call(operator, args, {})
        if call["workspace"] is not None and call["workspace"].numel():
            return args
        with torch.enable_grad():  # Only then does the forward kernel keep one.
            return *args[:-1], torch.mkldnn_rnn_layer(*args[:7], *(call[name] for name in _SETTINGS))[3]

    return private.amend_arguments(operator.func, with_workspace)
