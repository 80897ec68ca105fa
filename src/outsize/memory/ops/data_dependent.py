"""Results whose size depends on the data. The data is counted first, by reductions that can be tiled.

Each function gives what the results take, with the lists of positions that lead to them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call

# Runs the reduction of that name over a whole tensor.
Reduce = Callable[[str, Tensor], int]

_INDEX_BYTES = 8


def depends_on_data(call: Call) -> bool:
    if call.unusual or not call.op.count_results:
        return False
    return call.op.count_results is not masked_index or bool(_masks(call))


def repeat_interleave(call: Call, reduce: Reduce) -> int:
    return (reduce("sum", call["repeats"]) + call["repeats"].numel()) * _INDEX_BYTES


def bincount(call: Call, reduce: Reduce) -> int:
    return max(reduce("max", call["self"]) + 1 if call["self"].numel() else 0, call["minlength"]) * _INDEX_BYTES


def nonzero(call: Call, reduce: Reduce) -> int:
    return reduce("count_nonzero", call["self"]) * call["self"].dim() * _INDEX_BYTES


def masked_select(call: Call, reduce: Reduce) -> int:
    mask = call["mask"].expand(torch.broadcast_shapes(call["self"].shape, call["mask"].shape))
    return reduce("count_nonzero", mask) * call["self"].itemsize + 2 * mask.numel() * _INDEX_BYTES  # A prefix sum.


def masked_index(call: Call, reduce: Reduce) -> int:
    total = 0
    for mask in _masks(call):
        selected_bytes = call["self"].nbytes // max(mask.numel(), 1) * call.op.name.endswith("index")
        total += reduce("count_nonzero", mask) * (mask.dim() * _INDEX_BYTES + selected_bytes)
    return total


def _masks(call: Call) -> list[Tensor]:
    return [index for index in call["indices"] if index is not None and index.dtype in (torch.bool, torch.uint8)]
