"""What plain PyTorch holds beyond its tensors. Under glibc's `malloc` that can be as much again.

A tensor under 32 MiB comes from the heap. Aligning it leaves a sliver behind it, and if a lasting small
object moves in there, the tensor's place is later just too short for the next one of its size.
"""

from outsize.memory.planning.trace import StepTrace, Storage
from outsize.memory.sizes import KIB, MIB
from outsize.memory.tiers.extents import Extents

_SMALLEST, _MAPPED_FROM, _TRIMMED_FROM = 16 * KIB, 32 * MIB, 64 * MIB
_SLIVER = 128
_WORKSPACE = ("copy of the input", "copy of the result")
# Forward builds the graph, and so makes such objects. This one figure is fitted, on the zoo of benchmarks.
_ONE_SLIVER_IN = 3


def peak_under_glibc(trace: StepTrace) -> int:
    """The peak of two steps."""
    heap, peak = _SimulatedHeap(), 0
    for storage in trace.lasting:
        heap.allocate(storage, storage.nbytes, is_forward=False)
    for _ in range(2):
        is_forward = True
        for operation in trace.operations:
            is_forward &= not operation.is_backward
            for storage in operation.makes:
                heap.allocate(storage, storage.nbytes, is_forward=is_forward)
            for half in _WORKSPACE:
                heap.allocate(half, operation.kernel.workspace_bytes // 2, is_forward=is_forward)
            peak = max(peak, heap.held_bytes)
            for key in [*_WORKSPACE, *operation.frees]:
                heap.free(key)
    return peak


def peak_under_cudas_allocator(trace: StepTrace) -> int:
    """What it reserves. It takes segments from the driver, and gives a tensor the tightest gap in any of them."""
    free, places, small, most_small = Extents(is_inherited=False), dict[Storage, int](), 0, 0
    events = [(each, True) for each in trace.lasting]
    for operation in trace.operations:
        events += [(each, True) for each in operation.makes] + [(each, False) for each in operation.frees]
    for storage, is_made in events:
        if storage.nbytes <= MIB:
            small += storage.nbytes * (1 if is_made else -1)
            most_small = max(most_small, small)
        elif not is_made:
            free.release(places.pop(storage), storage.nbytes)
        else:
            while (start := free.take(storage.nbytes)) is None:
                segment = 20 * MIB if storage.nbytes < 10 * MIB else storage.nbytes + -storage.nbytes % (2 * MIB)
                free.add_apart(segment)
            places[storage] = start
    return free.size + most_small


class _SimulatedHeap:
    """A model of glibc's heap."""

    def __init__(self) -> None:
        self._extents, self._mapped_bytes, self._slivers = Extents(is_inherited=False), 0, 0
        self._places: dict[object, tuple[int | None, int]] = {}

    @property
    def held_bytes(self) -> int:
        return self._extents.size + self._mapped_bytes

    def allocate(self, key: object, nbytes: int, *, is_forward: bool) -> None:
        if not _SMALLEST <= nbytes < _MAPPED_FROM:  # Tiny ones fill the gaps, and count as they are.
            self._places[key], self._mapped_bytes = (None, nbytes), self._mapped_bytes + nbytes
            return
        while (start := self._extents.take(nbytes + _SLIVER)) is None:
            self._extents.resize(self._extents.end_of_taken() + nbytes + _SLIVER)
        self._slivers += is_forward
        if not is_forward or self._slivers % _ONE_SLIVER_IN:
            self._extents.release(start + nbytes, _SLIVER)
        self._places[key] = start, nbytes

    def free(self, key: object) -> None:
        start, nbytes = self._places.pop(key)
        if start is None:
            self._mapped_bytes -= nbytes
            return
        self._extents.release(start, nbytes)
        if self._extents.size - self._extents.end_of_taken() > _TRIMMED_FROM:
            self._extents.resize(self._extents.end_of_taken())
