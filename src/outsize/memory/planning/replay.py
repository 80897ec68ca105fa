"""A trace under a limit, with the engine's own policy choosing what to evict. There is no torch in this."""

import math
from typing import NamedTuple

from outsize.memory.planning.trace import Operation, Purpose, StepTrace, Storage
from outsize.memory.policy.eviction import DEFERRED_SHARE, MOST_READ_BY_A_PULL, Eviction, Link, Policy, RecomputeCost
from outsize.memory.sizes import SMALLEST_BLOCK

# The policy learns from one step what the next needs.
_STEPS = 3
# Of a transfer and a kernel that run side by side, this share of the shorter is not hidden.
_UNHIDDEN = 0.35
# Of its time by itself, what a kernel takes in a chain, where its pieces are in cache.
_IN_CACHE = 0.6
# Two slabs are in flight, and the kernel has scratch. Each is cut, loaded, computed and stored.
_SLAB_OVER_PIECES, _STEPS_OF_A_SLAB = 3, 4


class Costs(NamedTuple):
    """The speeds that a replay assumes.

    Attributes:
        runs_ahead: The host only launches the kernels, so its time passes beside theirs.
    """

    link: Link
    seconds_per_slab: float
    seconds_per_fresh_byte: float
    seconds_per_operation: float  # The engine's own, once it has had to evict.
    seconds_per_move: float  # Besides the bytes.
    runs_ahead: bool = False


class ReplayResult(NamedTuple):
    """What a step takes under one limit."""

    seconds: float
    disk_bytes: int
    written_bytes: int
    read_bytes: int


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
    """A later step's time and traffic, and the most that lies on disk."""
    small = max(held.total() for _, held in trace.alive(below=SMALLEST_BLOCK))
    memory = _Memory(room_bytes - small, costs)
    for storage in _large(trace.lasting):
        memory.make_room(storage.nbytes, set())
        memory.policy.use(storage, storage.nbytes)
    for _ in range(_STEPS):
        memory.written_bytes, memory.read_bytes, memory.host_seconds = 0, 0, 0.0
        seconds, busy, background = trace.python_seconds, [0.0, 0.0], [0.0, 0.0]
        for operation in trace.operations:
            taken, beside = memory.run(operation, slab_bytes, whole_bytes)
            busy[operation.is_backward] += taken
            background[operation.is_backward] += beside
        on_the_device, seconds = sum(map(_side_by_side, busy, background)), seconds + memory.host_seconds
        seconds = max(seconds, on_the_device) if costs.runs_ahead else seconds + on_the_device
        memory.free([storage for operation in trace.operations for storage in operation.makes])
    return ReplayResult(seconds, memory.most_on_disk, memory.written_bytes, memory.read_bytes)


