"""`embedding_bag`, as a lookup of rows and their reduction by bag."""

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile

_SUM, _MEAN, _MAX = range(3)


def forward(call: Call, nbytes: int) -> tuple[Tensor, ...]:
    """Gives the bags, each index's bag, the bags' sizes, and which rows won a maximum."""
    table, indices, offsets, mode = call["weight"], call["indices"].long(), call["offsets"], call["mode"]
    count = len(offsets) - call["include_last_offset"]
    if not len(indices) or count < 1 or (call["include_last_offset"] and offsets[-1] != len(indices)):
        raise CannotTile
    bags, is_used = _bag_of_each(indices, offsets[:count]), indices != call["padding_idx"]
    sizes = indices.new_zeros(count).index_add_(0, bags, is_used.long())
    used, weights = (indices[is_used], bags[is_used]) if call["padding_idx"] >= 0 else (indices, bags), None
    rows, result = table.index_select(0, used[0]), table.new_zeros(count, table.shape[1])
    if mode == _MAX:
        if rows.isnan().any():  # The kernel skips it, unless it comes first.
            raise CannotTile
        where = used[1][:, None].expand(rows.shape)
        result.scatter_reduce_(0, where, rows, "amax", include_self=False)
        places = torch.arange(len(rows), device=rows.device)[:, None].where(rows == result[used[1]], len(rows))
        first = torch.full_like(result, len(rows), dtype=torch.int64).scatter_reduce_(0, where, places, "amin")
        winners = torch.cat([used[0], indices.new_zeros(1)])[first]
    else:
        if (weights := call["per_sample_weights"]) is not None:
            rows = rows * weights[is_used][:, None]
        result, winners = result.index_add_(0, used[1], rows), torch.zeros_like(sizes)
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
    return result, *(each.to(offsets.dtype) for each in (bags, sizes, winners))


def backward(call: Call, nbytes: int) -> Tensor:
    gradient, indices, mode = call["grad"], call["indices"].long(), call["mode"]
    if call["sparse"] or call["scale_grad_by_freq"] or not len(indices):
        raise CannotTile
    result, sizes = gradient.new_zeros(call["num_weights"], gradient.shape[1]), call["bag_size"][: len(gradient), None]
    if mode == _MAX:
        return result.scatter_add_(0, call["maximum_indices"].long(), gradient.where(sizes > 0, 0))
    gradient = gradient / sizes.clamp(min=1) if mode == _MEAN else gradient
    rows = gradient.index_select(0, _bag_of_each(indices, call["offsets"][: len(gradient)]))
    weights = call["per_sample_weights"]
    result.index_add_(0, indices, rows if weights is None else rows * weights[:, None])
    if call["padding_idx"] >= 0:
        result[call["padding_idx"]] = 0
    return result


def weights_backward(call: Call, nbytes: int) -> Tensor:
    gradient, indices = call["grad"], call["indices"].long()
    rows = gradient.index_select(0, _bag_of_each(indices, call["offsets"][: len(gradient)]))
    return (rows * call["weight"].index_select(0, indices)).sum(1).where(indices != call["padding_idx"], 0)


def _bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    starts = indices.new_zeros(len(indices) + 1).index_add_(0, offsets, indices.new_ones(len(offsets)))
    return starts[:-1].cumsum(0) - 1
