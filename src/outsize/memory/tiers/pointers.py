"""Finding out which allocations something points into, as a conservative garbage collector does."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outsize.memory.sizes import MIB
from outsize.memory.tiers import linux, system

Addresses = NDArray[np.int64]

_WORD, _CHUNK, _SURVEY = 8, MIB // 2, 1024 * MIB
# Python's integers have digits of 30 bits, two to a word.
_DIGIT = 2**30 - 1


def pointed_into(negated_starts: Addresses, sizes: Addresses, owners: Addresses, owner_bytes: int) -> NDArray[np.bool_]:
    """For each allocation, whether the process holds an address in it, as a pointer or as Python's `int`.

    A stale address counts too. Where the system does not show the memory, all are taken to be pointed into.

    Args:
        negated_starts: As they are, they would find themselves.
        owners: Where each has a record of `owner_bytes`, whose own pointers do not count.
    """
    order, is_found = np.argsort(negated_starts)[::-1], np.zeros(len(sizes), bool)
    lowest = -int(negated_starts.max())
    starts = -(negated_starts[order] + lowest)
    ends = starts + sizes[order]
    try:
        for address, words in _words():
            for offsets in (words - lowest, (words >> 32 << 30 | words & _DIGIT) - lowest):
                at = np.flatnonzero(offsets.view(np.uint64) < int(ends[-1]))
                rank = np.searchsorted(starts, offsets[at], "right") - 1
                inside_owner = address + at * _WORD - owners[order[rank]]
                is_foreign = (offsets[at] < ends[rank]) & ((inside_owner < 0) | (inside_owner >= owner_bytes))
                is_found[order[rank[is_foreign]]] = True
    except OSError:
        is_found[:] = True
    return is_found


def _words() -> Iterator[tuple[int, Addresses]]:
    """All private memory that has been written, in chunks. Through a file, since a thread may unmap it meanwhile."""
    buffer = mmap.mmap(-1, _CHUNK)
    own = range(start := system.address_of(buffer), start + _CHUNK)
    private = [each.addresses for each in linux.mappings() if each.writable and not each.shared]
    surveys = (each[at : at + _SURVEY] for each in private for at in range(0, len(each), _SURVEY))
    runs = (
        run for each in surveys for part in linux.difference(each, [own]) for run in linux.written_since_mapped(part)
    )
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for chunk in (run[at : at + _CHUNK] for run in runs for at in range(0, len(run), _CHUNK)):
            if linux.resident_bytes(chunk):
                count = os.preadv(memory.fileno(), [memoryview(buffer)[: len(chunk)]], chunk.start)
                yield chunk.start, np.frombuffer(buffer, np.int64, count // _WORD)
