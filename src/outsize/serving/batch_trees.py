"""A model's inputs and outputs: a tensor, or lists and dicts of them, each with a row for each sample."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.arrays import as_tensor
from outsize.runtime import trees


class Texts(np.ndarray[Any, Any]):
    """An array of strings or of bytes. It stands where a tensor would, and has the few methods that this takes."""

    @staticmethod
    def of(texts: Any) -> "Texts":
        return np.array(texts, object).view(Texts)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.size

    def clone(self) -> "Texts":
        return self.copy()

    def to(self, *_: Any) -> "Texts":
        return self


def with_texts(outputs: Any) -> Any:
    """A list of strings is an output, with one for each sample."""
    if isinstance(outputs, Mapping):
        return {key: with_texts(each) for key, each in outputs.items()}
    is_text = isinstance(outputs, list) and outputs and all(isinstance(each, str | bytes) for each in outputs)
    return Texts.of(outputs) if is_text else outputs


def with_lists(tree: Any) -> Any:
    """With text as a list, as a loader collates it."""
    if not any(isinstance(each, Texts) for each in tensors_of(tree)):
        return tree
    return map_tensors(lambda each: each.tolist() if isinstance(each, Texts) else each, tree)


def as_batch(input: Any) -> Any:
    """Of one sample's input. Text counts if there is nothing else, since beside numbers it is usually a name."""
    if tensors_of(batch := map_tensors(lambda each: each[None].clone(), input)):
        return batch
    if isinstance(input, Mapping):
        return {key: as_batch(each) for key, each in input.items()}
    if isinstance(input, tuple):
        return tuple(map(as_batch, input))
    text = os.fspath(input) if isinstance(input, os.PathLike) else input
    return Texts.of([text]) if isinstance(text, str | bytes) else input


def map_tensors(convert: Callable[[Tensor], Any], tree: Any) -> Any:
    """Arrays and numbers count as tensors. A library's own kind of dict becomes a plain one."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return map_tensors(convert, dict(leaf))
        leaf = torch.as_tensor(leaf) if isinstance(leaf, int | float | np.number | np.bool_) else as_tensor(leaf)
        return convert(leaf) if isinstance(leaf, Tensor | Texts) else leaf  # type: ignore[arg-type]

    return trees.map_leaves(one, tree, is_leaf=lambda node: isinstance(node, Mapping) and type(node) is not dict)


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
            return {path or name: node} if isinstance(node, Tensor | Texts) else {}  # type: ignore[dict-item]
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
    return rebuilt(trees[0], list(map(_joined, zip(*map(tensors_of, trees), strict=True))))


def _joined(column: tuple[Any, ...]) -> Any:
    return np.concatenate(column).view(Texts) if isinstance(column[0], Texts) else torch.cat(column)


def with_rows(outputs: Any, count: int, ranks: list[int]) -> list[Any]:
    """As one batch, or as batches of one if the model gives an item for each sample, as a detector does.

    Args:
        ranks: Of an earlier batch's tensors. A model that squeezes its output loses a dimension for one sample.
    """
    if not (tensors := tensors_of(outputs)):
        raise TypeError(f"The model gives no tensor, but {outputs!r:.80}.")
    if isinstance(outputs, list) and len(outputs) == count and all(isinstance(each, dict) for each in outputs):
        return [rows(each, None) for each in outputs]
    if count == 1:
        usual = ranks if len(ranks) == len(tensors) else [0] * len(tensors)
        pairs = zip(tensors, usual, strict=True)
        return [rebuilt(outputs, [t[None] if t.dim() < rank or t.shape[:1] != (1,) else t for t, rank in pairs])]
    if wrong := [name for name, each in named(outputs, "output").items() if each.shape[:1] != (count,)]:
        raise ValueError(
            f"The model's {wrong[0]!r:.60} has no row for each sample, so batches cannot be joined. Wrap it in a "
            "function that leaves it out, or use batch_size=1."
        )
    return [outputs]
