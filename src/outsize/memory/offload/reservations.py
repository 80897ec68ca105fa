"""What takes memory from the process's limit besides tensors: a loader's queues, caches and workers."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Reservation:
    """Memory that is set aside for something that the engine cannot evict.

    The engine calls back from inside an operation, so the callbacks must not run any.

    Attributes:
        drop_cache: Called before the first tensor would be evicted.
        leave: Called when an operation fits in no other way. It has to bring all three counts to 0.
        promised_bytes: What it may take at any moment, and so has to stay free.
        child_bytes: What its processes hold.
        cached_bytes: What `drop_cache` would free.
    """

    drop_cache: Callable[[], None]
    leave: Callable[[], None]
    promised_bytes: int = 0
    child_bytes: int = 0
    cached_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.promised_bytes + self.child_bytes + self.cached_bytes


# They outlive any one budget, which may be entered anew for each batch.
reservations: list[Reservation] = []
