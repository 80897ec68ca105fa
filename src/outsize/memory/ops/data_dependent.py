"""Results whose size depends on the data. The data is counted first, by operations that can be tiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, describe

_INDEX_BYTES = 8
_MASKED = {"index", "index_put", "index_put_", "_index_put_impl_"}


def depends_on_data(call: Call) -> bool:
    if call.op.name in _MASKED:
        return bool(_masks(call))
    return call.op.name in ("nonzero", "masked_select", "bincount", "repeat_interleave")


def counted_bytes(call: Call, run: Callable[[Call], Any]) -> int:
    """What the results take, with the lists of positions that lead to them."""

    def reduce(name: str, tensor: Tensor) -> int:
        return int(run(Call(describe(getattr(torch.ops.aten, name).default), [tensor], {})).abs())

    if call.op.name == "repeat_interleave":
        return (reduce("sum", call["repeats"]) + call["repeats"].numel()) * _INDEX_BYTES
    source = call["self"]
    if call.op.name == "bincount":
        return max(reduce("max", source) + 1 if source.numel() else 0, call["minlength"]) * _INDEX_BYTES
    if call.op.name == "nonzero":
        return reduce("count_nonzero", source) * source.dim() * _INDEX_BYTES
    if call.op.name == "masked_select":
        mask = call["mask"].expand(torch.broadcast_shapes(source.shape, call["mask"].shape))
        return reduce("count_nonzero", mask) * source.itemsize + 2 * mask.numel() * _INDEX_BYTES  # A prefix sum.
    total = 0
    for mask in _masks(call):
        selected_bytes = source.nbytes // max(mask.numel(), 1) * (call.op.name == "index")
        total += reduce("count_nonzero", mask) * (mask.dim() * _INDEX_BYTES + selected_bytes)
    return total


def _masks(call: Call) -> list[Tensor]:
    return [index for index in call["indices"] if index is not None and index.dtype in (torch.bool, torch.uint8)]
