"""Making room for each large array that NumPy allocates in a budget."""

from contextlib import AbstractContextManager, nullcontext, suppress

from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.dispatch.monitor import Monitor
from outsize.memory.ops.numpy_allocator import NumpyAllocator, frees_through_libc
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.threads import membership

# An array that can be evicted takes longer to make. So smaller ones are only once half of the limit is taken.
_SMALLEST_WITH_ROOM_TO_SPARE = 4 * MIB
_SMALLEST_ON_FILE = 16 * MIB


class LargeArrays:
    """What stands behind NumPy's allocator. It never refuses: an array that does not fit starts out on disk."""

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self._engine, self._monitor, self._pager = engine, monitor, engine.host_pager
        self.smallest_bytes = SMALLEST_BLOCK
        self._allocator: NumpyAllocator | None = None

    def in_this_thread(self) -> AbstractContextManager[None]:
        if not (self._pager.mapped and frees_through_libc() and self._pager.mapped.arrays.is_possible()):
            return nullcontext()
        self._allocator = self._allocator or NumpyAllocator(self)
        return self._allocator.in_this_thread()

    def size_of(self, address: int) -> int:
        return self._pager.mapped.arrays.size_of(address) if self._pager.mapped else 0

    def allocate(self, nbytes: int, *, zeroed: bool) -> int:
        engine, pager, host = self._engine, self._pager, self._pager.mapped
        if not host or CPU not in engine.tilings or engine.is_inherited or engine.is_busy_here:
            return 0
        if not membership.is_member():  # A thread of outsize's own has inherited the handler.
            return 0
        has_plenty = (free := pager.free_bytes()) - nbytes > pager.tier.limit_bytes // 2
        if nbytes < _SMALLEST_WITH_ROOM_TO_SPARE and has_plenty:
            return 0
        with suppress(OSError):  # No disk or no address space. NumPy may still find the memory.
            # What it is computed from may have to be read in.
            wanted = nbytes * (1 + host.arrays.has_evicted) + (0 if has_plenty else host.arrays.unwritten_bytes())
            if free < wanted:
                with engine.exclusively():
                    self._monitor.alert()
                    engine.between_operations(wanted)
                    has_room = pager.make_room_if_possible(nbytes, spare_bytes=wanted - nbytes)
                    if not has_room and nbytes >= _SMALLEST_ON_FILE:
                        return host.arrays.allocate(nbytes, zeroed=zeroed, on_file=host.zeros_on_file)
            return host.arrays.allocate(nbytes, zeroed=zeroed)
        return 0
