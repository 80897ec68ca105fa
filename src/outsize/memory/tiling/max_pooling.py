"""Max pooling. Its indices count through the whole input, so each slab translates them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.regions import dense_strides
from outsize.memory.tiling.slabs import Box, Window
from outsize.memory.tiling.windows import Slide, slides, within


@dataclass(frozen=True)
class _InStep:
    """A halo that starts a whole number of strides in, so that the kernel's own padding lines up."""

    slide: Slide

    def __call__(self, windows: range) -> range:
        first = max(0, windows.start - math.ceil(self.slide.padding / self.slide.stride))
        is_last = windows.stop == self.slide.narrow
        return range(first * self.slide.stride, self.slide.wide if is_last else self.slide.seen_by(windows).stop)


def forward(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor]:
    values, indices = plan.empty_results()
    _pool(plan, call, values, indices, lambda box, found: found)
    return values, indices


def packed(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor]:
    """The same, with each index kept as one byte, which is its place in its window. A last pass unpacks them."""
    values, indices = plan.empty_results()
    sliding, places = _slides(call, values), plan.empty(indices.shape, torch.uint8)
    lead, steps = values.dim() - len(sliding), dense_strides([slide.wide for slide in sliding])
    if math.prod(slide.kernel for slide in sliding) > 256 or any(slide.reach > slide.wide for slide in sliding):
        raise CannotTile

    def flat(axes: Sequence[range], device: torch.device) -> Tensor:
        total = torch.zeros((), dtype=torch.int64, device=device)
        for axis, step in zip(axes, steps, strict=True):
            total = total[..., None] + torch.arange(axis.start, axis.stop, axis.step, device=device) * step
        return total

    def corners(box: Box, device: torch.device) -> Tensor:
        pairs = zip(box[lead:], sliding, strict=True)
        return flat(
            [range(own.start * s.stride - s.padding, own.stop * s.stride - s.padding, s.stride) for own, s in pairs],
            device,
        )

    def window(device: torch.device) -> Tensor:
        return flat([range(0, slide.reach, slide.dilation) for slide in sliding], device).flatten()

    def pack(box: Box, found: Tensor) -> Tensor:
        return torch.searchsorted(
            window(found.device), (found - corners(box, found.device)).contiguous(), out_int32=True
        )

    def unpack(box: Box, places: Tensor, out: Tensor) -> None:
        out.copy_(window(out.device)[places.int()].add_(corners(box, out.device)))

    _pool(plan, call, values, places, pack)
    axes = range(values.dim())
    plan.add_pass(values.shape, [Operand(places, axes), Operand(indices, axes, Access.WRITE)], unpack, scratch=1.5)
    return values, indices


def _pool(plan: TilePlan, call: Call, values: Tensor, indices: Tensor, encode: Callable[[Box, Tensor], Tensor]) -> None:
    source, sliding = call["self"], _slides(call, values)
    lead, halos = source.dim() - len(sliding), [_InStep(slide) for slide in sliding]

    def kernel(box: Box, piece: Tensor, values: Tensor, indices: Tensor) -> None:
        held = [halo(own) for halo, own in zip(halos, box[lead:], strict=True)]
        computed = [range(span.start // slide.stride, slide.narrow) for span, slide in zip(held, sliding, strict=True)]
        own_values, own_indices = (result[within(box[lead:], computed)] for result in call.run(self=piece))
        values.copy_(own_values)
        indices.copy_(encode(box, _translate(own_indices, held, [range(slide.wide) for slide in sliding])))

    cuts = [*range(lead), *(Window(axis, halo) for axis, halo in enumerate(halos, lead))]
    results = [Operand(result, range(source.dim()), Access.WRITE) for result in (values, indices)]
    plan.add_pass(values.shape, [Operand(source, cuts), *results], kernel, scratch=3 if indices.itemsize > 1 else 5)


def backward(plan: TilePlan, call: Call) -> Tensor:
    gradient = call["grad_output"]
    sliding = _slides(call, gradient)
    result: Tensor = plan.empty_results()
    lead = result.dim() - len(sliding)

    def kernel(box: Box, gradient: Tensor, indices: Tensor, out: Tensor) -> None:
        # One place more than the slab has takes the gradients that belong to its neighbours.
        size = math.prod(out.shape[lead:])
        sums = passes.widen(out.new_empty(0)).new_zeros(*out.shape[:lead], size + 1)
        own = _translate(indices, [range(slide.wide) for slide in sliding], box[lead:], outside=size)
        sums.scatter_add_(-1, own.flatten(lead), passes.widen(gradient).flatten(lead))
        out.copy_(sums[..., :size].view(out.shape))

    cuts = [*range(lead), *(Window(axis, slide.seeing) for axis, slide in enumerate(sliding, lead))]
    reads = [Operand(gradient, cuts), Operand(call["indices"], cuts)]
    plan.add_pass(result.shape, [*reads, Operand(result, range(result.dim()), Access.WRITE)], kernel, scratch=3)
    return result


def adaptive(plan: TilePlan, call: Call) -> Any:
    """Adaptive max pooling and its gradient, by whole channels."""
    arguments = call.named_tensors()
    results = plan.empty_results()

    def kernel(*pieces: Tensor) -> None:
        # The 3D kernel takes its indices to be contiguous.
        computed = call.run(**{name: piece.contiguous() for name, piece in zip(arguments, pieces, strict=False)})
        for out, result in zip(pieces[len(arguments) :], tensors_in(computed), strict=True):
            out.copy_(result)

    space = range(-_rank(call), 0)
    passes.elementwise(plan, kernel, list(arguments.values()), tensors_in(results), whole_dims=space)
    return results


def _rank(call: Call) -> int:
    return 3 if "3d" in call.op.name else 2


def _slides(call: Call, pooled: Tensor) -> list[Slide]:
    rank, kernel = _rank(call), call["kernel_size"]
    if not pooled.numel():
        raise CannotTile
    settings = (kernel, call["stride"] or kernel, call["padding"], call["dilation"])
    return slides(call["self"].shape[-rank:], pooled.shape[-rank:], *settings)


def _translate(indices: Tensor, source: Sequence[range], target: Sequence[range], outside: int | None = None) -> Tensor:
    """Turn flat indices into one box into flat indices into another. Those not in it become `outside`."""
    # Trailing dimensions that both boxes hold alike need no division, which is slow.
    count, tail = len(source), 1
    while count and source[count - 1] == target[count - 1]:
        count, tail = count - 1, tail * len(source[count - 1])
    result, is_inside, step = torch.zeros_like(indices), torch.ones_like(indices, dtype=torch.bool), 1
    for dim in reversed(range(count)):
        coordinate = indices % (len(source[dim]) * tail) if dim else indices
        indices = indices // (len(source[dim]) * tail) if dim else indices
        coordinate = coordinate + (source[dim].start - target[dim].start) * tail
        if outside is not None:
            is_inside &= (coordinate >= 0) & (coordinate < len(target[dim]) * tail)
        result.add_(coordinate, alpha=step)
        step, tail = step * len(target[dim]) * tail, 1
    if not count:
        return indices
    return result if outside is None else result.masked_fill_(~is_inside, outside)
