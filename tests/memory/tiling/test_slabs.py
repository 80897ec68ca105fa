import math

import torch
from cases import shapes
from hypothesis import given
from hypothesis import strategies as st

from outsize.memory.sizes import MIB
from outsize.memory.tiling.slabs import OperandLayout, Window, choose_grid
from outsize.memory.tiling.windows import Slide


def layout(shape, cuts=None, memory_format=torch.contiguous_format):
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return OperandLayout(tuple(shape), strides, 4, tuple(cuts or range(len(shape))))


@given(shapes(1, 4, most=300), st.sampled_from([MIB, 16 * MIB]))
def test_slabs_fit_and_cover_every_element_once(shape, slab_bytes):
    grid = choose_grid(tuple(shape), (1,) * len(shape), (layout(shape),), 1.0, slab_bytes)
    assert 3 * 4 * math.prod(grid.extents) <= grid.nbytes <= slab_bytes
    boxes = list(grid)
    assert len(set(boxes)) == len(boxes)
    assert sum(math.prod(map(len, box)) for box in boxes) == math.prod(shape)


def test_cuts_follow_the_layout_so_that_runs_stay_long():
    shape = (1, 64, 2000, 2000)
    first = choose_grid(shape, (1,) * 4, (layout(shape),), 0.0, 8 * MIB)
    last = choose_grid(shape, (1,) * 4, (layout(shape, memory_format=torch.channels_last),), 0.0, 8 * MIB)
    assert (first.extents[1], first.extents[3]) == (1, 2000)
    assert (last.extents[1], last.extents[3]) == (64, 2000)


def test_an_image_whose_one_row_is_too_large_is_cut_both_ways():
    shape = (16, 1000, 400_000)
    halos = [Window(axis, Slide(size, size, 3, 1, 1, 1).seen_by) for axis, size in enumerate(shape[1:])]
    grid = choose_grid(shape[1:], (1, 1), (layout(shape, [None, *halos]), layout(shape, [None, 0, 1])), 1.0, 32 * MIB)
    assert grid.nbytes <= 32 * MIB
    assert all(extent < size for extent, size in zip(grid.extents, shape[1:], strict=True))
    assert grid.nbytes > 16 * MIB  # And no further than it has to be.
