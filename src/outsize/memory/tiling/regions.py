"""Finding which elements of a dense tensor a strided view covers, as boxes that a tiling rule can compute."""

import functools
import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from outsize.memory.ops.geometry import Geometry
from outsize.memory.tiling.slabs import Box

# The links of a chain ask for the same regions, one after the other.
_REMEMBERED = 256


class Frame(NamedTuple):
    """The dimensions of a dense tensor that are longer than 1, from the outermost in memory to the innermost."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, geometry: Geometry) -> "Frame":
        dims = sorted(((t, n) for n, t in zip(geometry.shape, geometry.strides, strict=True) if n > 1), reverse=True)
        return cls(tuple(n for _, n in dims) or (1,), tuple(t for t, _ in dims) or (1,))

    def is_dense(self, numel: int) -> bool:
        return self.strides == dense_strides(self.sizes) and math.prod(self.sizes) == numel

    def coordinates(self, offset: int) -> list[int]:
        return [offset // stride % size for size, stride in zip(self.sizes, self.strides, strict=True)]


class Region(NamedTuple):
    """The elements around a view, which are kept densely in a buffer.

    A view that runs from one row into the next, as after `flatten`, merges those dimensions into a group.

    Attributes:
        groups: The frame's dimensions in each.
        spans: The range of each, counted through its dimensions.
    """

    groups: tuple[range, ...]
    spans: tuple[range, ...]

    @property
    def numel(self) -> int:
        return math.prod(map(len, self.spans))


@functools.lru_cache(_REMEMBERED)
def boxes_of(frame: Frame, region: Region) -> list[tuple[Box, int, list[int]]]:
    """Those that make up a region, each with its offset and its strides in the buffer."""
    groups, spans = region
    steps = dense_strides([len(span) for span in spans])
    pairs = list(zip(groups, steps, strict=True))
    strides = [step * frame.strides[dim] // frame.strides[dims[-1]] for dims, step in pairs for dim in dims]
    origin = sum(span.start * step for span, step in zip(spans, steps, strict=True))
    parts = (_split(span, [frame.sizes[d] for d in dims]) for dims, span in zip(groups, spans, strict=True))
    boxes = [tuple(stretch for part in chosen for stretch in part) for chosen in product(*parts)]
    return [(box, sum(each.start * t for each, t in zip(box, strides, strict=True)) - origin, strides) for box in boxes]


@functools.lru_cache(_REMEMBERED)
def locate(frame: Frame, view: Geometry) -> tuple[Region, Geometry]:
    """The region of a view that has elements, and the view on that region's buffer."""
    groups = [range(dim, dim + 1) for dim in range(len(frame.sizes))]
    while True:
        units = [frame.strides[dims[-1]] for dims in groups]
        sizes = [math.prod(frame.sizes[dims.start : dims.stop]) for dims in groups]
        starts = [view.offset // unit % size for unit, size in zip(units, sizes, strict=True)]
        ends, moves = list(starts), []
        for size, stride in zip(view.shape, view.strides, strict=True):
            group = next(at for at, unit in enumerate(units) if not stride % unit)
            moves.append((group, stride // units[group]))
            ends[group] += (size - 1) * moves[-1][1]
        if not (crossing := next((at for at in range(1, len(groups)) if ends[at] >= sizes[at]), 0)):
            break
        groups[crossing - 1 : crossing + 1] = [range(groups[crossing - 1].start, groups[crossing].stop)]
    spans = tuple(range(start, end + 1) for start, end in zip(starts, ends, strict=True))
    steps = dense_strides([len(span) for span in spans])
    strides = tuple(steps[group] * count for group, count in moves)
    return Region(tuple(groups), spans), Geometry(view.dtype, 0, view.shape, strides)


def dense_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[at + 1 :]) for at in range(len(sizes)))


def _split(span: range, sizes: Sequence[int]) -> list[Box]:
    """A range that counts through several dimensions, as boxes: a ragged start, whole rows and a ragged end."""
    if len(sizes) == 1:
        return [(span,)]
    row = math.prod(sizes[1:])
    first, last = -(-span.start // row), span.stop // row

    def within(at: int, start: int, stop: int) -> list[Box]:
        inner = range(start - at * row, stop - at * row)
        return [(range(at, at + 1), *rest) for rest in _split(inner, sizes[1:])] if inner else []

    if first > last:
        return within(last, span.start, span.stop)
    whole: list[Box] = [(range(first, last), *map(range, sizes[1:]))] if last > first else []
    return within(first - 1, span.start, first * row) + whole + within(last, last * row, span.stop)
