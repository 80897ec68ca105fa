"""A strided view as a few long runs of bytes, which is what a disk or a bus moves fast."""

import math
import mmap
from collections.abc import Iterator, Sequence
from itertools import product

PAGE = mmap.PAGESIZE


class Runs:
    """The runs that cover a view, and their places in a staging buffer.

    Direct I/O moves whole pages between page-aligned addresses. So the buffer keeps each run at the
    same offset within a page as in the storage, and the staged view gets padded strides to match.
    Dimensions can be merged in the staged view exactly where they can in the original. So a kernel
    takes the same path through both, and a result never depends on what happened to be evicted.

    Attributes:
        length: The bytes in one run.
        count: The number of runs.
        has_gaps: A run also covers bytes that are not the view's.
        staged_strides: The view's strides in the buffer, in elements.
        staged_bytes: The distance in the buffer from the view's first byte to past its last.
    """

    def __init__(self, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
        dims = sorted((d for d, size in enumerate(shape) if size > 1 and strides[d]), key=strides.__getitem__)
        # Runs that could share a page become one, or writing one would undo its neighbour.
        inner, self.length, extent = 0, itemsize, itemsize
        for position, dim in enumerate(dims, 1):
            gap = strides[dim] * itemsize - extent
            extent += (shape[dim] - 1) * strides[dim] * itemsize
            if gap < 2 * PAGE:
                inner, self.length = position, extent
        self.has_gaps = not _is_packed([(shape[dim], strides[dim]) for dim in dims[:inner]])
        self.count = math.prod(shape[dim] for dim in dims[inner:])

        self.staged_strides, self.staged_bytes = list(strides), self.length
        self._steps: list[tuple[int, int, int]] = []
        for dim in dims[inner:]:
            step, least = strides[dim] * itemsize, self.staged_bytes + PAGE
            if self._steps:
                size, inner_step, inner_staged_step = self._steps[0]
                least = size * inner_staged_step + (0 if step == size * inner_step else PAGE)
            staged_step = least + (step - least) % PAGE
            self.staged_strides[dim] = staged_step // itemsize
            self.staged_bytes += (shape[dim] - 1) * staged_step
            self._steps.insert(0, (shape[dim], step, staged_step))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each run's distance from the view's first byte: in the storage, and in the buffer."""
        offsets = ([(i * step, i * staged) for i in range(size)] for size, step, staged in self._steps)
        for parts in product(*offsets):
            yield sum(part[0] for part in parts), sum(part[1] for part in parts)


def _is_packed(sizes_and_strides: list[tuple[int, int]]) -> bool:
    expected = 1
    for size, stride in sizes_and_strides:
        if stride != expected:
            return False
        expected *= size
    return True
