"""Trees of tensors: nested lists, tuples and dicts, and whatever a library has registered with torch's pytree."""

from collections.abc import Callable
from types import UnionType
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.private import pytree

_SCALARS = frozenset({int, float, bool, str, type(None)})


def map_leaves(convert: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The tree with its leaves converted. Containers are rebuilt as the kinds that they were."""
    return pytree.tree_map(convert, tree, is_leaf=is_leaf)


def map_only(kind: type | UnionType, convert: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with each value of that kind converted, even if the kind is a named tuple."""
    if isinstance(tree, kind):
        return convert(tree)
    # An operation's arguments are of these kinds, and a pytree takes several times as long.
    if type(tree) in _SCALARS:
        return tree
    if type(tree) in (list, tuple):
        return type(tree)([map_only(kind, convert, each) for each in tree])
    if type(tree) is dict:
        return {name: map_only(kind, convert, each) for name, each in tree.items()}
    return map_leaves(
        lambda leaf: convert(leaf) if isinstance(leaf, kind) else leaf, tree, lambda node: isinstance(node, kind)
    )


def leaves(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def moved(batch: Any, device: torch.device | None) -> Any:
    """The batch on a device. Whatever has a `to` is moved by it: packed sequences, a tokenizer's output, graphs."""
    if device is None:
        return batch

    def can_move(value: Any) -> bool:
        return callable(getattr(value, "to", None))

    def move(leaf: Any) -> Any:
        if type(leaf) is Tensor and leaf.is_cpu and leaf.is_pinned():
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if can_move(leaf) else leaf

    return map_leaves(move, batch, is_leaf=can_move)
