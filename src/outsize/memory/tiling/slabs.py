"""Choosing the shape of a slab. It follows from sizes and strides alone, so it is the same in every run."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from outsize.memory.ops.geometry import Geometry
from outsize.memory.ops.runs import PAGE, Runs
from outsize.memory.sizes import KIB, MIB, SMALLEST_BLOCK

# The work of starting one transfer and one slab, as the bytes that would move in that time. These shape
# the slabs and thus the rounding, so they cannot be measured.
_RUN_COST, SLAB_COST = 256 * KIB, MIB
# One slab is moved while another is computed.
_IN_FLIGHT = 2

_REMEMBERED = 2048

Box = tuple[range, ...]
# Of a slab's extents: its memory, the work of all slabs, and the part of that memory which kernels allocate.
Weigh = Callable[[tuple[int, ...]], tuple[int, int, int]]


class Window(NamedTuple):
    """A dimension that follows an axis at a distance: `span` gives the part that a stretch of the axis needs."""

    axis: int
    span: Callable[[range], range]


@dataclass(frozen=True)
class Batches:
    """A span of whole batches of elements. The last one takes the remainder along."""

    numel: int
    size: int

    def __call__(self, batches: range) -> range:
        is_last = batches.stop == self.numel // self.size
        return range(batches.start * self.size, self.numel if is_last else batches.stop * self.size)


# How one dimension of an operand is cut: along an axis, by a window on an axis, or not at all.
Cut = int | Window | None


class OperandLayout(NamedTuple):
    """An operand, less its data. A table stays whole in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    cuts: tuple[Cut, ...]
    is_table: bool = False


@dataclass(frozen=True)
class Grid:
    """The slabs of one pass.

    Attributes:
        nbytes: The most memory that the pass takes at once.
        scratch_bytes: The part of that which the kernel allocates.
        work: That of all slabs, as the bytes that would move in that time.
    """

    sizes: tuple[int, ...]
    extents: tuple[int, ...]
    nbytes: int
    scratch_bytes: int
    work: int = 0

    def revisits(self, cuts: Sequence[Cut]) -> bool:
        """Whether several slabs have the same piece of an operand."""
        followed = {cut.axis if isinstance(cut, Window) else cut for cut in cuts}
        return any(self.extents[axis] < size and axis not in followed for axis, size in enumerate(self.sizes))

    def __iter__(self) -> Iterator[Box]:
        return product(*(_stretches(size, extent) for size, extent in zip(self.sizes, self.extents, strict=True)))


def index(cuts: tuple[Cut, ...], box: Box) -> tuple[slice, ...]:
    """The index that takes an operand's piece of a slab."""
    spans = (cut.span(box[cut.axis]) if isinstance(cut, Window) else None if cut is None else box[cut] for cut in cuts)
    return tuple(slice(None) if span is None else slice(span.start, span.stop) for span in spans)


def piece_of(geometry: Geometry, cuts: Sequence[Cut], box: Box) -> Geometry:
    """As `index`, without a tensor."""
    offset, shape = geometry.offset, list(geometry.shape)
    for dim, cut in enumerate(cuts):
        if cut is not None:
            span = cut.span(box[cut.axis]) if isinstance(cut, Window) else box[cut]
            start, stop = min(span.start, shape[dim]), min(span.stop, shape[dim])
            offset, shape[dim] = offset + start * geometry.strides[dim], max(0, stop - start)
    return Geometry(geometry.dtype, offset, tuple(shape), geometry.strides)


_fused_grids: dict[Hashable, Grid] = {}


@functools.lru_cache(maxsize=_REMEMBERED)
def choose_grid(
    sizes: tuple[int, ...], grains: tuple[int, ...], layouts: tuple[OperandLayout, ...], scratch: float, slab_bytes: int
) -> Grid:
    """Cut until a slab fits, each time along the axis where that adds the least work for the memory it saves.

    The result is larger than `slab_bytes` if no further cut helps.

    Args:
        sizes: The length of each axis.
        grains: Each axis is cut only at multiples of this.
        layouts: The operands.
        scratch: What the kernel allocates, as a multiple of its operands' pieces.
        slab_bytes: The memory that one slab should take.
    """
    return _search(sizes, grains, lambda extents: _weigh(sizes, extents, layouts, scratch), slab_bytes)


