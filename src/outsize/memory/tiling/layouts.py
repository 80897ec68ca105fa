"""The strides that plain PyTorch gives a result, learned from the real kernel on a miniature of the call.

Meta kernels know a result's shape, but often not its layout, and user code can see both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.tiling.plan import TilePlan
from outsize.runtime import trees


def results_as_plain(plan: TilePlan, call: Call, *, always_ask: bool = False) -> Any:
    """Empty results, for an operator that takes any sizes so long as they broadcast."""
    if not always_ask and all(tensor.is_contiguous() for tensor in call.tensors + tensors_in(plan.expected.results)):
        return plan.empty_results()
    samples = iter(tensors_in(call.op.func(**trees.map_only(Tensor, miniature, call.named()))))
    return trees.map_only(
        Tensor, lambda meta: plan.empty_like(laid_out_like(next(samples), meta)), plan.expected.results
    )


def miniature(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Ones, at most two along each dimension, with strides in the same order and the same broadcasting."""
    shape = [min(size, 2) for size in shape or tensor.shape]
    stored = [size if stride else 1 for size, stride in zip(shape, tensor.stride(), strict=True)]
    return torch.empty_permuted(stored, order(tensor), dtype=tensor.dtype, device=tensor.device).fill_(1).expand(shape)


def laid_out_like(sample: Tensor, meta: Tensor) -> Tensor:
    return torch.empty_permuted(meta.shape, order(sample), dtype=sample.dtype, device="meta")


def order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=lambda dim: (-tensor.stride()[dim], -tensor.shape[dim]))