class _Memory:
    """The simulated memory of a replay."""

    def __init__(self, room_bytes: int, costs: Costs) -> None:
        self.policy: Policy[Storage] = Policy(costs.link)
        self.most_on_disk = self.written_bytes = self.read_bytes = 0
        self._recipes: dict[Storage, list[Operation]] = {}
        self._dropped: set[Storage] = set()
        # For each deferred storage, those that a pull reads, and the kernels that it runs.
        self._deferred: dict[Storage, tuple[dict[Storage, None], dict[int, float]]] = {}
        self._outlived: set[Storage] = set()  # Dead, but kept for deferred ones.
        self._room, self._link, self._costs = room_bytes, costs.link, costs
        self._on_disk: set[Storage] = set()
        self._disk_bytes = 0
        self._waited = self._beside = self.host_seconds = 0.0

    def run(self, operation: Operation, slab_bytes: int, whole_bytes: int) -> tuple[float, float]:
        """The seconds that it takes, and those of the transfers that it leaves to the background."""
        kernel, self._waited, self._beside = operation.kernel, 0.0, 0.0
        reads, writes, makes = _large(operation.reads), _large(operation.writes), _large(operation.makes)
        if reads or makes:
            self.policy.begin(id(kernel))
            self.host_seconds += self._costs.seconds_per_operation * bool(self.most_on_disk or self._dropped)
        pulled = [self._deferred[storage] for storage in reads if storage in self._deferred]
        chain = {key: seconds for _, kernels in pulled for key, seconds in kernels.items()}
        reads = list(dict.fromkeys(each for storage in reads for each in self._deferred.get(storage, [[storage]])[0]))
        keep, streamed = set(reads), 0.0
        is_tiled = (
            slab_bytes
            and kernel.least_bytes is not None
            and (pulled or kernel.total_bytes > min(whole_bytes, self._room))
        )
        self._note_recipes(operation, writes, makes)
        result = next((each for each in makes or writes if each in makes or each in self._deferred), None)
        if is_tiled and kernel.is_deferrable and result and result.nbytes >= whole_bytes // DEFERRED_SHARE:
            is_cheap = sum(each.nbytes for each in reads) <= MOST_READ_BY_A_PULL * result.nbytes
            if is_cheap and result.purpose is Purpose.ACTIVATIONS:
                self._deferred[result] = dict.fromkeys(reads), chain | {id(operation): _IN_CACHE * kernel.seconds}
                self.free(operation.frees)
                return self._waited, self._beside
        makes += [storage for storage in writes if self._deferred.pop(storage, None)]
        for storage in reads:
            self._recompute(storage, keep)
        self._waited += sum(chain.values()) * kernel.rereads
        absent = [storage for storage in reads if storage not in self.policy]
        if is_tiled and kernel.least_bytes is not None:
            while slab_bytes > max(self._room, kernel.least_bytes):
                slab_bytes //= 2
            slabs = _SLAB_OVER_PIECES * kernel.total_bytes / slab_bytes
            self.host_seconds += slabs * self._costs.seconds_per_slab * (1 + len(chain) * self._costs.runs_ahead)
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
            self.read_bytes += int(sum(s.nbytes for s in absent if s in reads) * kernel.rereads)
            self.written_bytes += sum(s.nbytes for s in absent if s in writes or s in makes)
            evicted_share = sum(s.nbytes for s in absent) / max(1, sum(s.nbytes for s in reads + makes))
            streamed += kernel.transfers * evicted_share * self._costs.seconds_per_slab / _STEPS_OF_A_SLAB
        else:
            self.make_room(sum(s.nbytes for s in absent + makes) + kernel.workspace_bytes + kernel.spare_bytes, keep)
            for storage in absent:
                self._spend(self._link.seconds_to_read(storage.nbytes), storage, is_foreseen=operation.is_backward)
                self.read_bytes += storage.nbytes
            absent = []
        for storage in reads + makes:
            self.policy.use(storage, storage.nbytes, is_evictable=storage not in absent)
            if storage not in absent and storage in writes:
                self._take_off_disk(storage)
        self.free(operation.frees)
        return self._waited + _side_by_side(kernel.seconds, streamed), self._beside

    def make_room(self, nbytes: int, keep: set[Storage]) -> None:
        while self.policy.resident_bytes + nbytes > self._room:
            choice = self.policy.choose(keep, self._cost, self._on_disk.__contains__)
            if choice is None:
                return
            self.policy.remove(victim := choice[0])
            if choice[1] is Eviction.DROP:
                self._dropped.add(victim)
                self._take_off_disk(victim)
            elif victim not in self._on_disk:
                self.written_bytes += victim.nbytes
                self._spend(self._link.writes.seconds_for(victim.nbytes), victim, is_foreseen=True)
                self._put_on_disk(victim)

    def free(self, storages: list[Storage]) -> None:
        for storage in storages:
            self._deferred.pop(storage, None)
        held = {each for sources, _ in self._deferred.values() for each in sources}
        self._outlived.update(storages)
        for storage in self._outlived - held:
            self.policy.forget(storage)
            self._dropped.discard(storage)
            self._take_off_disk(storage)
        self._outlived &= held

    def _note_recipes(self, operation: Operation, writes: list[Storage], makes: list[Storage]) -> None:
        for storage in makes + writes:
            earlier = [] if storage in makes else self._recipes.get(storage)
            self._recipes.pop(storage, None)
            is_activation = storage.purpose is Purpose.ACTIVATIONS and not operation.is_backward
            if earlier is not None and is_activation and operation.kernel.is_repeatable:
                self._recipes[storage] = [*earlier, operation]

    def _missing_before(self, storage: Storage, most_seconds: float = math.inf) -> tuple[float, list[Storage]] | None:
        """The time to compute it, and the storages that would be computed for that, itself first."""
        seconds, found = 0.0, [storage]
        for each in found:
            if each not in self._recipes or seconds > most_seconds:
                return None
            for operation in self._recipes[each]:
                seconds += operation.kernel.seconds
                gone = (s for s in _large(operation.reads) if s not in self.policy and s not in self._on_disk)
                found += [source for source in gone if source not in found]
        return seconds, found

    def _cost(self, storage: Storage, most_seconds: float) -> RecomputeCost | None:
        missing = self._missing_before(storage, most_seconds)
        return missing and RecomputeCost(missing[0], 0)

    def _recompute(self, storage: Storage, keep: set[Storage]) -> None:
        if storage in self._dropped:
            seconds, computed = self._missing_before(storage) or (0.0, [storage])
            self._waited += seconds
            self.host_seconds += self._costs.seconds_per_operation * len(computed) * self._costs.runs_ahead
            for each in [each for each in reversed(computed) if each in self._dropped]:
                self._dropped.remove(each)
                self.make_room(each.nbytes, keep)
                self.policy.use(each, each.nbytes, is_replay=True)

    def _spend(self, seconds: float, storage: Storage, *, is_foreseen: bool) -> None:
        self.host_seconds += self._costs.seconds_per_move
        if is_foreseen:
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
