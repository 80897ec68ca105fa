"""The engine's record of one storage. Views and aliases share it, so they need no care of their own."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.runtime import private


@dataclass(eq=False)
class Block:
    """A storage that is large enough to be worth moving.

    Attributes:
        borrowed: The memory is another library's (NumPy, a mapped file) and may outlive the storage.
        movable: It may be evicted. Shared and pinned memory may not.
        is_exposed: Code outside the engine has had a way to write to it, and may have kept that.
        is_watched: Since its last operation, torch notes whether anything asks for writable data.
        unread: It is a private mapping of a file, which takes memory only once it is read.
        offloaded: The tier's note of where the bytes are while they are evicted, else `None`.
        writes: How many in-place operations have changed it.
        last_use: The policy's clock when an operation last used it.
        version_source: For an activation, an empty tensor that shares its version counter.
        recipe: How to compute it again, if that is known.
        holders: The handles through which autograd keeps it for backward.
        loans: The `Loan`s of its address, during which that has to stay.
        dependents: The dropped results that are going to be computed from it.
    """

    storage: "weakref.ref[UntypedStorage]"
    identity: int
    device: torch.device
    address: int
    nbytes: int
    borrowed: bool
    movable: bool = True
    is_exposed: bool = False
    is_watched: bool = False
    unread: bool = False
    offloaded: Any = None
    writes: int = 0
    last_use: int = 0
    version_source: Tensor | None = None
    recipe: Any = None
    holders: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    loans: dict[int, Any] = field(default_factory=dict)
    dependents: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)

    def overlaps(self, other: "Block") -> bool:
        """NumPy and DLPack can put two storages on the same memory."""
        return other.address < self.address + self.nbytes and self.address < other.address + other.nbytes

    def watch(self) -> None:
        """The engine's own kernels are done with it, so whatever writes to it next is not one of them."""
        storage = self.storage()
        self.is_watched = storage is not None and private.watch_access(storage)

    def unwatch(self) -> None:
        self.is_exposed |= self.was_accessed()
        if self.is_watched and (storage := self.storage()) is not None:
            private.unwatch_access(storage)
        self.is_watched = False

    def stop_tracking(self) -> None:
        """Its writes go unseen from now on."""
        self.unwatch()
        self.recipe = self.version_source = None

    @contextmanager
    def still_watched(self) -> Iterator[None]:
        """Around giving the storage other memory, which torch counts as an access."""
        was_watched = self.is_watched
        self.unwatch()
        yield
        if was_watched:
            self.watch()

    def was_accessed(self) -> bool:
        """Whether an extension or a thread outside the budget has asked for its data, since its last operation."""
        storage = self.storage()
        return self.is_watched and storage is not None and not private.is_access_watched(storage)

    def is_private(self) -> bool:
        """Whether, as far as is known, nothing but torch's operations has had a way to write to it."""
        storage = self.storage()
        is_own = storage is not None and storage.resizable()  # NumPy takes that flag away.
        return is_own and self.movable and not (self.is_exposed or self.was_accessed())

    def are_writes_tracked(self) -> bool:
        """Whether the engine sees every write to it. If not, neither an old copy nor a recipe is good."""
        return private.can_watch_access() and self.is_private()

    def is_lent(self) -> bool:
        if self.loans:
            self.loans = {key: loan for key, loan in list(self.loans.items()) if not loan.expired()}
        return bool(self.loans)

    def describes(self, storage: UntypedStorage | None) -> bool:
        """False once the storage has died, or was given other memory by `resize_` or `share_memory_`."""
        return (
            storage is not None
            and storage is self.storage()
            and (private.address_of(self.identity), storage.nbytes()) == (self.address, self.nbytes)
        )
