"""Running a tiler's plan with its slabs dealt among the ranks.

Each rank computes the slabs whose results it holds. Where a pass only reduces, each takes those whose arguments it
holds, and the results are merged. All of it follows from shapes, so every rank knows what the others do.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.geometry import Geometry
from outsize.memory.tiling import slabs
from outsize.memory.tiling.plan import Access, Pass, TilePlan
from outsize.memory.tiling.slabs import Box, Cut, Window
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.spatial.dealt_tensor import DealtStorage, DealtTensor, Runner
from outsize.parallel.spatial.halos import Halo
from outsize.parallel.spatial.layout import Layout, covers, hull, share_of
from outsize.runtime import private, trees

# An axis, and each rank's stretches of it.
Deal = tuple[int, list[list[range]]]


class DealtExecutor:
    """Runs the plan of one call.

    Attributes:
        has_gathered: Some pass could not be dealt, and every rank has run it on most of a dealt tensor.
    """

    def __init__(
        self,
        plan: TilePlan,
        given: list[DealtStorage],
        group: Communicator,
        runner: Runner,
    ) -> None:
        self._plan, self._group, self._runner = plan, group, runner
        self._dealt = {private.storage_id(each.outline): each for each in given}
        self._buffers: dict[int, Tensor] = {}
        self.has_gathered = False

    def run(self) -> Any:
        passes, self._plan.passes = self._plan.passes, []  # A kernel may refer to the plan.
        for planned in passes:
            self._place_results_of(planned)
        for planned in passes:
            self._run_pass(planned, self._deal(planned))
        return trees.map_only(Tensor, self._result, self._plan.results)

    def place(self, buffer: Tensor, dim: int, unit: tuple[int, int] | None) -> None:
        """Deal a buffer along one dimension of this view of it."""
        numel, device = buffer.untyped_storage().nbytes() // buffer.itemsize, self._plan.expected.device
        if layout := Layout.along(Geometry.of(buffer), dim, numel, self._group.size, unit):
            shape = layout.outer, len(layout.rows_of(self._group.rank)), layout.inner
            local = torch.empty(shape, dtype=buffer.dtype, device=device)
            self._dealt[_key(buffer)] = DealtStorage(layout, local, self._runner)

    def _place_results_of(self, planned: Pass) -> None:
        """Before any pass runs, since a result may be filled first, and get its dealt values later."""
        written = [each for each in _with_tensors(planned) if each[2] is not Access.READ]
        for source, dim, cut in self._cut_dimensions(planned, written=False):
            followers = [(tensor, cuts) for tensor, cuts, _ in written if _axis_of(cut) in map(_axis_of, cuts)]
            unit = self._dealt[_key(source)].layout.unit_of(Geometry.of(source), dim) if isinstance(cut, int) else None
            for tensor, cuts in followers:
                if tensor.is_meta and _key(tensor) not in self._dealt:
                    self.place(tensor, list(map(_axis_of, cuts)).index(_axis_of(cut)), unit)
            if followers:
                return

    def _cut_dimensions(self, planned: Pass, *, written: bool) -> Iterator[tuple[Tensor, int, int | Window]]:
        """The dealt operands, each with the dimension along which it is so, if the pass can cut that."""
        for tensor, cuts, access in _with_tensors(planned):
            if (access is not Access.READ) == written and (storage := self._dealt.get(_key(tensor))):
                dim = storage.layout.dim_of(Geometry.of(tensor))
                if dim is not None and (cut := cuts[dim]) is not None:
                    yield tensor, dim, cut

    def _deal(self, planned: Pass) -> Deal | None:
        ranks = range(self._group.size)
        for tensor, dim, cut in (
            each for side in (True, False) for each in self._cut_dimensions(planned, written=side)
        ):
            if isinstance(cut, Window):
                deal = cut.axis, [[*filter(None, [share_of(planned.sizes[cut.axis], n, len(ranks))])] for n in ranks]
            else:
                layout, view = self._dealt[_key(tensor)].layout, Geometry.of(tensor)
                deal = cut, [layout.stretches(view, dim, rank) for rank in ranks]
            if all(
                self._may_write(each, planned, deal) for each in _with_tensors(planned) if each[2] is not Access.READ
            ):
                return deal
        return None

    def _may_write(self, operand: Any, planned: Pass, deal: Deal) -> bool:
        (tensor, cuts, access), axis = operand, deal[0]
        if not (storage := self._dealt.get(_key(tensor))):
            return bool(planned.merge) and access is not Access.WRITE and axis not in map(_axis_of, cuts)
        needs = _rows_needed(storage.layout, operand, planned, deal)
        are_own = all(covers(storage.layout.rows_of(rank), rows) for rank, rows in enumerate(needs))
        return are_own and axis in map(_axis_of, cuts) and planned.grains[axis] == 1

    def _run_pass(self, planned: Pass, deal: Deal | None) -> None:
        halos, written = self._halos(planned, deal)
        wholes = [None if t is None or _key(t) in halos else self._with_memory(t) for t, _, _ in planned.operands]
        is_merged = [bool(deal) and each.access is not Access.READ for each in planned.operands]
        own = [
            t if t is None or not merged else torch.zeros_like(t) for t, merged in zip(wholes, is_merged, strict=True)
        ]
        for box in self._own_slabs(planned, deal):
            pieces = [
                halos[_key(tensor)].piece(slabs.piece_of(Geometry.of(tensor), cuts, box))
                if whole is None and tensor is not None
                else whole if whole is None else whole[slabs.index(tuple(cuts), box)]
                for (tensor, cuts, _), whole in zip(planned.operands, own, strict=True)
            ]  # fmt: skip
            planned.kernel(box, *pieces)
        for halo in written:
            halo.write_back()
        merged: Any = [each for each in zip(wholes, own, planned.operands, strict=True) if each[0] is not each[1]]
        if merged and planned.merge:
            planned.merge(self._group.add_partials, [total for _, total, _ in merged])
            for whole, total, operand in merged:
                whole.add_(total) if operand.access is Access.UPDATE else whole.copy_(total)

    def _halos(self, planned: Pass, deal: Deal | None) -> tuple[dict[int, Halo], list[Halo]]:
        """For each dealt storage, and those that are written."""
        needs, written = defaultdict[int, list[list[range]]](list), set()
        for operand in _with_tensors(planned):
            if storage := self._dealt.get(key := _key(operand[0])):
                needs[key].append(_rows_needed(storage.layout, operand, planned, deal))
                self.has_gathered |= not deal and 2 * len(needs[key][-1][0]) > storage.layout.rows
                if operand[2] is not Access.READ:
                    written.add(key)
        halos = {
            key: Halo(self._dealt[key], [*map(hull, zip(*own, strict=True))], self._group, as_one=key in written)
            for key, own in needs.items()
        }
        return halos, [halos[key] for key in halos if key in written]

    def _own_slabs(self, planned: Pass, deal: Deal | None) -> Iterator[Box]:
        extents = planned.grid(self._plan.slab_bytes).extents
        spans = [
            deal[1][self._group.rank] if deal and axis == deal[0] else [range(n)]
            for axis, n in enumerate(planned.sizes)
        ]
        cut = (
            [span[at : at + n] for span in own for at in range(0, len(span), n)]
            for own, n in zip(spans, extents, strict=True)
        )
        return itertools.product(*cut)

    def _with_memory(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if (key := _key(tensor)) not in self._buffers:
            numel = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._buffers[key] = torch.empty(numel, dtype=tensor.dtype, device=self._plan.expected.device)
        return self._buffers[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _result(self, tensor: Tensor) -> Tensor:
        storage = self._dealt.get(_key(tensor))
        return DealtTensor.on(storage, Geometry.of(tensor)) if storage else self._with_memory(tensor)


def _rows_needed(layout: Layout, operand: Any, planned: Pass, deal: Deal | None) -> list[range]:
    """By each rank."""
    view, everything = Geometry.of(operand[0]), tuple(map(range, planned.sizes))
    if not deal:
        return [layout.rows_under(view)] * layout.ranks
    axis, shares = deal
    boxes = ([(*everything[:axis], stretch, *everything[axis + 1 :]) for stretch in own] for own in shares)
    return [hull([layout.rows_under(slabs.piece_of(view, operand[1], box)) for box in own]) for own in boxes]


def _with_tensors(planned: Pass) -> list[Any]:
    return [each for each in planned.operands if each.tensor is not None]


def _axis_of(cut: Cut) -> int | None:
    return cut.axis if isinstance(cut, Window) else cut


def _key(tensor: Tensor) -> int:
    return private.storage_id(tensor.untyped_storage())
