"""Which attributes training has changed, and giving their values to another copy of the job."""

import enum
import random
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from outsize.runtime import private
from outsize.training.attributes import values
from outsize.training.attributes.holders import FunctionHolder, ItemsHolder, holder_for
from outsize.training.attributes.values import ABSENT, SCALARS, digest, is_absent, mapped, merged, remembered
from outsize.training.attributes.walk import Address, Walk, is_used_up_by_reading, walk
from outsize.training.identity import listed
from outsize.training.learner import Learner
from outsize.weights import state_tree

# A `Learner` saves these.
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Change(NamedTuple):
    """An attribute that training has changed, as a checkpoint has it.

    Attributes:
        first: What is `remembered` of its value before step 1.
        in_place: It is the same container or array as then.
        tensors: For each in `value`: whether it is the same as then, is on a GPU, and requires gradients.
    """

    way: str
    key: Any
    first: Any
    value: Any
    in_place: bool
    tensors: list[list[bool]]

    @property
    def address(self) -> Address:
        return Address(self.way, self.key)


class Attributes:
    """The attributes and variables of a job's model and code, compared with what they were when this was made.

    Of the data's code, only numbers are followed, and they are never restored: the loader runs ahead of the training.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self._strategy, self._start = learner, learner.strategy, _walk(learner)
        self._trained = set(map(id, learner.parameters))
        found = self._data_in(self._start)
        self._parts = {id(each): each for value in found.values() for each in values.parts_in(value)}
        self._first = {address: remembered(value) for address, value in found.items()}
        self._signs = {address: _sign(value) for address, value in self._others_in(self._start).items()}
        self._restored: set[Address] = set()

    def changes(self, *, for_the_caller: bool = False) -> list[Change]:
        """Their tensors are not copies.

        Args:
            for_the_caller: They are not for a checkpoint, which has the trained tensors outside the model anyway.
        """
        now = _walk(self._learner, self._start)
        data, found = self._data_in(now), []
        for address in data | self._first:
            value = data.get(address, ABSENT)
            is_elsewhere = address.is_in_the_data if for_the_caller else id(value) in self._trained
            is_gone = address.way not in now.holders or (address in now.others and address not in data)
            if is_elsewhere or is_gone or not self._can_be_restored(address, value):
                continue
            tensors, in_place = values.tensors_in(value), id(value) in self._parts
            if tensors and (self._strategy.is_split or not all(map(private.is_ordinary, tensors))):
                value = mapped(self._strategy.with_values, value)
            if not all(map(self._strategy.holds, tensors)):
                continue
            first = self._first.get(address, values.placeholder("") if address in self._signs else ABSENT)
            if address in self._restored or digest(first) != digest(value):
                flags = [[id(t) in self._parts, not t.is_cpu, t.is_leaf and t.requires_grad] for t in tensors]
                found.append(Change(*address, first, value, in_place, flags))
        return found

    def as_they_are(self) -> Callable[[list[Change]], list[Change]]:
        """Gives a function that takes later changes back to the present."""
        kept = {each.address: each._replace(value=mapped(values.copied, each.value)) for each in self.changes()}

        def taken_back(later: list[Change]) -> list[Change]:
            new = [each for each in later if each.address not in kept]
            return [*kept.values(), *(each._replace(value=each.first, tensors=[]) for each in new)]

        return taken_back

    def unsaved(self) -> str | None:
        """A note that names those that have changed and are not data, if there are any."""
        now, found = _walk(self._learner, self._start), {}
        for address, value in self._others_in(now).items():
            if is_used_up_by_reading(value) or _sign(value) != self._signs.get(address, _sign(None)):
                found[address] = value
        for address, value in self._data_in(now).items():
            if address.way in self._start.holders and not self._can_be_restored(address, value):
                found[address] = value
        (encoder := state_tree.Encoder()).encode(self._learner.optimizer.state_dict(), "/the optimizer's ")
        names = [f"{address} ({type(value).__name__})" for address, value in found.items()] + encoder.left_out
        if not names:
            return None
        return (
            f"A checkpoint cannot hold {', '.join(listed(names))}, so a resumed run has that as it was built. "
            "Keep what changes in training as numbers, tensors, lists or dicts."
        )

    def restore(self, changes: Iterable[Change], gpu: torch.device | None) -> list[Address]:
        """Gives those for which this job has no place."""
        changes = list(changes)
        for change in changes:
            if change.way in self._start.holders:
                first = self._first.get(change.address, ABSENT)
                self._first[change.address] = merged(change.value, change.first, first)
                self._restored.add(change.address)
        return apply(
            self._start, [each for each in changes if not each.address.is_in_the_data], gpu, self._strategy.holds
        )

    def rewind(self) -> None:
        """Give objects their first values again. What functions have added to their variables, such as a log, stays."""
        holders = self._start.holders
        changes = [each for each in self.changes() if not isinstance(holders[each.way], FunctionHolder)]
        apply(self._start, undoing(each for each in changes if not each.address.is_in_the_data), self._learner.gpu)

    def _can_be_restored(self, address: Address, value: Any) -> bool:
        if (holder := self._start.holders.get(address.way)) is None:
            return False
        before = self._start.data.get(address, self._start.others.get(address, ABSENT))
        if isinstance(holder, ItemsHolder) and (is_absent(before) or is_absent(value)):
            return isinstance(holder.thing, dict) and not str(address.key).startswith("#")
        return type(value) is type(before) or values.is_data(value, (), is_new=True)

    def _data_in(self, found: Walk) -> dict[Address, Any]:
        kept = {a: v for a, v in found.data.items() if not a.is_in_the_data or type(v) in SCALARS}
        members = {a: v for a, v in found.others.items() if isinstance(v, enum.Enum)}
        return kept | {a: v.name for a, v in members.items() if type(v) is type(self._start.others.get(a))}

    def _others_in(self, found: Walk) -> dict[Address, Any]:
        data = self._data_in(found)
        own = {a: v for a, v in found.others.items() if a.way in self._start.holders and not a.is_in_the_data}
        return {a: v for a, v in own.items() if a not in data}


def _walk(learner: Learner, earlier: Walk | None = None) -> Walk:
    return walk(learner.job, learner.model, earlier, optimizer=learner.optimizer, scheduler=learner.scheduler)


def apply(
    found: Walk, changes: Iterable[Change], gpu: torch.device | None, holds: Callable[[Tensor], bool] = lambda _: True
) -> list[Address]:
    """Give a job's objects those values. Gives the addresses for which they have no place."""
    homeless = []
    for change in changes:
        if (holder := found.holders.get(change.way)) is None:
            homeless.append(change.address)
            continue
        current = holder.read().get(change.key, ABSENT)
        if isinstance(current, enum.Enum) and isinstance(change.value, str):
            value = type(current).__members__.get(change.value, current)
        else:
            flags = dict(zip(map(id, values.tensors_in(change.value)), change.tensors, strict=False))
            place = _Placing(flags, change.in_place, gpu, holds)
            value = values.filled(current, merged(change.first, change.value, current), place, in_place=change.in_place)
        if not (is_absent(value) and is_absent(current)):
            holder.put(change.key, value)
    return homeless


