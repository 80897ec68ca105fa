"""Fused attention, by batch and head. With dropout it arrives as products and a softmax instead."""

from typing import Any

from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import layouts, passes
from outsize.memory.tiling.plan import CannotTile, TilePlan


def attention(plan: TilePlan, call: Call) -> Any:
    """The forward or the backward kernel."""
    if call["key"].shape[:2] != call["query"].shape[:2] or call["dropout_p"] or not call["query"].numel():
        raise CannotTile
    arguments = call.named_tensors()
    results = layouts.results_as_plain(plan, call, always_ask=True)

    def kernel(*pieces: Tensor) -> None:
        inputs = {
            name: piece[..., 0] if name == "logsumexp" else piece
            for name, piece in zip(arguments, pieces, strict=False)
        }
        for out, result in zip(pieces[len(arguments) :], call.run(**inputs), strict=True):
            out.copy_(_by_head(result))

    reads = [_by_head(tensor) if name == "logsumexp" else tensor for name, tensor in arguments.items()]
    passes.elementwise(plan, kernel, reads, [_by_head(result) for result in results], whole_dims=[-2, -1], scratch=2)
    return results


def _by_head(tensor: Tensor) -> Tensor:
    """The softmax's normaliser has no dimension of features."""
    return tensor.unsqueeze(-1) if tensor.dim() == 3 else tensor
