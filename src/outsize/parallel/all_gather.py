"""Gathering the model's outputs and the targets, so that each process takes the loss of the whole batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outsize.parallel.comm.communicator import Communicator
from outsize.runtime import trees

_KERAS_MASK = "_keras_mask"


class NotConcatenable(Exception):
    """This batch's parts have shapes that do not go together. Every process raises it."""


def leaves_with_masks(tree: Any) -> list[Any]:
    """Keras hangs a mask on a tensor."""
    leaves = trees.leaves(tree)
    return leaves + [getattr(each, _KERAS_MASK, None) for each in leaves]


def all_gather(
    tree: Any, dims: Sequence[int | None], group: Communicator, samples: int, places: Sequence[int] | None
) -> Any:
    """The tree of the whole batch. The gradient flows to this process's own rows alone.

    It is multiplied there by the number of processes. So with each loss divided by that, weights that the loss itself
    reads get their gradient once too.

    Args:
        dims: For each of `leaves_with_masks`, the dimension of the samples, or `None` if it is the same everywhere.
        samples: With none, the tree is a stand-in's.
        places: Of this process's samples in the batch, unless the parts follow each other.
    """
    leaves = leaves_with_masks(tree)
    own = [list(each.shape) if isinstance(each, Tensor) else None for each in leaves]
    parts = group.gather([own, samples, places], "gathering outputs")
    if any(_other_sizes(shapes, dims) != _other_sizes(parts[0][0], dims) for shapes, _, _ in parts):
        raise NotConcatenable
    if _other_sizes(own, dims) is None:
        raise NotConcatenable
    order = None if places is None else torch.tensor([at for *_, each in parts for at in each], device="cpu").argsort()
    for at, dim in enumerate(dims):
        if dim is not None:
            lengths = [shapes[at][dim] if rows else 0 for shapes, rows, _ in parts]
            whole = _concatenated(leaves[at], dim, lengths, group)
            is_by_rows = order is not None and len(order) == whole.shape[dim]
            leaves[at] = whole.index_select(dim, order.to(whole.device)) if order is not None and is_by_rows else whole
    values, masks = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
    for value, mask in zip(values, masks, strict=True):
        if mask is not None:
            setattr(value, _KERAS_MASK, mask)
    remaining = iter(values)
    return trees.map_leaves(lambda _: next(remaining), tree)


def _other_sizes(shapes: list[Any], dims: Sequence[int | None]) -> list[Any] | None:
    if len(shapes) != len(dims) or any(len(s or ()) <= d for s, d in zip(shapes, dims, strict=True) if d is not None):
        return None
    return [shape if dim is None else shape[:dim] + shape[dim + 1 :] for shape, dim in zip(shapes, dims, strict=True)]


def _concatenated(own: Tensor, dim: int, lengths: list[int], group: Communicator) -> Tensor:
    own = own.as_subclass(Tensor).narrow(dim, 0, lengths[group.rank])
    if own.requires_grad:
        own.register_hook(lambda gradient: None if gradient is None else gradient * group.size)
    pieces = []
    for rank, length in enumerate(lengths):
        pieces.append(own if rank == group.rank else own.new_empty(*own.shape[:dim], length, *own.shape[dim + 1 :]))
        group.broadcast(pieces[-1:], rank)
    return torch.cat(pieces, dim)
