"""The engine: one for the process, since spilled tensors outlive the budget that spilled them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outsize.memory import data_dependent, private, signals, splitting
from outsize.memory.blocks import SMALLEST_BLOCK, Block
from outsize.memory.calls import Call, tensors_in
from outsize.memory.errors import NoRoom
from outsize.memory.forecast import Forecast, forecast
from outsize.memory.pager import Pager
from outsize.memory.recompute import Recomputer
from outsize.memory.tiers.mapped import MappedHost
from outsize.memory.tiling import table
from outsize.memory.tiling.executor import CannotTile, Tiler

# Between small operations, memory is read no more often than this. Little can be taken in so short a time.
_SECONDS_BETWEEN_READINGS = 250e-6


@dataclass(frozen=True)
class Settings:
    """What the active budgets ask for. These alone decide the rounding: timings and readings steer exact choices.

    Attributes:
        slab_bytes: Larger operations are tiled, into slabs of at most this size. `None` forbids tiling.
        ignores_other_devices: The user said that the limit is the CPU's, so tensors elsewhere are no mistake.
    """

    slab_bytes: int | None = None
    ignores_other_devices: bool = True


class Engine:
    def __init__(self) -> None:
        self.settings = Settings()
        self.tiled_ops = 0
        self.recomputer = Recomputer(self.find, self._replay, self.exclusively)
        self.host = MappedHost()
        self.pagers = {self.host.device: Pager(self.host, self.recomputer)}
        self._lock = threading.RLock()
        self._next_reading = 0.0

    def run(self, call: Call) -> Any:
        """Run one operation within the limit."""
        expected = forecast(call)
        if expected.device not in self.pagers:
            return self._run_elsewhere(call, expected.device)
        if expected.is_small and self._is_within_limit(expected.device):
            return call.run()
        if call.op.takes_all_parameters and len(call.args[0]) > 1:
            return splitting.run_one_by_one(call, self.run)

        with self.exclusively(call):
            if expected.depends_on_data:
                expected = replace(
                    expected, new_bytes=expected.new_bytes + data_dependent.counted_bytes(call, self.run)
                )
            blocks = self._use(call.tensors)
            ingredients = self._note_ingredients(call, expected)
            self._prepare_to_write(call)
            started = time.perf_counter()
            results, slab_bytes = self._execute(call, expected, blocks, self.settings.slab_bytes)
            self._use(tensors_in(results))
            if ingredients:
                self.recomputer.record(call.op, ingredients, results, slab_bytes, time.perf_counter() - started)
            return results

    def notice(self, call: Call, tensor: Tensor) -> None:
        """Take charge of a storage that was filled outside any operation, as by `torch.load`."""
        nbytes = tensor.untyped_storage().nbytes() if private.has_plain_storage(tensor) else 0
        if nbytes >= SMALLEST_BLOCK and tensor.device in self.pagers:
            with self.exclusively(call):
                self._use([tensor])
                self.pagers[tensor.device].make_room(0, spare_bytes=nbytes)  # Another may follow.

    def _is_within_limit(self, device: torch.device) -> bool:
        if time.perf_counter() < self._next_reading:
            return True
        if self.pagers[device].free_bytes() < 0:
            return False
        self._next_reading = time.perf_counter() + _SECONDS_BETWEEN_READINGS
        return True

    def _run_elsewhere(self, call: Call, device: torch.device) -> Any:
        if device.type != "meta" and not self.settings.ignores_other_devices:
            raise RuntimeError(
                f"{call.op.func} runs on {device}, whose memory a budget cannot bound. Keep the model and the data "
                'on the CPU. Or, to bound only the memory of the process, say so: budget(..., device="cpu").'
            )
        return call.run()

    def _execute(self, call: Call, expected: Forecast, blocks: set[Block], slab: int | None) -> tuple[Any, int | None]:
        """Tile the operation if it is large, or if nothing else makes it fit. Gives the slab size that was used."""
        pager = self.pagers[expected.device]
        rule = table.rule_for(call, expected) if slab else None
        if rule and slab and (expected.total_bytes > slab or not self._fits_whole(call, expected, blocks)):
            tiler = Tiler(self, pager, call, expected, blocks, slab)
            try:
                results = rule(tiler, call)
            except CannotTile:
                del tiler
            else:
                self.tiled_ops += 1
                return results, tiler.slab_bytes
        return self._run_whole(call, expected, blocks), None

    def _run_whole(self, call: Call, expected: Forecast, blocks: set[Block]) -> Any:
        pager = self.pagers[expected.device]
        needed, to_fetch = self._needs(call, expected)
        pager.make_room(needed, blocks, spare_bytes=expected.spare_bytes)
        for block in to_fetch:
            pager.fetch(block)
        before = pager.used_bytes()
        results = call.run()
        if not any(block.parked or not block.movable for block in blocks):
            expected.learn(pager.used_bytes() - before)
        if call.op.name in table.UNINITIALISED:
            for result in tensors_in(results):
                pager.tier.touch(result.untyped_storage())
        pager.used_bytes()
        return results

    def _fits_whole(self, call: Call, expected: Forecast, blocks: set[Block]) -> bool:
        return self.pagers[expected.device].can_fit(self._needs(call, expected)[0], blocks)

    def _needs(self, call: Call, expected: Forecast) -> tuple[int, list[Block]]:
        """The room that running whole takes, and the storages to bring back for it."""
        tier = self.pagers[expected.device].tier
        in_place: dict[Block, int] = {}
        for tensor in table.tensors_read(call):
            if block := self.find(tensor):
                cost = tier.bytes_to_use_in_place(block, tensor)
                in_place[block] = min(block.nbytes, in_place.get(block, 0) + (block.nbytes if cost is None else cost))
        # A glance at a large storage is not worth fetching it. One that may be resized has to come back.
        glance = 2 if not call.op.written or (expected.results is not None and not expected.new_bytes) else 0
        to_fetch = [b for b, cost in in_place.items() if b.parked and (not glance or cost * glance > b.nbytes)]
        in_place |= {block: block.nbytes for block in to_fetch}
        return expected.new_bytes + expected.workspace_bytes + sum(in_place.values()), to_fetch

    def _prepare_to_write(self, call: Call) -> None:
        for tensor in call.written():
            if block := self.find(tensor):
                for dropped in list(block.dependents):
                    dropped.restore()
                if block.parked:
                    self.pagers[tensor.device].tier.prepare_to_write(block)
                block.writes += 1
                block.recipe = None

    def _note_ingredients(self, call: Call, expected: Forecast) -> dict[str, Any] | None:
        # A custom function's forward runs without grad mode, and may write through raw pointers.
        if not (torch.is_grad_enabled() and table.is_repeatable(call, expected)):
            return None
        return self.recomputer.note_ingredients(call, sum(result.nbytes for result in tensors_in(expected.results)))

    def _replay(self, call: Call, slab_bytes: int | None) -> Any:
        """Run an operation again just as it ran before, so that it rounds alike."""
        with self.exclusively(call):
            blocks, expected = self._use(call.tensors), forecast(call)
            if slab_bytes is None and (not self.settings.slab_bytes or self._fits_whole(call, expected, blocks)):
                results = self._run_whole(call, expected, blocks)
            else:
                results = self._execute(call, expected, blocks, slab_bytes or self.settings.slab_bytes)[0]
            self._use(tensors_in(results))
            return results

    def find(self, tensor: Tensor) -> Block | None:
        pager = self.pagers.get(tensor.device)
        return pager.find(tensor) if pager else None

    def _use(self, tensors: list[Tensor]) -> set[Block]:
        blocks = (self.pagers[tensor.device].use(tensor) for tensor in tensors if tensor.device in self.pagers)
        return {block for block in blocks if block}

    @contextmanager
    def exclusively(self, call: Call | None = None) -> Iterator[None]:
        """Keep other threads, signals and torch's own machinery out while storages move."""
        with signals.deferred(), self._lock, private.bare_kernels():
            outer_roots, self.recomputer.roots = self.recomputer.roots, call.tensors if call else []
            try:
                yield
            except NoRoom as no_room:
                assert call, "only an operation asks for room"
                raise no_room.explain(_name(call), self._advice(call)) from None
            finally:
                self.recomputer.roots = outer_roots

    def _advice(self, call: Call) -> str:
        if forecast(call).is_small:
            return ", or free some of what cannot be moved out: NumPy arrays, Python objects and tensors under 128 KiB"
        if not table.rule_for(call, forecast(call)):
            return ", or make this operation smaller, since it cannot be tiled"
        return "" if self.settings.slab_bytes else ", or allow tiling with exact=False"


def _name(call: Call) -> str:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors[:3] or tensors_in(forecast(call).results))
    return f"{call.op.func}({shapes})"
