"""The one executor of every tiled operation."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.offload.pager import Pager, Pagers
from outsize.memory.ops.calls import Call, replace
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import Geometry
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers.tier import Staged
from outsize.memory.tiling import slabs
from outsize.memory.tiling.double_buffering import Slab, run_double_buffered
from outsize.memory.tiling.slabs import Box, Cut, Grid, OperandLayout
from outsize.runtime import signals

LEAST_SLAB = MIB


class CannotTile(Exception):
    """A rule declines a call, before it has changed any argument. The operation then runs whole."""


class Access(Enum):
    """What a kernel does with an operand's piece."""

    READ = "read"
    WRITE = "write"  # The kernel fills the whole piece, and does not read it.
    UPDATE = "update"
    SUM = "sum"  # The first slab that meets a piece fills it, and any later one updates it.


class Operand(NamedTuple):
    """A tensor of a pass, and how its dimensions follow the pass's axes."""

    tensor: Tensor | None
    cuts: Sequence[Cut]
    access: Access = Access.READ


class Tiler:
    """What a rule works with: it allocates tensors that need not fit, and makes passes over them."""

    def __init__(self, pagers: Pagers, call: Call, expected: Forecast, blocks: set[Block], slab_bytes: int) -> None:
        self._pagers, self._pager, self._expected = pagers, pagers[expected.device], expected
        # A copy between devices holds slabs on both. The host comes last, since a GPU may take some of its room.
        devices = {expected.device, *(block.device for block in blocks)}
        self._involved = [pager for device, pager in reversed(pagers.items()) if device in devices]
        self._blocks = set(blocks)
        self._written, self._may_stop_midway = call.written(), not call.op.written
        self.device = expected.device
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
        return Call(call.op, replace(call.args, Tensor, at_hand), replace(call.kwargs, Tensor, at_hand))

    def results(self) -> Any:
        """Empty results, with the shapes and strides that plain PyTorch gives them."""
        return replace(self._expected.results, Tensor, self.empty_like)

    @property
    def expected_results(self) -> Any:
        return self._expected.results

    def empty_like(self, meta: Tensor) -> Tensor:
        storage = self._pager.allocate(meta.untyped_storage().nbytes(), self._blocks, self.slab_bytes)
        tensor = Geometry.of(meta).on(storage)
        if block := self._pager.use(tensor):
            self._blocks.add(block)
        return tensor

    def empty(self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format | None = None) -> Tensor:
        return self.empty_like(torch.empty(shape, dtype=dtype, device="meta", memory_format=layout))

    def sweep(
        self,
        sizes: Sequence[int],
        operands: Sequence[Operand],
        kernel: Callable[..., object],
        *,
        scratch: float = 1.0,
        grains: Sequence[int] | None = None,
    ) -> None:
        """Call `kernel(box, *pieces)` for each slab, where `box` has the slab's range on each axis.

        Args:
            sizes: The length of each axis.
            operands: The tensors, and how their dimensions follow the axes. `None` gives a piece of `None`.
            kernel: Reads and writes its pieces in place, whatever their strides.
            scratch: What the kernel allocates, as a multiple of its pieces.
            grains: Each axis is cut only at multiples of this.
        """
        if 0 in sizes:
            return
        grid = self._grid(sizes, operands, scratch, grains)
        blocks = [None if tensor is None else self._pagers.find(tensor) for tensor, _, _ in operands]
        for pager in self._involved:
            self._make_room(pager, grid, [block for block in blocks if block and block.device == pager.tier.device])
        self._pager.offload_and_prefetch(self._blocks)

        def compute(slab: Slab) -> None:
            # Nothing is evicted from here on, so a full disk cannot leave an in-place operation half done.
            self._pager.is_free(grid.scratch_bytes)
            kernel(slab.box, *slab.pieces)
            self._pager.is_free(grid.nbytes - grid.scratch_bytes)
            if self._may_stop_midway:
                signals.deliver()

        with self._pagers.writing_parts_of(self._written):
            run_double_buffered((self._gather(grid, box, operands, blocks) for box in grid), compute)
        self._pager.used_bytes()

    def _grid(
        self, sizes: Sequence[int], operands: Sequence[Operand], scratch: float, grains: Sequence[int] | None
    ) -> Grid:
        layouts = tuple(
            OperandLayout(tuple(tensor.shape), tensor.stride(), tensor.itemsize, tuple(cuts))
            for tensor, cuts, _ in operands
            if tensor is not None
        )
        grid = slabs.choose_grid(tuple(sizes), tuple(grains or [1] * len(sizes)), layouts, scratch, self.slab_bytes)
        if grid.nbytes > max(self.slab_bytes, self._expected.total_bytes):
            raise CannotTile  # It cannot be cut far enough to take less than running whole.
        return grid

    def _make_room(self, pager: Pager, grid: Grid, blocks: list[Block]) -> None:
        # Weights and statistics are needed by slab after slab, so they come back once.
        small = {block for block in blocks if block.nbytes <= grid.nbytes // 8}
        to_fetch = [block for block in small if block.offloaded and pager.tier.can_move(block)]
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
            if piece is not None and block and block.offloaded and piece.numel():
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
