"""Plain data: numbers, text, tensors and arrays, and Python's containers of those."""

import copy
import hashlib
import zlib
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.runtime import private
from outsize.weights import safetensors_file

SCALARS = frozenset({int, float, bool, str, type(None)})
CONTAINERS = (dict, list, tuple, set, deque)
# The value of an attribute that does not exist, and the start of a digest that stands for a value with no copy.
ABSENT, _DIGEST = "\0absent", "\0digest "
_NEW_CONTAINERS = (*CONTAINERS, Counter, torch.Size)
_DEEPEST, _LARGEST_COPIED, _ELEMENTS_AT_ONCE = 16, 2**16, 2**18


def is_data(value: Any, besides: Container[int], *, is_new: bool = False, depth: int = 0) -> bool:
    """Whether a checkpoint can hold it.

    Args:
        besides: The `id`s of objects that do not count as data.
        is_new: It has to be made from nothing, so its containers cannot be of a subclass.
    """
    if type(value) in SCALARS:
        return True
    if id(value) in besides:
        return False
    if isinstance(value, Tensor):
        has_values = not nn.parameter.is_lazy(value) and not value.is_meta and private.is_ordinary(value)
        return has_values and safetensors_file.is_storable(value)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.itemsize <= 8
    if not isinstance(value, CONTAINERS) or depth > _DEEPEST or computes_its_items(value):
        return False
    if type(value) not in _NEW_CONTAINERS and (is_new or depth or isinstance(value, tuple)):
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else list(value)
    if isinstance(value, dict | set) and any(isinstance(key, Tensor) for key in value):
        return False
    return _are_scalars(items) or all(is_data(each, besides, depth=depth + 1) for each in items)


def computes_its_items(value: Any) -> bool:
    """Whether it is a dict that makes its values as they are read, such as a registry that imports or builds them."""
    own = [kind for kind in type(value).__mro__ if kind.__module__ not in ("builtins", "collections")]
    return isinstance(value, dict) and any("__getitem__" in vars(kind) for kind in own)


def parts_in(value: Any) -> Iterator[Any]:
    """It and the containers, tensors and arrays inside."""
    if isinstance(value, (*CONTAINERS, Tensor, np.ndarray)):
        yield value
    if isinstance(value, CONTAINERS) and not _are_scalars(items := _items(value)):
        for each in items:
            yield from parts_in(each)


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in parts_in(value) if isinstance(each, Tensor)]


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """With new containers, and other tensors and arrays."""
    if isinstance(value, dict):
        items = {key: mapped(convert, each) for key, each in list(value.items())}
        return Counter(items) if isinstance(value, Counter) else items
    if not isinstance(value, CONTAINERS):
        return convert(value) if isinstance(value, Tensor | np.ndarray) else value
    inner = list(value) if _are_scalars(value) else [mapped(convert, each) for each in list(value)]
    if isinstance(value, deque):
        return deque(inner, value.maxlen)
    return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(inner)


def is_small(array: Any) -> bool:
    return (array.numel() if isinstance(array, Tensor) else array.size) <= _LARGEST_COPIED


def copied(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()


def remembered(value: Any) -> Any:
    """A copy, with digests in place of parameters and of large arrays."""
    return mapped(lambda a: copied(a) if is_small(a) and not isinstance(a, nn.Parameter) else digest(a), value)


def placeholder(text: str) -> str:
    """What stands for a value that is not data."""
    return _DIGEST + text


def digest(value: Any) -> str:
    """The same for a value and for what is `remembered` of it."""
    if _is_digest(value):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return f"{_DIGEST}{tuple(value.shape)} {value.dtype} {_checksum(value):08x}"
    if isinstance(value, dict):
        text = ascii([(key, each if type(each) is int else digest(each)) for key, each in list(value.items())])
    elif isinstance(value, set):
        text = ascii(sorted(map(ascii, value)))
    elif isinstance(value, CONTAINERS):
        text = ascii(list(value) if _are_scalars(value) else list(map(digest, list(value))))
    else:
        text = ascii(value)
    return _DIGEST + hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def merged(before: Any, after: Any, current: Any) -> Any:
    """`current`, with what has changed from `before` to `after`. So an edited entry of a dict or a list stays."""
    trees = before, after, current
    if _is_digest(after):
        return current
    if all(isinstance(each, dict) for each in trees):
        keys = [*after, *(key for key in current if key not in after and key not in before)]
        items = {key: merged(*(each.get(key, ABSENT) for each in trees)) for key in keys}
        items = {key: each for key, each in items.items() if not is_absent(each)}
        return Counter(items) if isinstance(after, Counter) else items
    if all(isinstance(each, list | tuple) for each in trees) and len(before) == len(after) == len(current):
        return (tuple if isinstance(after, tuple) else list)(map(merged, *trees))
    return current if digest(before) == digest(after) and not is_absent(current) else after


def filled(current: Any, new: Any, place: Callable[[Any, Any], Any], *, in_place: bool) -> Any:
    """`new`, in containers of the types that `current` has.

    Args:
        place: Gives the tensor or the array to use, from the one that is there and the new one.
        in_place: Change the container itself, since the user's code may know it by another name too.
    """
    if new is current:
        return current
    if isinstance(new, Tensor | np.ndarray):
        return place(current, new)
    if not isinstance(new, CONTAINERS):
        return new
    is_like = isinstance(current, next(kind for kind in CONTAINERS if isinstance(new, kind)))
    if isinstance(new, dict):
        old = current if is_like else {}
        items: Any = {key: filled(old.get(key), each, place, in_place=in_place) for key, each in new.items()}
    else:
        olds = list(current) if is_like and len(current) == len(new) else [None] * len(new)
        items = [filled(old, each, place, in_place=in_place) for old, each in zip(olds, new, strict=True)]
    if isinstance(new, tuple):
        return tuple(items)
    can_be_kept = is_like and (in_place or type(current) not in _NEW_CONTAINERS)
    return refill(current if can_be_kept else copy.copy(new), items)


def refill(container: Any, items: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, each in items.items():  # A Counter's `update` would add.
            container[key] = each
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container


def is_absent(value: Any) -> bool:
    return isinstance(value, str) and value == ABSENT


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_DIGEST)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _are_scalars(items: Any) -> bool:
    return set(map(type, items)) <= SCALARS


def _checksum(array: Any) -> int:
    """Of the contents, since a write through `.data` or NumPy leaves a tensor's version as it was."""
    found = 0
    for piece in pieces_of(array, _ELEMENTS_AT_ONCE):
        if isinstance(piece, Tensor):
            dense = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            found = zlib.crc32(safetensors_file.bytes_of(dense), found)
        else:
            found = zlib.crc32(piece.tobytes(), found)
    return found


def pieces_of(array: Any, most: int) -> Iterator[Any]:
    """Slices of at most so many elements, in the order of the indices, whatever the strides."""
    array, size = array.detach() if isinstance(array, Tensor) else array, int(np.prod(array.shape))
    if size <= most:
        yield from [array] * bool(size)
    elif rows := most * len(array) // size:
        yield from (array[at : at + rows] for at in range(0, len(array), rows))
    else:
        for at in range(len(array)):
            yield from pieces_of(array[at], most)
