"""What the pager and the tiler ask of a kind of memory. They are written once, against this."""

import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.policy.eviction import Link

UNLIMITED = sys.maxsize


class Arrival(Protocol):
    """The end of a transfer that is under way: a thread's `Future`, or a GPU's event."""

    def done(self) -> bool: ...

    def cancel(self) -> bool: ...

    def result(self) -> None: ...

    def exception(self) -> BaseException | None: ...


class Staged(Protocol):
    """A resident copy of part of an evicted storage. `load` and `store` may be called from another thread.

    Attributes:
        has_gaps: It also covers bytes between the view's, so it must be loaded before it is stored.
    """

    tensor: Tensor
    has_gaps: bool

    def load(self) -> None: ...

    def store(self) -> None: ...

    def launch(self, *, outwards: bool) -> Arrival | None:
        """Start to store or to load it, if that takes no thread."""


class Move(NamedTuple):
    """A storage's way down or back, in steps. Until the commit it lies whole where it was.

    Attributes:
        run: Copies the bytes. It may be called from another thread.
        commit: Lets the copy take over. A fetch gives the way back, which needs no `run` while the bytes stay.
        abandon: Frees the copy instead.
        launch: Starts what `run` does, if that takes no thread.
    """

    run: Callable[[], None]
    commit: Callable[[], "Move | None"]
    abandon: Callable[[], None]
    launch: Callable[[], Arrival | None] = lambda: None


class Tier(Protocol):
    """Memory that kernels run in.

    Attributes:
        link: The measured speed of the way down and back.
        margin: The bytes to keep free for what no forecast sees.
        largest_margin: The most that `margin` can be, under any limit.
        slack_bytes: More to keep free where that is possible, against fragmentation.
        keeps_addresses: A storage has the same address wherever its bytes are.
    """

    device: torch.device
    limit_bytes: int
    link: Link
    margin: int
    largest_margin: int
    slack_bytes: int
    keeps_addresses: bool

    def open(self) -> None:
        """The first budget on this memory begins."""

    def set_limit(self, limit_bytes: int) -> None: ...

    def spill_to(self, folder: Path) -> None: ...

    def close(self) -> None:
        """The last budget on this memory ends. Every tensor has to stay valid without the engine."""

    def usual_margin(self, room_bytes: int) -> int:
        """What `margin` is under a limit that leaves this much room."""

    def used_bytes(self) -> int:
        """What the limit bounds, as the system counts it."""

    def held_and_available_bytes(self) -> tuple[int, int]:
        """What a limit such as `"+1GiB"` or `"80%"` starts from."""

    def high_water_bytes(self) -> int:
        """The most that was ever held, or 0 if the system does not say."""

    def stopwatch(self) -> AbstractContextManager[Callable[[], float]]:
        """Gives a function that, after the block, tells how long its kernels took."""

    def timing(self, signature: Hashable) -> AbstractContextManager[Callable[[], float]]:
        """The same for a call of the program's, with no waiting. On a GPU, only its `kernels` blocks count."""

    def kernels(self) -> AbstractContextManager[object]: ...

    def note_stream(self) -> None:
        """The program is about to launch a kernel."""

    def note_written(self, blocks: Iterable[Block]) -> None:
        """The kernels that write them have been launched."""

    def with_fallbacks(self) -> AbstractContextManager[object]:
        """In the block, a library that is refused a workspace may take a slower algorithm."""

    def release_unused(self) -> None:
        """Give back memory that holds nothing needed, such as an allocator's cache."""

    def inspect(self, block: Block, storage: UntypedStorage) -> None:
        """Mark a storage that is seen for the first time, if it is borrowed, immovable or mapped."""

    def can_move(self, block: Block) -> bool:
        """Whether it may be evicted or fetched now."""

    def bytes_to_use_in_place(self, block: Block, view: Tensor) -> int | None:
        """What a kernel takes by touching the view where it lies. `None` if it cannot."""

    def touch(self, storage: UntypedStorage) -> None:
        """Make `used_bytes` count a new storage that nothing has written to yet."""

    def allocate_evicted(self, nbytes: int, adopt: Callable[[UntypedStorage], Block]) -> UntypedStorage:
        """A new storage that starts out evicted, however large it is."""

    def begin_evicting(self, block: Block) -> Move:
        """Its commit marks the block as offloaded."""

    def begin_fetching(self, block: Block) -> Move:
        """Its commit marks the block as resident."""

    def before_freeing(self, block: Block) -> None:
        """See that nothing reuses its memory before the kernels that read it have run."""

    def put_within_reach(self, block: Block) -> None:
        """If possible, move an evicted storage to where a kernel that the engine does not see can read it."""

    def prepare_to_write(self, block: Block) -> None:
        """Do all that could fail, before an evicted storage is changed."""

    def stage(self, block: Block, view: Tensor) -> Staged:
        """Make a place for a view of an evicted storage, which is empty until it is loaded."""

    def discard(self, block: Block, *, address_is_valid: bool) -> None:
        """The storage is dying, or has left this memory. Runs in any thread, at any moment."""


class HostTier(Tier, Protocol):
    """The process's own memory, which a forked child inherits. Neither may see what the other writes afterwards."""

    def has_scratch_heap(self) -> bool:
        """Whether what a kernel allocates can be put on a file."""

    def scratch_heap(self, nbytes: int, arguments: set[Block]) -> AbstractContextManager[Any]:
        """Gives a `ScratchHeap`."""

    def release_mapped(self, blocks: set[Block]) -> None:
        """Drop the pages that were touched through the evicted ones' mappings. Any thread may call it."""

    def release_touched(self) -> None:
        """The same for all that is evicted, under the engine's lock."""

    def has_spilled(self) -> bool:
        """Whether a child would read a spill file."""

    def prepare_to_fork(self) -> None: ...

    def detach_from_parent(self) -> None:
        """In the child: make the evicted storages private, as its memory would have been, and leave them be."""
