"""Choosing the shape of a slab. It follows from sizes and strides alone, so it is the same in every run."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from outsize.memory.ops.runs import PAGE, Runs
from outsize.memory.sizes import KIB, MIB, SMALLEST_BLOCK

# The work of starting one transfer and one slab, as the bytes that would move in that time. These shape
# the slabs and thus the rounding, so they cannot be measured.
_RUN_COST, _SLAB_COST = 256 * KIB, MIB
# One slab is moved while another is computed.
_IN_FLIGHT = 2

Box = tuple[range, ...]


class Window(NamedTuple):
    """A dimension that follows an axis at a distance: `span` gives the part that a stretch of the axis needs."""

    axis: int
    span: Callable[[range], range]


# How one dimension of an operand is cut: along an axis, by a window on an axis, or not at all.
Cut = int | Window | None


class OperandLayout(NamedTuple):
    """An operand, less its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    cuts: tuple[Cut, ...]


@dataclass(frozen=True)
class Grid:
    """The slabs of one pass.

    Attributes:
        nbytes: The most memory that the pass takes at once.
        scratch_bytes: The part of that which the kernel allocates.
    """

    sizes: tuple[int, ...]
    extents: tuple[int, ...]
    nbytes: int
    scratch_bytes: int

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


@functools.lru_cache(maxsize=2048)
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
    extents = sizes
    nbytes, work = _weigh(sizes, extents, layouts, scratch)
    while nbytes > slab_bytes:
        options = []
        for axis, (size, grain) in enumerate(zip(sizes, grains, strict=True)):
            if extents[axis] > grain:
                trial = (*extents[:axis], _shorter(size, extents[axis], grain), *extents[axis + 1 :])
                trial_bytes, trial_work = _weigh(sizes, trial, layouts, scratch)
                if trial_bytes < nbytes:
                    price = (trial_work - work) / math.log(nbytes / trial_bytes)
                    options.append((price, axis, trial, trial_bytes, trial_work))
        if not options:
            break
        _, _, extents, nbytes, work = min(options)
    return Grid(sizes, extents, nbytes, nbytes - _weigh(sizes, extents, layouts, 0)[0])


def _shorter(size: int, extent: int, grain: int) -> int:
    """About two thirds of `extent`, evened out so that the last slab is no sliver."""
    count = math.ceil(size / max(extent * 2 // 3 // grain * grain, grain))
    return math.ceil(size / count / grain) * grain


def _weigh(
    sizes: tuple[int, ...], extents: tuple[int, ...], layouts: tuple[OperandLayout, ...], scratch: float
) -> tuple[int, int]:
    """The memory of one slab, and the work of all of them."""
    nbytes, work = 0, _SLAB_COST
    for layout in layouts:
        shape = [_longest(cut, whole, sizes, extents) for cut, whole in zip(layout.cuts, layout.shape, strict=True)]
        runs = Runs(shape, layout.strides, layout.itemsize)
        computed_bytes = math.prod(shape) * max(layout.itemsize, 4)  # Narrow types are widened to compute.
        nbytes += _IN_FLIGHT * runs.staged_bytes + int(scratch * computed_bytes)
        work += runs.count * runs.length
        if math.prod(layout.shape) * layout.itemsize >= SMALLEST_BLOCK:
            nbytes += _IN_FLIGHT * 4 * PAGE
            work += runs.count * _RUN_COST
    return nbytes, work * math.prod(sizes) // math.prod(extents)


def _longest(cut: Cut, whole: int, sizes: tuple[int, ...], extents: tuple[int, ...]) -> int:
    if isinstance(cut, Window):
        return _longest_span(cut.span, sizes[cut.axis], extents[cut.axis])
    return whole if cut is None else extents[cut]


@functools.lru_cache(maxsize=256)
def _longest_span(span: Callable[[range], range], size: int, extent: int) -> int:
    return max(1, *(len(span(stretch)) for stretch in _stretches(size, extent)))


def _stretches(size: int, extent: int) -> list[range]:
    return [range(start, min(start + extent, size)) for start in range(0, size, extent)]
