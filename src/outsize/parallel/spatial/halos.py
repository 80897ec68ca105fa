"""The rows that a rank needs of a dealt storage besides its own."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.memory.ops.geometry import Geometry
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.spatial.dealt_tensor import DealtStorage
from outsize.parallel.spatial.layout import covers, overlap


class Halo:
    """Exchanges them, and gives views of the storage. All ranks make it together.

    Args:
        needs: The rows that each rank is going to ask for.
        as_one: All pieces are views of one tensor, so that they can be written to.
    """

    def __init__(
        self, storage: DealtStorage, needs: Sequence[range], group: Communicator, *, as_one: bool = False
    ) -> None:
        layout, local = self._layout, self._local = storage.layout, storage.local
        self._own, self._need = layout.rows_of(group.rank), needs[group.rank]
        self._parts = {self._own: local} if self._own else {}
        self._joined = self._own, local
        self._is_thin = not as_one and 4 * len(self._need) <= 5 * len(self._own)
        for source, target in sorted(itertools.permutations(range(group.size), 2), key=_round):
            if group.rank in (source, target) and (rows := overlap(layout.rows_of(source), needs[target])):
                if group.rank == target:
                    self._parts[rows] = local.new_empty(layout.outer, len(rows), layout.inner)
                part = self._parts[rows] if group.rank == target else _narrowed(local, self._own, rows)
                group.send_recv(part, source, target)

    def piece(self, view: Geometry) -> Tensor:
        if not (rows := self._layout.rows_under(view)):
            return self._local.new_empty(view.shape, dtype=view.dtype)
        held, values = self._with(rows)
        inner = self._layout.within(view, held)
        return values.as_strided(inner.shape, inner.strides, inner.offset)

    def write_back(self) -> None:
        held, values = self._joined
        if values is not self._local and (rows := overlap(held, self._own)):
            _narrowed(self._local, self._own, rows).copy_(_narrowed(values, held, rows))

    def _with(self, rows: range) -> tuple[range, Tensor]:
        """A thin halo is joined only to the slab at the edge."""
        if self._is_thin and covers(self._own, rows):
            return self._own, self._local
        if not covers(self._joined[0], rows := rows if self._is_thin else self._need):
            spans = [each for each in sorted(self._parts, key=lambda each: each.start) if overlap(each, rows)]
            self._joined = (
                rows,
                torch.cat([_narrowed(self._parts[each], each, overlap(each, rows)) for each in spans], 1),
            )
        return self._joined


def _narrowed(values: Tensor, held: range, rows: range) -> Tensor:
    return values.narrow(1, rows.start - held.start, len(rows))


def _round(pair: tuple[int, int]) -> tuple[int, int]:
    """Pairs of one round have no rank in common, so they exchange at the same time."""
    distance = abs(pair[0] - pair[1])
    return distance, min(pair) // distance % 2
