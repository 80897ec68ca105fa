"""Where a kernel method works: on a device, inside a limit, a block at a time, and telling how far it is."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from outsize.kernel.kernels import Against
from outsize.kernel.rows import Rows
from outsize.memory import room
from outsize.memory.budget import Budget, budget, checked_device
from outsize.memory.errors import BudgetError
from outsize.memory.sizes import MIB, format_size
from outsize.runtime import private
from outsize.runtime.log import logger

# On a CPU, a block that stays in the cache is the fastest.
_CPU_BLOCK_BYTES, _GPU_BLOCK_BYTES = 4 * MIB, 256 * MIB
_BLOCKS_AT_ONCE, _LEAST_ROWS = 8, 16
_SECONDS_BETWEEN_LINES = 10


class Workspace:
    """The device, the size of blocks and the progress of one fit."""

    def __init__(self, name: str, scope: Budget, device: torch.device) -> None:
        self._name, self._scope, self.device, self._stage = name, scope, device, ""
        self._block_bytes = _CPU_BLOCK_BYTES if device.type == "cpu" else _GPU_BLOCK_BYTES
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def require(self, nbytes: int, purpose: str, advice: str = ", or lower `n_components`") -> None:
        """Room for that on the device, and for the blocks beside it."""
        if self.device.type == "cpu":
            room.require_room(nbytes + _BLOCKS_AT_ONCE * self._block_bytes, purpose, advice)
            room.make_room(nbytes + _BLOCKS_AT_ONCE * self._block_bytes)
        elif (free := self._scope.limit_bytes - self._scope.held_bytes() - nbytes) < _BLOCKS_AT_ONCE * MIB:
            needed = self._scope.limit_bytes - free + _BLOCKS_AT_ONCE * MIB
            raise BudgetError(f"{purpose} needs {format_size(nbytes)}.", needed, alternatives=advice)
        else:
            self._block_bytes = min(self._block_bytes, free // _BLOCKS_AT_ONCE)

    def blocks(self, rows: Rows, against: Against, width: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Each part of the kernel matrix. `width` is that of anything wider that is made of it."""
        widest = max(len(against), width, 2 * rows.columns)
        for span, block in rows.blocks(max(_LEAST_ROWS, self._block_bytes // (widest * against.dtype.itemsize))):
            yield span, against(block)
            self._show(f"{span.stop / len(rows):.0%} of a pass")

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def tell(self, stage: str) -> None:
        self._stage = stage
        self._show("")

    def _show(self, detail: str) -> None:
        if (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            logger.info("  ".join(filter(None, [self._name, self._stage, detail])))


@contextmanager
def workspace(name: str, memory: int | str, device: str | None) -> Iterator[Workspace]:
    """All sizes are known beforehand, so the engine need not watch each operation."""
    named = checked_device(device or "cpu")
    with budget(memory, device=named) as scope, torch.no_grad(), ExitStack() as stack:
        if named.type in ("cpu", "cuda"):
            stack.enter_context(private.without_modes())
            stack.enter_context(torch.autocast(named.type, enabled=False))
        yield Workspace(name, scope, named)
