"""A trace under a limit, with the engine's own policy choosing what to evict. There is no torch in this."""

from typing import NamedTuple

from outsize.memory.planning.trace import Operation, Purpose, StepTrace, Storage
from outsize.memory.policy.eviction import Link, Policy
from outsize.memory.sizes import SMALLEST_BLOCK

# The policy learns from one step what the next needs.
_STEPS = 3
# Of a transfer and a kernel that run side by side, this share of the shorter is not hidden.
_UNHIDDEN = 0.35
# Two slabs are in flight, and the kernel has scratch. Each is cut, loaded, computed and stored.
_SLAB_OVER_PIECES, _STEPS_OF_A_SLAB = 3, 4


class Costs(NamedTuple):
    """The speeds that a replay assumes.

    Measured on this machine.
    """

    link: Link
    seconds_per_slab: float
    seconds_per_fresh_byte: float
    seconds_per_operation: float  # The engine's own, once it has had to evict.
    seconds_per_move: float  # Besides the bytes.


class ReplayResult(NamedTuple):
    """What a step takes under one limit."""

    seconds: float
    disk_bytes: int


def least_room(trace: StepTrace, *, exact: bool) -> tuple[int, Operation]:
    """The room that tensors need when all else is moved out, and the operation that needs it."""

    def need(operation: Operation) -> int:
        kernel = operation.kernel
        return (
            kernel.total_bytes if exact or kernel.least_bytes is None else min(kernel.least_bytes, kernel.total_bytes)
        )

    needs = ((small.total() + need(operation), operation) for operation, small in trace.alive(below=SMALLEST_BLOCK))
    return max(needs, key=lambda pair: pair[0])


def replay(trace: StepTrace, room_bytes: int, slab_bytes: int, whole_bytes: int, costs: Costs) -> ReplayResult:
    """A later step's time, and the most that lies on disk. It never recomputes, which could only be faster."""
    small = max(held.total() for _, held in trace.alive(below=SMALLEST_BLOCK))
    memory = _Memory(room_bytes - small, costs)
    for storage in _large(trace.lasting):
        memory.make_room(storage.nbytes, set())
        memory.policy.use(storage, storage.nbytes)
    for _ in range(_STEPS):
        seconds, busy, background = trace.python_seconds, [0.0, 0.0], [0.0, 0.0]
        for operation in trace.operations:
            taken, beside = memory.run(operation, slab_bytes, whole_bytes)
            busy[operation.is_backward] += taken
            background[operation.is_backward] += beside
        seconds += sum(map(_side_by_side, busy, background))
        memory.free([storage for operation in trace.operations for storage in operation.makes])
    return ReplayResult(seconds, memory.most_on_disk)


class _Memory:
    """The simulated memory of a replay."""

    def __init__(self, room_bytes: int, costs: Costs) -> None:
        self.policy: Policy[Storage] = Policy(costs.link)
        self.most_on_disk = 0
        self._room, self._link, self._costs = room_bytes, costs.link, costs
        self._on_disk: set[Storage] = set()
        self._disk_bytes = 0
        self._waited = self._beside = 0.0

    def run(self, operation: Operation, slab_bytes: int, whole_bytes: int) -> tuple[float, float]:
        """The seconds that it takes, and those of the transfers that it leaves to the background."""
        kernel, self._waited, self._beside = operation.kernel, 0.0, 0.0
        reads, writes, makes = _large(operation.reads), _large(operation.writes), _large(operation.makes)
        keep, streamed = set(reads), 0.0
        if reads or makes:
            self.policy.begin(id(kernel))
            self._waited += self._costs.seconds_per_operation * bool(self.most_on_disk)
        absent = [storage for storage in reads if storage not in self.policy]
        if slab_bytes and kernel.least_bytes is not None and kernel.total_bytes > min(whole_bytes, self._room):
            while slab_bytes > max(self._room, kernel.least_bytes):
                slab_bytes //= 2
            self._waited += _SLAB_OVER_PIECES * kernel.total_bytes / slab_bytes * self._costs.seconds_per_slab
            for storage in makes:
                if (
                    self._room - self.policy.resident_bytes + self.policy.evictable_bytes(keep)
                    < storage.nbytes + slab_bytes
                ):
                    self._put_on_disk(storage)
                else:
                    self.make_room(storage.nbytes + slab_bytes, keep)
                    self.policy.use(storage, storage.nbytes)
                    keep.add(storage)
                    self._waited += storage.nbytes * self._costs.seconds_per_fresh_byte
            self.make_room(slab_bytes, keep)
            absent += [storage for storage in makes if storage not in self.policy]
            streamed += sum(self._link.seconds_to_read(s.nbytes) * kernel.rereads for s in absent if s in reads)
            streamed += sum(self._link.writes.seconds_for(s.nbytes) for s in absent if s in writes or s in makes)
            evicted_share = sum(s.nbytes for s in absent) / max(1, sum(s.nbytes for s in reads + makes))
            streamed += kernel.transfers * evicted_share * self._costs.seconds_per_slab / _STEPS_OF_A_SLAB
        else:
            self.make_room(sum(s.nbytes for s in absent + makes) + kernel.workspace_bytes + kernel.spare_bytes, keep)
            for storage in absent:
                self._spend(self._link.seconds_to_read(storage.nbytes), storage, is_foreseen=operation.is_backward)
            absent = []
        for storage in reads + makes:
            self.policy.use(storage, storage.nbytes, is_evictable=storage not in absent)
            if storage not in absent and (storage in writes or storage.purpose is not Purpose.ACTIVATIONS):
                self._take_off_disk(storage)
        self.free(operation.frees)
        return self._waited + _side_by_side(kernel.seconds, streamed), self._beside

    def make_room(self, nbytes: int, keep: set[Storage]) -> None:
        while self.policy.resident_bytes + nbytes > self._room:
            choice = self.policy.choose(keep, lambda _: None, self._on_disk.__contains__)
            if choice is None:
                return
            self.policy.remove(victim := choice[0])
            if victim not in self._on_disk:
                self._spend(self._link.writes.seconds_for(victim.nbytes), victim, is_foreseen=True)
                self._put_on_disk(victim)

    def free(self, storages: list[Storage]) -> None:
        for storage in storages:
            self.policy.forget(storage)
            self._take_off_disk(storage)

    def _spend(self, seconds: float, storage: Storage, *, is_foreseen: bool) -> None:
        self._waited += self._costs.seconds_per_move
        if is_foreseen and storage.purpose is Purpose.ACTIVATIONS:
            self._beside += seconds
        else:
            self._waited += seconds

    def _put_on_disk(self, storage: Storage) -> None:
        self._on_disk.add(storage)
        self._disk_bytes += storage.nbytes
        self.most_on_disk = max(self.most_on_disk, self._disk_bytes)

    def _take_off_disk(self, storage: Storage) -> None:
        self._disk_bytes -= storage.nbytes * (storage in self._on_disk)
        self._on_disk.discard(storage)


def _large(storages: list[Storage]) -> list[Storage]:
    return [storage for storage in storages if storage.nbytes >= SMALLEST_BLOCK]


def _side_by_side(a: float, b: float) -> float:
    return max(a, b) + _UNHIDDEN * min(a, b)
