"""A sample as a tree of dicts, lists and tuples, with arrays and plain values as its leaves.

Worker processes use this module. It does without torch's pytree, since torch would cost each of them 200 MiB.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
# What Python takes for an array's or a tensor's own object, and for a number.
_OBJECT_BYTES, _NUMBER_BYTES = 512, 40


def map_leaves(convert: Callable[[Any], Any], sample: Any) -> Any:
    """Numbers and text are left as they are."""
    if (kind := type(sample)) in _IMMUTABLE:
        return sample
    if kind is dict:
        return {key: map_leaves(convert, value) for key, value in sample.items()}
    if kind is list or kind is tuple:
        return kind([map_leaves(convert, value) for value in sample])
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return kind(*(map_leaves(convert, value) for value in sample))
    return convert(sample)


def leaves(sample: Any) -> Iterator[Any]:
    if isinstance(sample, Mapping | list | tuple):
        for value in sample.values() if isinstance(sample, Mapping) else sample:
            yield from leaves(value)
    else:
        yield sample


def input_of(sample: Any) -> Any:
    """A dict with no `input` is all input."""
    if isinstance(sample, Mapping):
        return sample.get("input", sample)
    return sample[0] if isinstance(sample, list | tuple) and not isinstance(sample[0], int | float) else sample


def target_of(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return sample.get("target")
    return sample[1] if input_of(sample) is not sample and len(sample) > 1 else None


def with_input(sample: Any, input: Any) -> Any:
    if input_of(sample) is sample:
        return input
    return {**sample, "input": input} if isinstance(sample, Mapping) else _with_item(sample, 0, input)


def with_target(sample: Any, target: Any) -> Any:
    """For a sample that has one."""
    return {**sample, "target": target} if isinstance(sample, Mapping) else _with_item(sample, 1, target)


def _with_item(sample: Any, at: int, item: Any) -> Any:
    items = [*sample[:at], item, *sample[at + 1 :]]
    return type(sample)(*items) if hasattr(sample, "_fields") else type(sample)(items)


def has_rows(leaf: Any) -> bool:
    """Whether it is a tensor or an array with a first dimension. Workers do not import torch to tell."""
    return hasattr(leaf, "__dlpack__") and getattr(leaf, "ndim", 0) > 0


def rows_of(batch: Any) -> int:
    return next((len(leaf) for leaf in leaves(batch) if has_rows(leaf)), 1)


def copied(sample: Any) -> Any:
    """A copy that a transform may change."""
    return map_leaves(_copy, sample)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.array(leaf, order="A")  # The layout that it would have in a worker process.
    return leaf.clone() if hasattr(leaf, "clone") else copy.deepcopy(leaf)


def size_of(sample: Any) -> int:
    """About the memory that it takes."""
    return sum(map(_size, leaves(sample)))


def _size(leaf: Any) -> int:
    if isinstance(leaf, str | bytes):
        return len(leaf) + _NUMBER_BYTES
    if type(leaf) in _IMMUTABLE:
        return _NUMBER_BYTES
    if hasattr(leaf, "getbands"):  # An image of Pillow's.
        return 4 * leaf.width * leaf.height
    try:
        return int(leaf.nbytes) + _OBJECT_BYTES
    except (AttributeError, RuntimeError):  # A sparse tensor, or an object such as a graph.
        inside = leaves(getattr(leaf, "__dict__", {}))
        return _OBJECT_BYTES + sum(each.nbytes for each in inside if _is_dense(each))


def _is_dense(leaf: Any) -> bool:
    return hasattr(type(leaf), "nbytes") and not getattr(leaf, "is_sparse", False)
