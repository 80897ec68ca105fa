"""Finding tensors that the engine has no block for, once they crowd out the others.

Large ones, which no operation in a budget has touched, become blocks. Small ones are packed into shared storages, and
those are evicted.
"""

import ctypes
import gc
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from outsize.memory.offload.host_pager import HostPager
from outsize.memory.sizes import MIB, SMALLEST_BLOCK, SMALLEST_PACKED
from outsize.memory.threads import safepoint
from outsize.memory.tiers.pointers import pointed_into
from outsize.runtime import private

_PACK, _ALIGNMENT = 4 * MIB, 64
_WORTH_A_SEARCH, _WORTH_A_LAST_SEARCH, _WORTH_PACKING = 32 * MIB, 2 * MIB, 16 * MIB
_SECONDS_BETWEEN_LOOKS = 0.25


class StraySearch:
    """Searches Python's heap whenever the memory that no block explains has grown."""

    def __init__(self, pager: HostPager, sees_all_readers: Callable[[], bool]) -> None:
        self._pager, self._sees_all_readers = pager, sees_all_readers
        self._unexplained_bytes, self._next_look, self._has_packed = 0, 0.0, False

    def run_if_short(self, nbytes: int) -> None:
        """Between two operations, under the engine's lock."""
        pager = self._pager
        if not pager.mapped or (missing := nbytes - pager.free_bytes()) <= 0:
            return
        is_stuck = missing > pager.movable_bytes()
        worth = _WORTH_A_LAST_SEARCH if is_stuck else _WORTH_A_SEARCH
        if (time.monotonic() < self._next_look and not is_stuck) or self._growth() < worth:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        pager.catch_up()
        if pager.is_free(nbytes) or self._growth() < worth:
            return
        self._search()
        pager.mapped.arrays.reconsider()
        pager.tier.release_unused()
        self._unexplained_bytes += self._growth()

    def _growth(self) -> int:
        unexplained = max(0, self._pager.tier.used_bytes() - self._pager.movable_bytes())
        self._unexplained_bytes = min(self._unexplained_bytes, unexplained)
        return unexplained - self._unexplained_bytes

    def _search(self) -> None:
        registry, small, held = self._pager.registry, dict[int, UntypedStorage](), set[int]()
        for tensor in _tensors():
            if not private.address_of(storage := tensor.untyped_storage()):
                continue
            if (nbytes := storage.nbytes()) >= SMALLEST_BLOCK:
                if not registry.find(storage):
                    self._pager.adopt_stray(storage)
            elif nbytes >= SMALLEST_PACKED and storage.resizable() and private.is_from_cpu_allocator(storage):
                small[identity := private.storage_id(storage)] = storage
                # Torch's C++ keeps pointers to lengths and indices across operations.
                if not tensor.is_floating_point() and not private.is_only_pythons(tensor):
                    held.add(identity)
        free = [each for key, each in small.items() if key not in held and each not in registry.handed_out]
        least = _WORTH_A_LAST_SEARCH if self._has_packed else _WORTH_PACKING
        if sum(storage.nbytes() for storage in free) >= least and self._sees_all_readers():
            if not self._has_packed:
                registry.handed_out.update(_pointed_into(list(small.values())))
            self._has_packed = True
            for group in _groups([each for each in free if each not in registry.handed_out]):
                self._pack(group)

    def _pack(self, storages: list[UntypedStorage]) -> None:
        """Each becomes a slice of one new storage, which lives as long as any of them."""
        sizes = [storage.nbytes() for storage in storages]
        starts = [0, *itertools.accumulate(map(_aligned, sizes))]
        pack = UntypedStorage(max(SMALLEST_BLOCK, starts[-1]), device="cpu")
        with safepoint.paused():
            for storage, start, nbytes in zip(storages, starts, sizes, strict=False):
                is_as_it_was = storage.nbytes() == nbytes and storage.resizable()
                if (
                    is_as_it_was
                    and private.is_from_cpu_allocator(storage)
                    and storage not in self._pager.registry.handed_out
                ):
                    ctypes.memmove(private.address_of(pack) + start, private.address_of(storage), nbytes)
                    private.point_into(storage, pack, start)
        block = self._pager.adopt_stray(pack)
        block.mark_exposed()
        self._pager.evict(block)


def _pointed_into(storages: list[UntypedStorage]) -> Iterator[UntypedStorage]:
    """Nothing saw who took an address before the first budget, so the process's memory is searched for them."""
    columns = (lambda each: -private.address_of(each), UntypedStorage.nbytes, private.storage_id)
    negated_starts, sizes, owners = (np.fromiter(map(column, storages), np.int64) for column in columns)
    return itertools.compress(storages, pointed_into(negated_starts, sizes, owners, private.STORAGE_HEAD_BYTES))


def _tensors() -> Iterator[Tensor]:
    """The ordinary ones on the CPU. `isinstance` would wake lazy proxies."""
    kinds, found = {Tensor}, [Tensor]
    while found := [each for kind in found for each in kind.__subclasses__() if not private.has_own_dispatch(each)]:
        kinds.update(found)
    # An instance refers to its class. A list of all objects would itself pass the limit, where there are millions.
    tensors = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    return (each for each in tensors if each.is_cpu and private.is_ordinary(each) and each.layout is torch.strided)


def _groups(storages: list[UntypedStorage]) -> Iterator[list[UntypedStorage]]:
    ends = itertools.accumulate(_aligned(storage.nbytes()) for storage in storages)
    for _, group in itertools.groupby(zip(storages, ends, strict=True), lambda each: each[1] // _PACK):
        yield [storage for storage, _ in group]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
