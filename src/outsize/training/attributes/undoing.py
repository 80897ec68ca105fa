"""Running a job's code, and then undoing all that it has changed in the job's objects."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.sizes import MIB
from outsize.runtime import private, trees
from outsize.training.attributes.holders import Holder
from outsize.training.attributes.values import ABSENT, parts_in, refill
from outsize.training.attributes.walk import Walk

# NumPy's writes cannot be seen, so its arrays are copied beforehand, the smallest first.
_BYTES_OF_ARRAYS = 16 * MIB


class Operations(private.Mode):
    """A mode that copies a tensor from outside before it is first written to, and notes what the operations do.

    Attributes:
        before: Each such tensor, with its copy.
        elements: Of all results.
        has_drawn: One of them took random numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.before: list[tuple[Tensor, Tensor]] = []
        self.elements, self.has_drawn, self._made, self._copied = 0, False, set[int](), set[Any]()

    def has_made(self, tensor: Tensor) -> bool:
        return private.is_ordinary(tensor) and private.storage_id(tensor.untyped_storage()) in self._made

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator):
            return func(*args, **kwargs or {})
        call = Call(op := describe(func), args, kwargs or {})
        self.has_drawn |= op.is_random and call.get("dropout_p") != 0
        for tensor in call.written() if not op.is_view else ():
            if private.is_ordinary(tensor) and not self.has_made(tensor):
                place = private.storage_id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape
                if (key := (*place, tensor.stride())) not in self._copied:
                    self._copied.add(key)
                    self.before.append((tensor.detach(), tensor.clone()))
        results = func(*args, **kwargs or {})
        given = {private.storage_id(each.untyped_storage()) for each in call.tensors}
        for each in trees.leaves(results):
            if isinstance(each, Tensor) and private.is_ordinary(each):
                storage = private.storage_id(each.untyped_storage())
                self.elements += each.numel() * (storage not in given)
                self._made |= {storage} - given
        return results


def tensors_of(found: Walk) -> list[Tensor]:
    """The model's weights, and the tensors among the attributes."""
    values = [*found.weights, *(each for value in found.data.values() for each in parts_in(value))]
    distinct = {id(each): each for each in values if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)}
    return [each for each in distinct.values() if private.is_ordinary(each)]


@contextmanager
def undone(found: Walk) -> Iterator[Callable[[], None]]:
    """All that a `snapshot` has, and which memory and gradient each tensor has.

    Gives a function that undoes what has changed so far.
    """
    actions = [snapshot(found)]
    for tensor in (each for each in tensors_of(found) if each.is_leaf):
        actions.append(functools.partial(_point_back, tensor, tensor.data, tensor.grad))
        tensor.grad = None
    try:
        yield (undo := functools.partial(_run_backwards, actions))
    finally:
        undo()


def snapshot(found: Walk) -> Callable[[], None]:
    """Gives a function that takes attributes, containers and small arrays back to the present."""
    parts = [each for value in found.data.values() for each in parts_in(value)]
    actions: list[Callable[[], None]] = []
    for holder in found.holders.values():
        if (containers := holder.containers()) is None:
            actions.append(functools.partial(_put_back, holder, holder.read()))
        parts += containers or []
    distinct = {id(each): each for each in parts if id(each) not in found.unseen}.values()
    actions += [functools.partial(_copy_back, each, each.copy()) for each in _arrays_of(found)[0]]
    for each in (each for each in distinct if not isinstance(each, Tensor | np.ndarray | tuple)):
        actions.append(functools.partial(_fill_back, each, dict(each) if isinstance(each, dict) else list(each)))
    return functools.partial(_run_backwards, actions)


def _run_backwards(actions: list[Callable[[], None]]) -> None:
    for action in reversed(actions):
        action()


@contextmanager
def large_arrays_locked(found: Walk) -> Iterator[None]:
    """A write to one that `undone` has no copy of raises."""
    locked = _arrays_of(found)[1]
    try:
        for array in locked:
            array.flags.writeable = False
        yield
    finally:
        for array in sorted(locked, key=lambda each: isinstance(each.base, np.ndarray)):  # A view's base comes first.
            array.flags.writeable = True


@contextmanager
def writes_undone() -> Iterator[Operations]:
    """The values of every tensor from outside the block."""
    operations = Operations()
    try:
        with operations:
            yield operations
    finally:
        with torch.no_grad():
            for tensor, values in reversed(operations.before):
                tensor.copy_(values)


def _arrays_of(found: Walk) -> tuple[list[Any], list[Any]]:
    """NumPy's that can be written to: those that there is room to copy, and the rest."""
    parts = {id(each): each for value in found.data.values() for each in parts_in(value)}.values()
    arrays = sorted((a for a in parts if isinstance(a, np.ndarray) and a.flags.writeable), key=lambda a: a.nbytes)
    count = bisect.bisect(list(itertools.accumulate(each.nbytes for each in arrays)), _BYTES_OF_ARRAYS)
    return arrays[:count], arrays[count:]


def _put_back(holder: Holder, before: dict[Any, Any]) -> None:
    now = holder.read()
    for key in before | now:
        if before.get(key, ABSENT) is not now.get(key, ABSENT):
            holder.put(key, before.get(key, ABSENT))


def _copy_back(array: Any, before: Any) -> None:
    if array.tobytes() != before.tobytes():
        np.copyto(array, before)


def _fill_back(container: Any, before: Any) -> None:
    def identities(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else list(each)))

    if identities(container) != identities(before):
        refill(container, before)


def _point_back(tensor: Tensor, memory: Tensor, gradient: Tensor | None) -> None:
    tensor.grad, tensor.data = None, memory
    tensor.grad = gradient
