"""The engine's record of one storage. Views and aliases share it, so they need no care of their own."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import private


@dataclass(eq=False)
class Block:
    """A storage that is large enough to be worth moving.

    Attributes:
        borrowed: The memory is another library's (NumPy, a mapped file) and may outlive the storage.
        movable: It may be evicted. Shared and pinned memory may not.
        unread: It is a private mapping of a file, which takes memory only once it is read.
        parked: The tier's note of where the bytes are while they are evicted, else `None`.
        writes: How many in-place operations have changed it.
        last_use: The policy's clock when an operation last used it.
        witness: For an activation, an empty tensor that shares its version counter.
        recipe: How to compute it again, if that is known.
        holders: The handles through which autograd keeps it for backward.
        loans: Weak references to the tensors whose address was asked for.
        dependents: The dropped results that are going to be computed from it.
    """

    storage: "weakref.ref[UntypedStorage]"
    identity: int
    device: torch.device
    address: int
    nbytes: int
    borrowed: bool
    movable: bool = True
    unread: bool = False
    parked: Any = None
    writes: int = 0
    last_use: int = 0
    witness: Tensor | None = None
    recipe: Any = None
    holders: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    loans: dict[int, Any] = field(default_factory=dict)
    dependents: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)

    def overlaps(self, other: "Block") -> bool:
        """NumPy and DLPack can put two storages on the same memory."""
        return other.address < self.address + self.nbytes and self.address < other.address + other.nbytes

    def is_lent(self) -> bool:
        if self.loans:
            self.loans = {key: loan for key, loan in self.loans.items() if not loan.expired()}
        return bool(self.loans)

    def describes(self, storage: UntypedStorage | None) -> bool:
        """False once the storage has died, or was given other memory by `resize_` or `share_memory_`."""
        return (
            storage is not None
            and storage is self.storage()
            and (private.address_of(self.identity), storage.nbytes()) == (self.address, self.nbytes)
        )
