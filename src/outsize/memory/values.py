"""The contents of a storage between two writes, and how to compute them if the storage has no memory.

A value is *missing* in two ways. A dropped one was computed once, and running its recipe gives the same bits again.
A deferred one never was: whoever needs a slab of it pulls that through its producers.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.ops.calls import Operator
from outsize.memory.ops.geometry import Geometry
from outsize.memory.ops.settings import Settings

# The storage's Python object keeps its value alive, and torch keeps that object as long as the storage.
# The holds on its sources are kept there too, so that they end with it.
_ATTRIBUTE, _HOLDS = "_outsize_value", "_outsize_holds"


@dataclass(frozen=True, eq=False)
class Source:
    """An argument as it was at the call: a view of a value, or of a copy."""

    geometry: Geometry
    value: "Value | None" = None
    copy: UntypedStorage | None = None

    def storage(self) -> UntypedStorage:
        """While it is held."""
        storage = self.value.storage() if self.value else self.copy
        assert storage is not None
        return storage


class Recipe(NamedTuple):
    """The call that gave a value. Each tensor among its arguments is a `Source`.

    Attributes:
        result_index: Which of the call's tensors the value is.
        slab_bytes: Set if it was tiled.
        random_state: That of its generator before the call, if it draws.
        settings: Torch's own at the call.
    """

    op: Operator
    arguments: dict[str, Any]
    result_index: int
    slab_bytes: int | None
    seconds: Callable[[], float]
    random_state: Tensor | None
    settings: Settings


@dataclass(eq=False)
class Hold:
    """Keeps a value's storage alive for the missing values that are computed from it, which own this object."""

    storage: UntypedStorage
    users: "weakref.WeakSet[Value]" = field(default_factory=weakref.WeakSet)


def _nothing() -> None:
    return None


@dataclass(eq=False)
class Value:
    """What a storage holds between two writes.

    Attributes:
        era: Values of an earlier one may have been overwritten unseen.
        storage: Gives the storage that has these contents or stands for them, if there is one.
        sources: Those of the recipe or of the deferral.
        deferral: A `Deferral`, if it is deferred.
        is_internal: No tensor of the user's is on its storage.
        locks: How many computations need it now. Meanwhile it is not dropped.
        step: How many backward passes had begun when it was made.
        history: The policy's note of its last use, while it is missing.
    """

    nbytes: int
    device: torch.device
    era: int
    storage: Callable[[], UntypedStorage | None] = _nothing
    hold: Callable[[], Hold | None] = _nothing
    sources: list[Source] = field(default_factory=list)
    recipe: Recipe | None = None
    deferral: Any = None
    is_internal: bool = False
    locks: int = 0
    step: int = 0
    history: Any = None

    @property
    def is_missing(self) -> bool:
        return (storage := self.storage()) is not None and _HOLDS in vars(storage)

    def inputs(self) -> Iterator["Value"]:
        return (source.value for source in self.sources if source.value)

    def stored_inputs(self) -> list["Value"]:
        """Those that have to be present to compute it. Deferred ones are pulled, so theirs count instead."""
        found, stack = dict[Value, None](), [self]
        while stack:
            fresh = [each for each in stack.pop().inputs() if each not in found]
            found.update(dict.fromkeys(fresh))
            stack += [each for each in fresh if each.deferral]
        return [each for each in found if not each.deferral]

    def attach(self, storage: UntypedStorage) -> None:
        vars(storage)[_ATTRIBUTE], self.storage = self, weakref.ref(storage)
        if hold := self.hold():
            hold.storage = storage

    def detach(self) -> None:
        if (storage := self.storage()) is not None and value_of(storage) is self:
            del vars(storage)[_ATTRIBUTE]
        self.storage = _nothing

    def forget_recipe(self) -> None:
        """It is present, and will not be dropped."""
        self.recipe, self.sources = None, []


def value_of(storage: UntypedStorage) -> Value | None:
    return vars(storage).get(_ATTRIBUTE)


def missing_value(storage: UntypedStorage) -> Value | None:
    return value_of(storage) if _HOLDS in vars(storage) else None


def set_holds(storage: UntypedStorage, holds: list[Hold] | None) -> None:
    """With a list, the storage's value is missing."""
    if holds is None:
        vars(storage).pop(_HOLDS, None)
    else:
        vars(storage)[_HOLDS] = holds


def deferred_value(storage: UntypedStorage) -> Value | None:
    return value if (value := value_of(storage)) and value.deferral else None
