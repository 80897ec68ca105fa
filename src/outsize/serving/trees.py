"""A model's inputs and outputs: a tensor, or lists and dicts of them, each with a row for each sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import as_tensor


def map_tensors(convert: Callable[[Tensor], Any], tree: Any) -> Any:
    """Arrays and numbers count as tensors. A library's own kind of dict becomes a plain one."""
    if isinstance(tree, Mapping):
        return {key: map_tensors(convert, each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(convert, each) for each in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items) if isinstance(tree, tuple) else items
    leaf = torch.as_tensor(tree) if isinstance(tree, int | float | np.number | np.bool_) else as_tensor(tree)
    return convert(leaf) if isinstance(leaf, Tensor) else leaf


def as_tensors(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor, tree)


def named(tree: Any, name: str) -> dict[str, Tensor]:
    """Its tensors, in order. One that is alone has that name, and those in a dict have their keys."""

    def walk(node: Any, path: str) -> dict[str, Tensor]:
        if isinstance(node, Mapping):
            parts = [walk(each, f"{path}.{key}" if path else str(key)) for key, each in node.items()]
        elif isinstance(node, list | tuple):
            parts = [walk(each, f"{path or name}_{at}") for at, each in enumerate(node)]
        else:
            return {path or name: node} if isinstance(node, Tensor) else {}
        return {key: tensor for part in parts for key, tensor in part.items()}

    return walk(tree, "")


def tensors_of(tree: Any) -> list[Tensor]:
    return list(named(tree, "").values())


def rebuilt(tree: Any, tensors: Sequence[Any]) -> Any:
    others = iter(tensors)
    return map_tensors(lambda _: next(others), tree)


def row_count(tree: Any) -> int:
    return len(tensors_of(tree)[0])


def rows(tree: Any, which: Any) -> Any:
    return map_tensors(lambda tensor: tensor[which], tree)


def sample_shapes(tree: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape[1:], each.dtype) for each in tensors_of(tree)]


def joined(trees: Sequence[Any]) -> Any:
    if len(trees) == 1:
        return trees[0]
    return rebuilt(trees[0], [torch.cat(column) for column in zip(*map(tensors_of, trees), strict=True)])