def choose_grid_by_elements(
    sizes: tuple[int, ...], layouts: tuple[OperandLayout, ...], scratch: float, slab_bytes: int
) -> Grid:
    """The same, as if each piece were moved without the gaps in it."""

    def weigh(extents: tuple[int, ...]) -> tuple[int, int, int]:
        _, work, scratch_bytes = _weigh(sizes, extents, layouts, scratch)
        pieces = (math.prod(_piece_shape(each, sizes, extents)) * each.itemsize for each in layouts)
        return _IN_FLIGHT * sum(pieces) + scratch_bytes, work, scratch_bytes

    return _search(sizes, (1,) * len(sizes), weigh, slab_bytes)


def choose_fused_grid(
    key: Hashable, sizes: tuple[int, ...], grains: tuple[int, ...], weigh: Weigh, slab_bytes: int
) -> Grid:
    """The same by any `weigh`. Equal keys stand for equal ones."""
    if (key := (key, sizes, grains, slab_bytes)) not in _fused_grids:
        if len(_fused_grids) > _REMEMBERED:
            _fused_grids.clear()
        _fused_grids[key] = _search(sizes, grains, weigh, slab_bytes)
    return _fused_grids[key]


def _search(sizes: tuple[int, ...], grains: tuple[int, ...], weigh: Weigh, slab_bytes: int) -> Grid:
    extents = sizes
    nbytes, work, scratch_bytes = weigh(extents)
    while nbytes > slab_bytes:
        options = []
        for axis, (size, grain) in enumerate(zip(sizes, grains, strict=True)):
            if extents[axis] > grain:
                trial = (*extents[:axis], _shorter(size, extents[axis], grain), *extents[axis + 1 :])
                if (weight := weigh(trial))[0] < nbytes:
                    options.append(((weight[1] - work) / math.log(nbytes / weight[0]), axis, trial, weight))
        if not options:
            break
        _, _, extents, (nbytes, work, scratch_bytes) = min(options)
    for axis in reversed(range(len(sizes))):  # A later cut may have made an earlier one needless.
        if extents[axis] < sizes[axis]:
            weight = weigh(trial := (*extents[:axis], sizes[axis], *extents[axis + 1 :]))
            if weight[0] <= max(nbytes, slab_bytes) and weight[1] < work:
                extents, (nbytes, work, scratch_bytes) = trial, weight
    return Grid(sizes, extents, nbytes, scratch_bytes, work)


def _shorter(size: int, extent: int, grain: int) -> int:
    """About two thirds of `extent`, evened out so that the last slab is no sliver."""
    count = math.ceil(size / max(extent * 2 // 3 // grain * grain, grain))
    return math.ceil(size / count / grain) * grain


def _weigh(
    sizes: tuple[int, ...], extents: tuple[int, ...], layouts: tuple[OperandLayout, ...], scratch: float
) -> tuple[int, int, int]:
    staged_bytes, scratch_bytes, work = 0, 0, SLAB_COST
    for layout in layouts:
        shape = _piece_shape(layout, sizes, extents)
        if layout.is_table:
            staged_bytes += Runs(shape, layout.strides, layout.itemsize).staged_bytes
            continue
        nbytes, moving = staging(shape, layout, is_large=math.prod(layout.shape) * layout.itemsize >= SMALLEST_BLOCK)
        staged_bytes, work = staged_bytes + nbytes, work + moving
        scratch_bytes += int(scratch * math.prod(shape) * max(layout.itemsize, 4))  # Narrow types are widened.
    return staged_bytes + scratch_bytes, work * math.prod(sizes) // math.prod(extents), scratch_bytes


def staging(shape: Sequence[int], layout: OperandLayout, *, is_large: bool) -> tuple[int, int]:
    """The memory and the work that it takes to move a piece of that shape."""
    runs = Runs(shape, layout.strides, layout.itemsize)
    return _IN_FLIGHT * (runs.staged_bytes + 4 * PAGE * is_large), runs.count * (runs.length + _RUN_COST * is_large)


def _piece_shape(layout: OperandLayout, sizes: tuple[int, ...], extents: tuple[int, ...]) -> list[int]:
    return [_longest(cut, whole, sizes, extents) for cut, whole in zip(layout.cuts, layout.shape, strict=True)]


def _longest(cut: Cut, whole: int, sizes: tuple[int, ...], extents: tuple[int, ...]) -> int:
    if isinstance(cut, Window):
        return _longest_span(cut.span, sizes[cut.axis], extents[cut.axis])
    return whole if cut is None else extents[cut]


@functools.lru_cache(maxsize=256)
def _longest_span(span: Callable[[range], range], size: int, extent: int) -> int:
    return max(1, *(len(span(stretch)) for stretch in _stretches(size, extent)))


def _stretches(size: int, extent: int) -> list[range]:
    return [range(start, min(start + extent, size)) for start in range(0, size, extent)]
