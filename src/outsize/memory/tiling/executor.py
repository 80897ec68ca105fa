"""The executor, which runs every plan within the limit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.offload.pager import Pager, Pagers
from outsize.memory.ops.calls import Call
from outsize.memory.ops.geometry import Geometry
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers.tier import Staged
from outsize.memory.tiling import slabs
from outsize.memory.tiling.double_buffering import Slab, run_double_buffered
from outsize.memory.tiling.plan import Access, Operand, Pass, TilePlan
from outsize.memory.tiling.slabs import Box, Grid
from outsize.runtime import private, signals, trees

LEAST_SLAB = MIB


class Executor:
    """Runs the plan of one call. It gives the buffers memory, which need not fit, and makes the passes."""

    def __init__(self, pagers: Pagers, call: Call, device: torch.device, blocks: set[Block], slab_bytes: int) -> None:
        self._pagers, self._pager = pagers, pagers[device]
        # A copy between devices holds slabs on both. The host comes last, since a GPU may take some of its room.
        devices = {device, *(block.device for block in blocks)}
        self._involved = [pager for device, pager in reversed(pagers.items()) if device in devices]
        self._blocks = set(blocks)
        self._buffers: dict[int, UntypedStorage] = {}
        self._written, self._may_stop_midway = call.written(), not call.op.written
        # The one place where a reading of memory can change the rounding. The other choice is to fail.
        while slab_bytes > LEAST_SLAB and not all(pager.can_fit(slab_bytes) for pager in self._involved):
            slab_bytes //= 2
        self.slab_bytes = slab_bytes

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

    def run(self, plan: TilePlan) -> Any:
        grids = plan.grids()
        results = trees.map_only(Tensor, self._with_memory, plan.results)
        for each, grid in zip(plan.passes, grids, strict=True):
            self._run_pass(each, grid)
        return results

    def _with_memory(self, tensor: Tensor) -> Tensor:
        """An argument as it is, or a view of a buffer on that buffer's storage."""
        if not tensor.is_meta:
            return tensor
        if (key := private.storage_id(meta := tensor.untyped_storage())) not in self._buffers:
            self._buffers[key] = self._pager.allocate(meta.nbytes(), self._blocks, self.slab_bytes)
            self._blocks |= self._pagers.use([Geometry.of(tensor).on(self._buffers[key])])
        return Geometry.of(tensor).on(self._buffers[key])

    def _run_pass(self, planned: Pass, grid: Grid) -> None:
        operands = [
            Operand(t if t is None else self._with_memory(t), cuts, access) for t, cuts, access in planned.operands
        ]
        blocks = [None if tensor is None else self._pagers.find(tensor) for tensor, _, _ in operands]
        for pager in self._involved:
            self._make_room(pager, grid, [block for block in blocks if block and block.device == pager.tier.device])
        self._pager.offload_and_prefetch(self._blocks)

        def compute(slab: Slab) -> None:
            # Nothing is evicted from here on, so a full disk cannot leave an in-place operation half done.
            self._pager.is_free(grid.scratch_bytes)
            planned.kernel(slab.box, *slab.pieces)
            self._pager.is_free(grid.nbytes - grid.scratch_bytes)
            if self._may_stop_midway:
                signals.deliver()

        with self._pagers.writing_parts_of(self._written):
            run_double_buffered((self._gather(grid, box, operands, blocks) for box in grid), compute)
        self._pager.used_bytes()

    def _make_room(self, pager: Pager, grid: Grid, blocks: list[Block]) -> None:
        # Weights and statistics are needed by slab after slab, so they come back once.
        small = {block for block in blocks if block.nbytes <= grid.nbytes // 8}
        to_fetch = [block for block in small if block.is_offloaded and pager.tier.can_move(block)]
        needed = grid.nbytes + sum(block.nbytes for block in to_fetch)
        if not pager.can_fit(needed, small):
            small, to_fetch, needed = set(), [], grid.nbytes
        # With room for a second slab, each one reuses the last one's memory in place of fresh pages.
        if pager.can_fit(needed, self._blocks):
            pager.make_room(needed, self._blocks, spare_bytes=grid.nbytes)
        else:
            pager.make_room(needed, small)
        for block in to_fetch:
            pager.fetch(block)

    def _stage(self, block: Block, piece: Tensor, in_use: list[Block | None]) -> Staged:
        pager = self._pagers[block.device]
        try:
            return pager.tier.stage(block, piece)
        except torch.OutOfMemoryError:  # A GPU's free memory is in pieces, and stopping could leave a write half done.
            pager.make_room(0, filter(None, in_use), spare_bytes=pager.tier.limit_bytes)
            return pager.tier.stage(block, piece)

    def _gather(self, grid: Grid, box: Box, operands: Sequence[Operand], blocks: list[Block | None]) -> Slab:
        slab = Slab(box)
        written = {block for block, operand in zip(blocks, operands, strict=True) if operand.access is not Access.READ}
        for (tensor, cuts, access), block in zip(operands, blocks, strict=True):
            piece = None if tensor is None else tensor[slabs.index(tuple(cuts), box)]
            if piece is not None and block and block.is_offloaded and piece.numel():
                staged = self._stage(block, piece, blocks)
                piece = staged.tensor
                if block in written and (staged.has_gaps or grid.revisits(cuts)):
                    slab.late_loads.append(staged)
                elif access in (Access.READ, Access.UPDATE):
                    slab.early_loads.append(staged)
                if access is not Access.READ:
                    slab.stores.append(staged)
            slab.pieces.append(piece)
        return slab
