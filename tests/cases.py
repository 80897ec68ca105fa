"""Hypothesis strategies for tensors."""

import torch
from hypothesis import strategies as st

seeds = st.integers(0, 2**16)


def shapes(least_rank=1, most_rank=4, least=1, most=9):
    return st.lists(st.integers(least, most), min_size=least_rank, max_size=most_rank)


@st.composite
def tensors(draw, shape, *, grad=True, layouts=("contiguous", "channels last", "permuted", "sliced")):
    generator = torch.Generator().manual_seed(draw(seeds))
    layout, order = draw(st.sampled_from(layouts)), list(range(len(shape)))
    if layout == "channels last" and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif layout == "permuted":
        order = draw(st.permutations(order))
    step = 2 if layout == "sliced" and shape else 1
    stored = torch.randn([shape[dim] * step for dim in order], generator=generator)
    tensor = stored[(slice(None, None, step),) * len(shape)].permute([order.index(dim) for dim in range(len(shape))])
    return tensor.requires_grad_(grad)


def images(shape, **options):
    return tensors(shape, layouts=("contiguous", "channels last", "sliced"), **options)


def per_dim(rank, least, most):
    return st.tuples(*[st.integers(least, most)] * rank)
