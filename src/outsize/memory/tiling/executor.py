"""The executor, which runs every plan within the limit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.offload.pager import Pager
from outsize.memory.offload.pagers import Pagers
from outsize.memory.offload.retrying import until_it_fits
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import Geometry, bytes_of
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers.tier import Staged
from outsize.memory.tiling import fusion, slabs
from outsize.memory.tiling.double_buffering import Slab, run_double_buffered
from outsize.memory.tiling.plan import Access, CannotTile, Operand, Pass, TilePlan
from outsize.memory.tiling.slabs import Box, Grid
from outsize.memory.values import deferred_value
from outsize.runtime import private, signals, trees

LEAST_SLAB = MIB
# A fused pass may take this many slabs' memory, if that cuts its work to this share.
_WIDEST, _WORTH_WIDENING = 3, 0.6


def can_start_again(call: Call) -> bool:
    """Whether all that it writes is small enough to be put back, as a norm's running statistics are."""
    return all(tensor.untyped_storage().nbytes() < SMALLEST_BLOCK for tensor in call.written())


class Executor:
    """Runs the plan of one call. It gives the buffers memory, which need not fit, and makes the passes."""

    def __init__(
        self,
        pagers: Pagers,
        call: Call,
        device: torch.device,
        blocks: set[Block],
        slab_bytes: int,
        *,
        must_pull: bool = False,
    ) -> None:
        self._pagers, self._pager = pagers, pagers[device]
        # A copy between devices holds slabs on both. The host comes last, since a GPU may take some of its room.
        devices = {device, *(block.device for block in blocks)}
        self._involved = [pager for device, pager in reversed(pagers.items()) if device in devices]
        self._blocks, self._given = set(blocks), blocks
        self._must_pull = must_pull
        self._in_use: list[Block] = []
        self._buffers: dict[int, UntypedStorage] = {}
        self._written, self._may_stop_midway = call.written(), not call.op.written
        self._may_start_again = can_start_again(call)
        # A reading of memory changes the rounding only where the planned slab cannot fit at all: here and in `_grid`.
        while slab_bytes > LEAST_SLAB and not all(pager.can_fit(slab_bytes) for pager in self._involved):
            slab_bytes //= 2
        self.slab_bytes, self._widest_bytes = slab_bytes, _WIDEST * slab_bytes

    def with_small_arguments_at_hand(self, call: Call) -> Call:
        """Rules read scalars and statistics directly, and those may lie in a storage that a GPU cannot reach."""

        def at_hand(tensor: Tensor) -> Tensor:
            block = self._pagers.find(tensor) if 0 < tensor.nbytes < SMALLEST_BLOCK else None
            if not block or (tier := self._pagers[block.device].tier).bytes_to_use_in_place(block, tensor) is not None:
                return tensor
            if any(tensor is target for target in call.written()):
                return tensor
            (staged := tier.stage(block, tensor)).load()
            return staged.tensor

        if all(pager.tier.device.type == "cpu" for pager in self._involved):
            return call
        return Call(call.op, trees.map_only(Tensor, at_hand, call.args), trees.map_only(Tensor, at_hand, call.kwargs))

    def new_plan(self, expected: Forecast) -> TilePlan:
        """A deferred kernel may keep its plan, which therefore must not refer to this and its storages."""
        pager = self._pager
        # About half of a trial's memory is in use at once.
        return TilePlan(expected, self.slab_bytes, lambda nbytes: pager.make_room(nbytes // 2, spare_bytes=nbytes))

    def bind(self, storages: dict[int, UntypedStorage]) -> None:
        """By their ids, the storages of a plan that stand for these."""
        self._buffers |= storages

    def run(self, plan: TilePlan) -> Any:
        passes = [self._bound(each, self._as_argument) for each in plan.passes]
        plan.passes = []  # A kernel may refer to the plan, and such a cycle would keep the tensors alive.
        grids = [self._grid(each, plan) for each in passes]
        oversized = [grid.nbytes for grid, nbytes in grids if grid.nbytes > max(nbytes, LEAST_SLAB)]
        if oversized and not self._must_pull and not self._pager.can_fit(max(oversized)):
            raise CannotTile  # It cannot be cut far enough.
        for each, grid in zip(passes, grids, strict=True):
            self._run_pass(self._bound(each, self.with_memory), *grid)
        return trees.map_only(Tensor, self.with_memory, plan.results)

    def require_pullable(self, planned: Pass, plan: TilePlan) -> None:
        """Raise `CannotTile` for a pass that is to be put off, if it could not be run later."""
        self._grid(self._bound(planned, self._as_argument), plan)

    def with_memory(self, tensor: Tensor) -> Tensor:
        """An argument as it is, or a view of a buffer on that buffer's storage."""
        if tensor.is_meta and (key := private.storage_id(meta := tensor.untyped_storage())) not in self._buffers:
            allocate = functools.partial(self._pager.allocate, meta.nbytes(), self._blocks, self.slab_bytes)
            self._buffers[key] = until_it_fits(self._pager, allocate)
            self._blocks |= self._pagers.use([Geometry.of(tensor).on(self._buffers[key])])
        return self._as_argument(tensor)

    def _as_argument(self, tensor: Tensor) -> Tensor:
        storage = self._buffers.get(private.storage_id(tensor.untyped_storage()))
        return tensor if storage is None else Geometry.of(tensor).on(storage)

    def _bound(self, planned: Pass, bind: Callable[[Tensor], Tensor]) -> Pass:
        operands = (Operand(t if t is None else bind(t), cuts, access) for t, cuts, access in planned.operands)
        return planned._replace(operands=tuple(operands))

    def _grid(self, planned: Pass, plan: TilePlan) -> tuple[Grid, int]:
        """And the memory that it was chosen for."""
        if not fusion.pulls(planned):
            return plan.checked(planned.grid(self.slab_bytes)), self.slab_bytes
        grid, wide = (fusion.fused_grid(planned, each) for each in (self.slab_bytes, self._widest_bytes))
        # A product is slow on few rows, and a line that is cut is computed again and again.
        if (wide.work < _WORTH_WIDENING * grid.work or grid.nbytes > self.slab_bytes) and self._pager.can_fit(
            wide.nbytes
        ):
            grid = wide
        is_too_large = grid.nbytes > max(self._widest_bytes, LEAST_SLAB)
        if not self._must_pull and (is_too_large or grid.work > fusion.work_if_stored(planned, self.slab_bytes)):
            raise CannotTile  # It may be tiled once its arguments are stored.
        return grid, self._widest_bytes if grid is wide else self.slab_bytes

    def _run_pass(self, planned: Pass, grid: Grid, slab_bytes: int) -> None:
        blocks = [None if tensor is None else self._pagers.find(tensor) for tensor, _, _ in planned.operands]
        touched, kept = list(filter(None, blocks)), {each for at in planned.tables if (each := blocks[at])}
        if fusion.pulls(planned):
            touched = list(self._pagers.use([bytes_of(each) for each in fusion.storages_of(planned)]))
            self._blocks.update(touched)
            kept = self._pagers.use([bytes_of(each) for each in fusion.kept_whole(planned, grid, slab_bytes)])
        for pager in self._involved:
            self._make_room(pager, grid, [block for block in touched if block.device == pager.tier.device], kept)
        for block, operand in zip(blocks, planned.operands, strict=True):
            if block and operand.access is not Access.READ:
                self._pagers[block.device].transfers.forget(block)  # It may have come with a copy.
        self._pager.lookahead.offload_and_prefetch(self._blocks)
        self._in_use = touched

        # A sum that was refused memory may be half updated. An in-place kernel is refused before it writes.
        is_sum = any(each.access in (Access.UPDATE, Access.SUM) for each in planned.operands) and self._may_start_again

        def run_kernels(slab: Slab) -> None:
            with self._pager.tier.kernels():
                slab.program.run(planned.kernel, slab.box, slab.pieces)

        def compute(slab: Slab) -> None:
            if self._pager.tier.device.type == "cpu":
                # Nothing is evicted from here on, so a full disk cannot leave an in-place operation half done.
                self._pager.is_free(grid.scratch_bytes)
                run_kernels(slab)
                self._pager.is_free(grid.nbytes - grid.scratch_bytes)
            elif is_sum:
                run_kernels(slab)
            else:
                until_it_fits(self._pager, lambda: run_kernels(slab), touched)
            if self._may_stop_midway:
                signals.deliver()

        with self._pagers.computing_on(set(touched) - self._given), self._pagers.writing_parts_of(self._written):
            run_double_buffered((self._gather(grid, box, planned.operands, blocks) for box in grid), compute)
        self._pager.used_bytes()

    def _make_room(self, pager: Pager, grid: Grid, blocks: list[Block], kept: set[Block]) -> None:
        # Weights and statistics are needed by slab after slab, so they come back once.
        for small in ({each for each in blocks if each.nbytes <= grid.nbytes // 8 or each in kept}, kept & {*blocks}):
            to_fetch = [block for block in small if block.is_offloaded and pager.tier.can_move(block)]
            needed = grid.nbytes + sum(each.nbytes for each in to_fetch) - sum(each.nbytes for each in kept & small)
            if pager.can_fit_now(needed, small):
                break
        # With room for a second slab, each one reuses the last one's memory in place of fresh pages.
        if pager.can_fit_now(needed, self._blocks):
            pager.make_room(needed, self._blocks, spare_bytes=grid.nbytes)
        else:
            pager.make_room(needed, small)
        for block in to_fetch:
            until_it_fits(pager, functools.partial(pager.fetch, block), small)

    def _stage(self, block: Block, piece: Tensor) -> Staged:
        pager = self._pagers[block.device]
        return until_it_fits(pager, lambda: pager.tier.stage(block, piece), self._in_use)

    def _gather(self, grid: Grid, box: Box, operands: Sequence[Operand], blocks: list[Block | None]) -> Slab:
        def load(storage: UntypedStorage, view: Geometry) -> Tensor:
            block = self._pagers.find(piece := view.on(storage))
            if not (block and block.is_offloaded and piece.numel()):
                return piece
            early_loads.append(staged := self._stage(block, piece))
            return staged.tensor

        early_loads: list[Staged] = []
        slab = Slab(box, fusion.SlabProgram(load), early_loads=early_loads)
        is_fused = any(each.tensor is not None and deferred_value(each.tensor.untyped_storage()) for each in operands)
        written = {block for block, operand in zip(blocks, operands, strict=True) if operand.access is not Access.READ}
        for (tensor, cuts, access), block in zip(operands, blocks, strict=True):
            if is_fused and tensor is not None and access is Access.READ and block not in written - {None}:
                view = slabs.piece_of(Geometry.of(tensor), cuts, box)
                slab.pieces.append(slab.program.piece(tensor.untyped_storage(), view))
                continue
            piece = None if tensor is None else tensor[slabs.index(tuple(cuts), box)]
            if piece is not None and block and block.is_offloaded and piece.numel():
                staged = self._stage(block, piece)
                piece = staged.tensor
                if block in written and (staged.has_gaps or grid.revisits(cuts)):
                    slab.late_loads.append(staged)
                elif access in (Access.READ, Access.UPDATE):
                    slab.early_loads.append(staged)
                if access is not Access.READ:
                    slab.stores.append(staged)
            slab.pieces.append(piece)
        return slab