def undoing(changes: Iterable[Change]) -> list[Change]:
    """The changes that lead back to the values before step 1, as far as those were remembered."""
    return [Change(c.way, c.key, c.value, mapped(values.copied, c.first), c.in_place, []) for c in changes]


@dataclass(frozen=True)
class _Placing:
    """Gives the tensor or the array to use, from the one that is there and the saved one."""

    flags: Mapping[int, list[bool]]
    arrays_in_place: bool
    gpu: torch.device | None
    holds: Callable[[Tensor], bool]

    def __call__(self, current: Any, new: Any) -> Any:
        is_like = isinstance(current, type(new)) and (current.shape, current.dtype) == (new.shape, new.dtype)
        if isinstance(new, np.ndarray):
            if not (is_like and self.arrays_in_place and current.flags.writeable):
                return new
            np.copyto(current, new)
            return current
        in_place, was_on_gpu, requires_grad = self.flags.get(id(new), (False, False, False))
        stays = is_like and (in_place or isinstance(current, nn.Parameter))
        if isinstance(current, nn.Parameter) and not is_like:
            current.data = new.to(current.device)
        elif stays and not self.holds(current):
            pass  # Another process has its values.
        elif stays and 0 not in current.stride():
            current.detach().copy_(new)
        else:
            # Of a run on the CPU, nothing tells whether a tensor that it has made belongs on a GPU. Most do.
            is_here = isinstance(current, Tensor) and not was_on_gpu
            return new.to(current.device if is_here else self.gpu or "cpu").requires_grad_(requires_grad)
        return current


def _sign(value: Any) -> Any:
    """What tells that a value which is not data has changed."""
    if value is None or (isinstance(value, Tensor) and value.layout == torch.strided):
        return None  # Only the model's own weights get here.
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, values.CONTAINERS):
        return len(value)
    if holder_for(value) or isinstance(value, _GENERATORS):
        return getattr(type(value), "cls_to_become", None) or type(value)  # A lazy layer changes its class.
    if isinstance(value, bytes | bytearray | complex | range | slice | frozenset | torch.dtype | torch.device):
        return hash(repr(value))
    own = {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
    return id(value), [each for each in list(own.values()) if type(each) in (int, bool, str)]
