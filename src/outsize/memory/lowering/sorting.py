"""Sorting a line that does not fit, by merging sorted runs, and what follows from that: ranks and unique values."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile

# A value and its index, in the argument, the result and the kernel's workspace.
_BYTES_AN_ELEMENT = 40

_Pair = tuple[Tensor, Tensor]


def sort(call: Call, nbytes: int) -> _Pair:
    return _by_lines(call["self"], call["dim"], lambda line: _sorted(line, call["descending"], nbytes))


def topk(call: Call, nbytes: int) -> _Pair:
    k, largest, length = call["k"], call["largest"], _length(nbytes)

    def best(line: Tensor) -> _Pair:
        if 4 * k > length:
            values, indices = _sorted(line, largest, nbytes)
            return values[:k].clone(), indices[:k].clone()
        values, indices = line.new_empty(0), line.new_empty(0, dtype=torch.int64)
        for start in range(0, len(line), length):
            found = (chunk := line[start : start + length].clone()).topk(min(k, len(chunk)), largest=largest)
            values, at = (both := torch.cat([values, found.values])).topk(min(k, len(both)), largest=largest)
            indices = torch.cat([indices, found.indices + start])[at]
        return values, indices

    if not call["self"].dim() or not 0 < k <= call["self"].size(call["dim"]):
        raise CannotTile
    return _by_lines(call["self"], call["dim"], best)


def order_statistic(call: Call, nbytes: int) -> Any:
    """`kthvalue`, `median` and `nanmedian`."""
    source, dim, k = call["self"], call.get("dim"), call.get("k")

    def pick(line: Tensor) -> _Pair:
        values, indices = _sorted(line, False, nbytes)
        numbers = len(line) - int(values.isnan().count_nonzero())  # They come first.
        at = k - 1 if k else numbers if numbers < len(line) and call.op.name == "median" else max(numbers - 1, 0) // 2
        return values[at : at + 1].clone(), indices[at : at + 1].clone()

    if not source.dim() or not source.numel() or (k is not None and not 0 < k <= source.size(dim)):
        raise CannotTile
    if dim is None:
        return pick(source.reshape(-1))[0][0]
    return tuple(each if call["keepdim"] else each.squeeze(dim) for each in _by_lines(source, dim, pick))


def unique(call: Call, nbytes: int) -> tuple[Tensor, ...]:
    """Each chunk's own unique values are merged, so few labels among many voxels take no long sort."""
    source, wants_inverse, is_consecutive = call["self"], call["return_inverse"], "consecutive" in call.op.name
    if not source.numel() or call.get("dim") is not None:
        raise CannotTile
    distinct, chunks = torch.unique_consecutive if is_consecutive else torch.unique, source.reshape(-1)
    inverse, own_values, own_counts = source.new_empty(source.numel() * wants_inverse, dtype=torch.int64), [], []
    length = _length(2 * nbytes // 3)
    for nth, chunk in enumerate(chunks.split(length)):
        found = distinct(chunk.clone(), return_inverse=True, return_counts=True)
        own_values.append(found[0])
        own_counts.append(found[2])
        if wants_inverse:
            inverse[nth * length : (nth + 1) * length] = found[1]
    sizes, values, counts = list(map(len, own_values)), torch.cat(own_values), torch.cat(own_counts)
    del own_values, own_counts
    if not is_consecutive:
        values, order = values.sort()
        counts = counts[order]
    is_first = torch.cat([values.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    groups, values = is_first.cumsum(0) - 1, values[is_first]
    counts = counts.new_zeros(len(values)).index_add_(0, groups, counts) if call.get("return_counts") else counts[:0]
    if wants_inverse:
        groups = groups if is_consecutive else torch.empty_like(groups).index_copy_(0, order, groups)
        for chunk, own in zip(inverse.split(length), groups.split(sizes), strict=True):
            chunk.copy_(own.clone()[chunk.clone()])
    results = values, inverse.view(source.shape if wants_inverse else 0), counts.clone()
    return results[: 3 if "return_counts" in call.op.positions else 2]


def scan(call: Call, nbytes: int) -> Tensor:
    """`cumsum`, `cumprod` and `logcumsumexp`, with a carry from chunk to chunk."""
    source, dim, name = call["self"], call["dim"], call.op.name.strip("_")
    if not source.dim() or not source.numel():
        raise CannotTile
    dtype = call.run(self=source.new_zeros([1] * source.dim())).dtype
    wide = torch.promote_types(dtype, torch.float64) if dtype.is_floating_point or dtype.is_complex else dtype
    combine = getattr(torch, {"cumsum": "add", "cumprod": "mul", "logcumsumexp": "logaddexp"}[name])
    result, carry = source if call.op.written else source.new_empty(source.shape, dtype=dtype), None
    length = max(1, _length(nbytes) * source.size(dim) // source.numel())
    for chunk, out in zip(source.split(length, dim), result.split(length, dim), strict=True):
        scanned = getattr(torch, name)(chunk.to(dtype).to(wide, copy=True), dim)
        scanned = scanned if carry is None else combine(carry, scanned)
        carry = scanned.narrow(dim, -1, 1).clone()
        out.copy_(scanned)
    return result


def _length(nbytes: int) -> int:
    return max(4, nbytes // _BYTES_AN_ELEMENT)


def _by_lines(source: Tensor, dim: int, function: Callable[[Tensor], _Pair]) -> _Pair:
    if not source.dim() or not source.numel():
        raise CannotTile
    lines = source.movedim(dim, -1)
    found = [function(line) for line in lines.contiguous().view(-1, lines.shape[-1])]
    values, indices = (torch.stack(each) if len(each) > 1 else each[0] for each in zip(*found, strict=True))
    return values.view(*lines.shape[:-1], -1).movedim(-1, dim), indices.view(*lines.shape[:-1], -1).movedim(-1, dim)


def _sorted(line: Tensor, descending: bool, nbytes: int) -> _Pair:
    """Stable. Only torch's own sort ever compares, so NaN and ties come out as they do there."""
    length, count = _length(nbytes), len(line)
    starts = range(0, count, length)
    block = max(1, length // (2 * len(starts)))
    values, indices = line.new_empty(count), line.new_empty(count, dtype=torch.int64)
    firsts, places = [], list[int]()
    for start in starts:
        run, order = line[start : start + length].clone().sort(stable=True, descending=descending)
        values[start : start + length], indices[start : start + length] = run, order.add_(start)
        firsts.append(run[::block].clone())
        places += range(start, start + len(run), block)
    if len(starts) == 1:
        return values, indices
    # The runs' blocks are merged in the order of their first values. All that is left lies behind the next of those.
    places = [places[at] for at in torch.cat(firsts).sort(stable=True, descending=descending).indices.tolist()]
    merged, done, ends, written = (torch.empty_like(values), torch.empty_like(indices)), [*starts], [*starts], 0
    for at in range(0, len(places), step := max(1, length // (2 * block))):
        for place in places[at : at + step]:
            ends[place // length] = min(place + block, (place // length + 1) * length, count)
        bound = places[at + step] // length if at + step < len(places) else None
        spans = [slice(done[run], ends[run] + (run == bound)) for run in range(len(starts))]
        batch, order = torch.cat([values[each] for each in spans]).sort(stable=True, descending=descending)
        stops = list(accumulate(each.stop - each.start for each in spans))
        ready = len(batch) if bound is None else int((order == stops[bound] - 1).nonzero())
        origins = torch.cat([indices[each] for each in spans])[order[:ready]]
        merged[0][written : written + ready], merged[1][written : written + ready] = batch[:ready], origins
        taken = torch.bincount(origins // length, minlength=len(starts)).tolist()
        done, written = [a + b for a, b in zip(done, taken, strict=True)], written + ready
    return merged
