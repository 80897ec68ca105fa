"""What happens to storages outside any operation: they are made, resized, read and handed out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.dispatch.limits import Tiling
from outsize.memory.offload.pagers import Pagers
from outsize.memory.ops import addresses
from outsize.memory.ops.addresses import Loan, Use
from outsize.memory.ops.calls import Call, Operator
from outsize.memory.ops.geometry import bytes_of
from outsize.memory.recompute.recomputer import Recomputer
from outsize.memory.sizes import SMALLEST_BLOCK, SMALLEST_PACKED
from outsize.memory.tiers import cuda
from outsize.memory.values import value_of
from outsize.runtime import private

CPU = torch.device("cpu")


class EngineState(Protocol):
    """What these events ask of the engine."""

    pagers: Pagers
    recomputer: Recomputer
    tilings: dict[torch.device, Tiling | None]
    is_inherited: bool

    @property
    def is_busy_here(self) -> bool: ...

    def exclusively(self, call: Call | None = None) -> AbstractContextManager[None]: ...


class StorageEvents:
    """Hears of those events through `addresses`, and keeps the pagers and the recipes true."""

    def __init__(self, engine: EngineState) -> None:
        self._engine = engine
        self.on_lending_evicted: Callable[[], None] = lambda: None
        addresses.watch_resizing(self._before_resizing)
        addresses.watch_loans(self._minds_loans_of, self._lend)
        addresses.watch_reading(self.expose)

    def notice(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """A storage has a new tensor on it. With `set_`, it may have been filled outside any operation."""
        if (pager := self._engine.pagers.get(args[0].device)) is None or (pager.is_all_resident and op.name != "set_"):
            return
        if _is_large(args[0]):
            with self._engine.exclusively(Call(op, args, kwargs)):
                if (block := pager.find(args[0])) and block.version_source is not None:
                    pager.transfers.forget(block)
                    block.version_source = None
                    if op.name == "_unsafe_view":  # It takes the place of its argument.
                        pager.track_writes(block, result)
                if op.name == "set_":
                    pager.adopt_filled(result)

    def allocate(self, nbytes: int, device: torch.device) -> UntypedStorage | None:
        """A bare storage for the user's code, or `None` if it is of no concern."""
        device = cuda.with_index(device)
        if nbytes < SMALLEST_BLOCK or device not in self._engine.tilings or self._engine.is_inherited:
            return None
        if self._engine.is_busy_here:
            return None
        with self._engine.exclusively():
            return self._engine.pagers[device].allocate(nbytes, (), 0)

    def expose(self, storage: UntypedStorage, *, to_writes: bool = False) -> None:
        """Code that the engine does not see is about to reach a storage's bytes."""
        if value_of(storage) and not self._engine.is_inherited and not self._engine.is_busy_here:
            with self._engine.exclusively():
                self._engine.recomputer.expose(storage)
                if to_writes and (block := self._engine.pagers.find(bytes_of(storage))):
                    self._engine.pagers[block.device].prepare_to_write(block)
                    block.mark_exposed()

    def pin_small(self, owner: Tensor | UntypedStorage) -> None:
        """Its address has to stay, so it must not be packed with others."""
        if (storage := addresses.storage_of(owner)) is not None and storage.nbytes() >= SMALLEST_PACKED:
            self._engine.pagers[CPU].registry.handed_out.add(storage)

    def _before_resizing(self, storage: UntypedStorage, nbytes: int) -> None:
        if not self._engine.is_inherited and storage.resizable() and storage.nbytes() >= SMALLEST_BLOCK:
            self.expose(storage, to_writes=True)
            with self._engine.exclusively():
                if block := self._engine.pagers.find(bytes_of(storage)):
                    self._engine.pagers[block.device].give_up(block, keep_bytes=nbytes > 0)

    def _minds_loans_of(self, owner: Tensor | UntypedStorage) -> bool:
        if self._engine.is_inherited or not isinstance(owner, Tensor | UntypedStorage):
            return False
        with private.bare_kernels():
            is_large = _is_large(owner) if isinstance(owner, Tensor) else owner.nbytes() >= SMALLEST_BLOCK
            if owner.device not in self._engine.pagers:
                return False
            if not is_large:
                self.pin_small(owner)
                return False
            storage = owner.untyped_storage() if isinstance(owner, Tensor) else owner
        self.expose(storage)
        return True

    def _lend(self, tensor: Tensor, use: Use, loan: tuple[int, Loan]) -> None:
        with private.bare_kernels():
            pager, storage = self._engine.pagers[tensor.device], tensor.untyped_storage()
        self.expose(storage, to_writes=use is not Use.SAVING)
        if pager.tier.keeps_addresses and use is Use.SAVING:
            return
        # Where the address needs no loan, a loader's thread does not wait for the lock.
        if pager.tier.keeps_addresses or use is Use.ARRAY:
            pager.registry.handed_out.add(storage)
            if private.storage_id(storage) not in pager.registry.blocks:
                return
        with self._engine.exclusively():
            pager.lend(tensor, use, loan)
            if (block := pager.find(tensor)) and block.is_offloaded:
                self.on_lending_evicted()


def _is_large(tensor: Tensor) -> bool:
    return private.is_ordinary(tensor) and tensor.untyped_storage().nbytes() >= SMALLEST_BLOCK
