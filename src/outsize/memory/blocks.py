"""The engine's record of one storage. Views and aliases share it, so they need no care of their own."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.runtime import private


class BlockPlace(Enum):
    """Where a storage's bytes are."""

    RESIDENT = auto()
    MAPPED = auto()  # In a file that is mapped privately, which takes memory only once it is read.
    OFFLOADED = auto()


class Exposure(IntEnum):
    """Who besides torch's operations can reach a storage's memory."""

    PRIVATE = auto()
    EXPOSED = auto()  # Code outside the engine has had a way to write to it, and may have kept that.
    BORROWED = auto()  # It is another library's (NumPy, a mapped file), and may outlive the storage.


class BlockState(NamedTuple):
    """The state of a block. Only the block's own transitions change it.

    Attributes:
        slot: The tier's note of where the bytes lie while they are offloaded, else `None`.
        is_movable: It may be offloaded and fetched. Shared and pinned memory may not.
        is_watched: Since its last operation, torch notes whether anything asks for writable data.
        is_unshared: It is borrowed, but from a mapped file that nothing else reaches.
    """

    place: BlockPlace = BlockPlace.RESIDENT
    slot: Any = None
    exposure: Exposure = Exposure.PRIVATE
    is_movable: bool = True
    is_watched: bool = False
    is_unshared: bool = False


@dataclass(eq=False)
class Block:
    """A storage that is large enough to be worth moving.

    Attributes:
        writes: How many in-place operations have changed it.
        last_use: The policy's clock when an operation last used it.
        version_source: For an activation, an empty tensor that shares its version counter.
        next_use: When the policy expects that it is needed again, if it can tell.
        is_stray: It was found on the heap, and no operation has used it since. Anything may be writing to it.
        loans: The `Loan`s of its address, during which that has to stay.
    """

    storage: "weakref.ref[UntypedStorage]"
    identity: int
    device: torch.device
    address: int
    nbytes: int
    _state: BlockState = field(default_factory=BlockState)
    writes: int = 0
    last_use: int = 0
    version_source: Tensor | None = None
    next_use: int | None = None
    is_stray: bool = False
    loans: dict[int, Any] = field(default_factory=dict)

    @property
    def state(self) -> BlockState:
        return self._state

    @property
    def is_offloaded(self) -> bool:
        return self._state.place is BlockPlace.OFFLOADED

    @property
    def is_borrowed(self) -> bool:
        return self._state.exposure is Exposure.BORROWED

    @property
    def is_exposed(self) -> bool:
        return self._state.exposure is not Exposure.PRIVATE

    # Transitions

    def mark_offloaded(self, slot: Any, address: int | None = None) -> None:
        """Its bytes lie in a slot of the tier below. Some tiers give it another address for that."""
        self._move(BlockPlace.OFFLOADED, slot, address)

    def mark_resident(self, address: int | None = None) -> None:
        self._move(BlockPlace.RESIDENT, None, address)

    def mark_mapped(self) -> None:
        self._move(BlockPlace.MAPPED, None, None)

    def _move(self, place: BlockPlace, slot: Any, address: int | None) -> None:
        self._state = self._state._replace(place=place, slot=slot)
        self.address = self.address if address is None else address

    def mark_immovable(self) -> None:
        self._state = self._state._replace(is_movable=False)

    def mark_in_flight(self) -> None:
        """A collective's threads use it, which is no access by a stranger."""
        if self._state.is_watched and (storage := self.storage()) is not None:
            private.unwatch_access(storage)
        self._state, self.version_source = self._state._replace(is_movable=False, is_watched=False), None

    def mark_movable(self) -> None:
        self._state = self._state._replace(is_movable=True)

    def mark_exposed(self, exposure: Exposure = Exposure.EXPOSED) -> None:
        self._state = self._state._replace(exposure=max(exposure, self._state.exposure), is_unshared=False)

    def mark_unshared(self) -> None:
        self._state = self._state._replace(is_unshared=True)

    def mark_owned(self) -> None:
        """It seemed borrowed, but its memory has turned out to be torch's."""
        self._state = self._state._replace(exposure=Exposure.EXPOSED)

    def mark_written(self) -> None:
        self.writes += 1

    def watch(self) -> None:
        """The engine's own kernels are done with it, so whatever writes to it next is not one of them."""
        storage = self.storage()
        self._state = self._state._replace(is_watched=storage is not None and private.watch_access(storage))

    def unwatch(self) -> None:
        if not self._state.is_watched:
            return
        if self.was_accessed():
            self.mark_exposed()
        if (storage := self.storage()) is not None:
            private.unwatch_access(storage)
        self._state = self._state._replace(is_watched=False)

    def stop_tracking(self) -> None:
        """Its writes go unseen from now on."""
        self.unwatch()
        self.version_source = None

    @contextmanager
    def still_watched(self) -> Iterator[None]:
        """Around giving the storage other memory, which torch counts as an access."""
        was_watched = self._state.is_watched
        self.unwatch()
        yield
        if was_watched:
            self.watch()

    # Questions

    def overlaps(self, other: "Block") -> bool:
        """NumPy and DLPack can put two storages on the same memory."""
        return other.address < self.address + self.nbytes and self.address < other.address + other.nbytes

    def was_accessed(self) -> bool:
        """Whether an extension or a thread outside the budget has asked for its data, since its last operation."""
        storage = self.storage()
        return self._state.is_watched and storage is not None and not private.is_access_watched(storage)

    def is_private(self) -> bool:
        """Whether, as far as is known, nothing but torch's operations has had a way to write to it."""
        storage = self.storage()
        is_own = storage is not None and storage.resizable() and not self.is_exposed  # NumPy takes that flag away.
        is_known = self._state.is_movable and not self.is_stray
        return (is_own or self._state.is_unshared) and is_known and not self.was_accessed()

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
