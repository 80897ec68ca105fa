"""Keeping transfers long where a slab takes a little of every row, as a bundle of columns does.

Such an operand is first copied, a band of rows at a time, into a buffer in which each bundle lies in one piece.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from outsize.memory.ops.runs import Runs
from outsize.memory.sizes import KIB
from outsize.memory.tiling import passes, slabs
from outsize.memory.tiling.plan import Access, CannotTile, Operand, Pass, TilePlan
from outsize.memory.tiling.slabs import Box, Grid, Window

# An operand is copied if its transfers would be shorter than this, and at least so many.
_SHORT_RUN, _MANY_RUNS = 32 * KIB, 2**15


@dataclass(frozen=True)
class _Bundles:
    """The positions in a stretch of bundles."""

    width: int
    size: int

    def __call__(self, bundles: range) -> range:
        return range(bundles.start * self.width, min(bundles.stop * self.width, self.size))


def add_pass_with_long_runs(
    plan: TilePlan, sizes: Sequence[int], operands: Sequence[Operand], kernel: Callable[..., None], scratch: float
) -> None:
    """For operands that have no halo. Raises `CannotTile` if a single line is far larger than a slab."""
    planned = Pass(tuple(sizes), tuple(operands), kernel, scratch, (1,) * len(sizes))
    tensors = [each.tensor for each in operands if each.tensor is not None]
    # The slabs that it would have if gaps took no memory.
    ideal = slabs.choose_grid_by_elements(planned.sizes, planned.layouts(), scratch, plan.slab_bytes)
    if not plan.is_affordable(ideal):
        raise CannotTile
    scattered = [_is_scattered(t, each, ideal) for t, each in zip(tensors, operands, strict=True)]
    if not any(scattered):
        return plan.add_pass(sizes, operands, kernel, scratch=scratch)
    first = scattered.index(True)
    cut = [(tensors[first].stride(dim), axis) for dim, axis in enumerate(operands[first].cuts) if isinstance(axis, int)]
    axis = min(each for each in cut if ideal.extents[each[1]] < sizes[each[1]])[1]
    bundles = _Bundles(ideal.extents[axis], sizes[axis])
    count = math.ceil(bundles.size / bundles.width)
    dims = [list(each.cuts).index(axis) if axis in each.cuts else None for each in operands]
    copied = {at: dim for at, dim in enumerate(dims) if dim is not None and scattered[at]}
    blocked, stores = list(operands), []
    for at, (tensor, (_, cuts, access)) in enumerate(zip(tensors, operands, strict=True)):
        if at not in copied:
            blocked[at] = Operand(tensor, [Window(axis, bundles) if each == axis else each for each in cuts], access)
            continue
        shape = [bundles.width if dim == copied[at] else size for dim, size in enumerate(tensor.shape)]
        buffer = plan.empty([count, *shape], tensor.dtype)
        blocked[at] = Operand(buffer, [axis, *(None if each == axis else each for each in cuts)], access)
        pairs = _matching_parts(tensor, buffer, copied[at], bundles.width)
        for own, buffered in pairs if access is not Access.WRITE else []:
            passes.copy(plan, buffered, own)
        stores += pairs if access is not Access.READ else []

    def by_bundles(box: Box, *pieces: Tensor) -> None:
        for nth, bundle in enumerate(box[axis]):
            span = bundles(range(bundle, bundle + 1))
            parts = []
            for at, (piece, dim) in enumerate(zip(pieces, dims, strict=True)):
                piece, start = (piece[nth], 0) if at in copied else (piece, nth * bundles.width)
                parts.append(piece if dim is None else piece.narrow(dim, start, len(span)))
            kernel((*box[:axis], span, *box[axis + 1 :]), *parts)

    plan.add_pass([*sizes[:axis], count, *sizes[axis + 1 :]], blocked, by_bundles, scratch=scratch)
    for own, buffered in stores:
        passes.copy(plan, own, buffered)


def _is_scattered(tensor: Tensor, operand: Operand, grid: Grid) -> bool:
    """Whether its pieces take many short transfers, or come with far more than they need."""
    shape = [
        grid.extents[cut] if isinstance(cut, int) else n for cut, n in zip(operand.cuts, tensor.shape, strict=True)
    ]
    runs, whole = (Runs(each, tensor.stride(), tensor.itemsize) for each in (shape, tensor.shape))
    count = tensor.numel() / math.prod(shape)
    is_short = runs.length < _SHORT_RUN and runs.count * count > max(_MANY_RUNS, whole.count)
    return is_short or (runs.has_gaps and runs.staged_bytes * count > 3 * whole.staged_bytes > _MANY_RUNS * KIB)


def _matching_parts(tensor: Tensor, buffer: Tensor, dim: int, width: int) -> list[tuple[Tensor, Tensor]]:
    """Views of equal shape: the whole bundles, and the narrower last one."""
    whole, rest = divmod(tensor.shape[dim], width)
    bundled = tensor.narrow(dim, 0, whole * width).unflatten(dim, (whole, width)).movedim(dim, 0)
    last = [(tensor.narrow(dim, whole * width, rest), buffer[whole].narrow(dim, 0, rest))] if rest else []
    return [(bundled, buffer[:whole]), *last]
