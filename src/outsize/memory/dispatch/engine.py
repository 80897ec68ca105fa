"""The engine: one for the process, since spilled tensors outlive the budget that spilled them."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.dispatch.fast_path import BLOCKED, FastPath
from outsize.memory.dispatch.limits import Tiling
from outsize.memory.dispatch.untiled import UntiledCall
from outsize.memory.errors import NoRoom
from outsize.memory.offload.pager import Pager, Pagers
from outsize.memory.offload.recompute import Recomputer
from outsize.memory.offload.transfers import TransferQueue
from outsize.memory.operators import describe
from outsize.memory.ops import addresses, foreach
from outsize.memory.ops.addresses import Loan, Use
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.forecast import Forecast, forecast
from outsize.memory.ops.geometry import bytes_of
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.memory.tiers import cuda, linux
from outsize.memory.tiers.forks import forks
from outsize.memory.tiers.gpu import Gpu
from outsize.memory.tiers.mapped import MappedHost
from outsize.memory.tiers.portable import PortableHost
from outsize.memory.tiers.tier import UNLIMITED, HostTier, Tier
from outsize.memory.tiling.executor import Executor
from outsize.memory.tiling.plan import CannotTile, TilePlan, can_tile
from outsize.memory.timeline import timeline
from outsize.runtime import private, signals

CPU = torch.device("cpu")


@functools.cache
def engine() -> "Engine":
    private.load_lazy_modules()
    wants_portable = os.environ.get("OUTSIZE_PORTABLE", "") not in ("", "0")
    can_map = sys.platform == "linux" and not wants_portable and linux.can_map_over_memory()
    return Engine(MappedHost() if can_map else PortableHost())


class Engine:
    """Runs operations within the limits of its pagers.

    Attributes:
        tilings: For each device that a budget bounds, how to tile there. `None` forbids it.
        on_unbounded_device: Called before an operation on any other device. It may bound that, or raise.
        is_inherited: This is a forked child, such as a loader's worker. It has the mode, but not the budget.
    """

    def __init__(self, host: HostTier) -> None:
        self.tilings: dict[torch.device, Tiling | None] = {}
        self.on_unbounded_device: Callable[[torch.device, Call], None] = lambda device, call: None
        self.tiled_ops, self.is_inherited = 0, False
        self.host, self.pagers = host, Pagers()
        self.recomputer = Recomputer(self.pagers.find, self._replay, self.exclusively)
        self._lock = threading.RLock()
        self._is_busy, self._forking = False, ExitStack()
        self.fast_path = FastPath(self.pagers, self._lock)
        self._add(host)
        addresses.watch_resizing(self._before_resizing)
        addresses.watch_loans(self._minds_loans_of, self._lend)
        if sys.platform != "win32":
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_forked_child
            )

    def tier(self, device: torch.device) -> Tier:
        with self.exclusively():
            if device not in self.pagers:
                self._add(gpu := Gpu(device, self.pagers[CPU]))
                gpu.stop_transfers = self.pagers[device].transfers.close
                self.pagers[CPU].upper_tiers.append(gpu)
        return self.pagers[device].tier

    def _add(self, tier: Tier) -> None:
        self.pagers[tier.device] = Pager(tier, self.recomputer)

    def _before_fork(self) -> None:
        self._forking.enter_context(self._lock)
        self._forking.enter_context(forks.forking(is_shared=self.host.has_spilled()))
        self.host.prepare_to_fork()

    def _after_fork(self) -> None:
        self._forking.pop_all().close()

    def _in_forked_child(self) -> None:
        self._after_fork()
        self.is_inherited = True
        self.host.detach_from_parent()
        for pager in self.pagers.values():
            pager.transfers = TransferQueue(pager.tier)  # Its thread stayed with the parent.

    # One operation

    def run(self, call: Call) -> Any:
        """Run one operation within the limit."""
        expected = _forecast(call)
        if expected.device not in self.tilings:
            self.on_unbounded_device(expected.device, call)
            if expected.device not in self.pagers:
                return call.run()
        if call.op.takes_all_parameters and len(call.args[0]) > 1 and not expected.is_small:
            return foreach.run_one_by_one(call, self.run)
        tiling = self._tiling_for(call, expected)
        is_new = self.fast_path.learn(call, expected, tiling.whole_bytes if tiling else UNLIMITED)
        if is_new and (results := self.fast_path.run(call.op, call.args, call.kwargs)) is not BLOCKED:
            return results
        with self.exclusively(call):
            started, pager = time.perf_counter(), self.pagers[expected.device]
            if expected.depends_on_data and call.op.count_results:
                counted_bytes = call.op.count_results(call, self._reduce)
                expected = replace(expected, new_bytes=expected.new_bytes + counted_bytes)
            results, was_tiled = self._run_and_record(call, expected, tiling)
            timeline.add(call.op.name + " (tiled)" * was_tiled, started, pager.used_bytes(), is_operation=True)
            return results

    def _reduce(self, name: str, tensor: Tensor) -> int:
        return int(self.run(Call(describe(getattr(torch.ops.aten, name).default), [tensor], {})).abs())

    def _run_and_record(self, call: Call, expected: Forecast, tiling: Tiling | None) -> tuple[Any, bool]:
        pager = self.pagers[expected.device]
        if not expected.is_small:
            pager.begin(hash(call.signature))
        blocks = self.pagers.use(call.tensors + call.hidden_tensors())
        # A custom function's forward runs without grad mode, and may write through raw pointers.
        is_differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
        recipe_inputs = self._note_recipe_inputs(call, expected)
        for tensor in call.written():
            if block := self.pagers.find(tensor):
                self.pagers[block.device].prepare_to_write(block)
        with self.pagers.computing_on(blocks):
            with pager.tier.stopwatch() as seconds:
                results, slab_bytes = self._execute(call, expected, blocks, tiling)
            for result in tensors_in(results):
                if result.device in self.pagers and (block := self.pagers[result.device].use(result)):
                    if is_differentiated and block not in blocks and not pager.is_all_resident:
                        self.pagers[block.device].track_writes(block, result)
                    blocks.add(block)
        if call.op.is_collective:  # Its threads go on using the memory after it has returned.
            for block in blocks:
                self.pagers[block.device].leave_in_place(block)
        if recipe_inputs:
            self.recomputer.record(call.op, recipe_inputs, results, slab_bytes, seconds)
        return results, bool(slab_bytes)

    def _tiling_for(self, call: Call, expected: Forecast) -> Tiling | None:
        """A copy between two devices has to suit both."""
        others = {tensor.device for tensor in call.tensors if tensor.dim()} & self.tilings.keys()
        tilings = [self.tilings.get(device) for device in (expected.device, *others)]
        return min(filter(None, tilings)) if all(tilings) else None

    def _execute(
        self, call: Call, expected: Forecast, blocks: set[Block], tiling: Tiling | None
    ) -> tuple[Any, int | None]:
        """Tile the operation if it is large, or if nothing else makes it fit. Gives the slab size that was used."""
        is_large = tiling and expected.total_bytes > tiling.whole_bytes
        wants_tiles = is_large or not UntiledCall(self.pagers, call, expected, blocks).fits()
        if tiling and wants_tiles and can_tile(call, expected):

            def tile() -> tuple[Any, int]:
                executor = Executor(self.pagers, call, expected.device, blocks, tiling.slab_bytes)
                plan = TilePlan.of(executor.with_small_arguments_at_hand(call), expected, executor.slab_bytes)
                return executor.run(plan), plan.slab_bytes

            try:
                # One that has begun to write cannot start again.
                outcome = tile() if call.op.written else self._until_it_fits(tile, expected, set())
            except CannotTile:
                pass
            else:
                self.tiled_ops += 1
                return outcome
        return self._run_whole(call, expected, blocks), None

    def _run_whole(self, call: Call, expected: Forecast, blocks: set[Block]) -> Any:
        return self._until_it_fits(lambda: UntiledCall(self.pagers, call, expected, blocks).run(), expected, blocks)

    def _until_it_fits(self, attempt: Callable[[], Any], expected: Forecast, keep: set[Block]) -> Any:
        """A GPU's allocator refuses what would pass the limit, such as a workspace that no forecast saw."""
        pager = self.pagers[expected.device]
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError as error:
                if pager.tier.limit_bytes == UNLIMITED:
                    raise
                refused = cuda.bytes_refused(error)
            free = pager.free_bytes()
            wanted = 2 * max(free, 0) + refused + pager.tier.margin
            pager.make_room(0, keep, spare_bytes=wanted)
            if pager.free_bytes() <= free:
                raise pager.no_room(wanted, keep)
            expected.learn(min(wanted, pager.free_bytes()))

    # Recomputing

    def _note_recipe_inputs(self, call: Call, expected: Forecast) -> dict[str, Any] | None:
        if self.pagers.are_all_resident() or not (torch.is_grad_enabled() and _is_repeatable(call, expected)):
            return None
        return self.recomputer.note_recipe_inputs(call, sum(result.nbytes for result in tensors_in(expected.results)))

    def _replay(self, call: Call, slab_bytes: int | None) -> Any:
        """Run an operation again just as it ran before, so that it rounds alike."""
        with self.exclusively(call), timeline.doing("recomputing"):
            blocks, expected = self.pagers.use(call.tensors), _forecast(call)
            if slab_bytes:
                tiling: Tiling | None = Tiling(slab_bytes, whole_bytes=0)
            elif tiling := self._tiling_for(call, expected):
                tiling = tiling._replace(whole_bytes=UNLIMITED)
            with self.pagers.computing_on(blocks):
                results = self._execute(call, expected, blocks, tiling)[0]
                blocks |= self.pagers.use(tensors_in(results))
            return results

    # What happens to storages outside any operation

    def notice(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """A storage has a new tensor on it. With `set_`, it may have been filled outside any operation."""
        if (pager := self.pagers.get(args[0].device)) is None or (pager.is_all_resident and op.name != "set_"):
            return
        if _is_large(args[0]):
            with self.exclusively(Call(op, args, kwargs)):
                if (block := pager.find(args[0])) and block.version_source is not None:
                    pager.transfers.forget(block)
                    block.version_source = None
                    if op.name == "_unsafe_view":  # It takes the place of its argument.
                        pager.track_writes(block, result)
                if op.name == "set_":
                    pager.adopt_filled(result)

    def allocate(self, nbytes: int, device: torch.device) -> UntypedStorage | None:
        """A bare storage for the user's code, or `None` if it is of no concern."""
        device = cuda.with_index(device)
        if nbytes < SMALLEST_BLOCK or device not in self.tilings or self.is_inherited:
            return None
        with self._lock:
            if self._is_busy:
                return None
            with self.exclusively():
                return self.pagers[device].allocate(nbytes, (), 0)

    def _before_resizing(self, storage: UntypedStorage, nbytes: int) -> None:
        if not self.is_inherited and storage.resizable() and storage.nbytes() >= SMALLEST_BLOCK:
            with self.exclusively():
                if block := self.pagers.find(bytes_of(storage)):
                    self.pagers[block.device].give_up(block, keep_bytes=nbytes > 0)

    def _minds_loans_of(self, owner: Tensor | UntypedStorage) -> bool:
        if self.is_inherited or not isinstance(owner, Tensor | UntypedStorage):
            return False
        with private.bare_kernels():
            is_large = _is_large(owner) if isinstance(owner, Tensor) else owner.nbytes() >= SMALLEST_BLOCK
            return is_large and owner.device in self.pagers

    def _lend(self, tensor: Tensor, use: Use, loan: tuple[int, Loan]) -> None:
        with private.bare_kernels():
            pager, storage = self.pagers[tensor.device], tensor.untyped_storage()
        if pager.tier.keeps_addresses and use is Use.SAVING:
            return
        # Where the address needs no loan, a loader's thread does not wait for the lock.
        if pager.tier.keeps_addresses or use is Use.ARRAY:
            pager.registry.handed_out.add(storage)
            if private.storage_id(storage) not in pager.registry.blocks:
                return
        with self.exclusively():
            pager.lend(tensor, use, loan)

    @contextmanager
    def exclusively(self, call: Call | None = None) -> Iterator[None]:
        """Keep other threads, signals and torch's own machinery out while storages move."""
        with signals.deferred(), self._lock, private.bare_kernels():
            outer = self.recomputer.roots, self._is_busy
            self.recomputer.roots, self._is_busy = call.tensors if call else [], True
            try:
                yield
            except NoRoom as no_room:
                if call is None:
                    raise no_room.explain("Bringing a storage back", "") from None
                raise no_room.explain(_name(call), self._advice(call), self._whole_bytes(call)) from None
            finally:
                self.recomputer.roots, self._is_busy = outer
                self.fast_path.distrust_reading()

    def _whole_bytes(self, call: Call) -> int:
        """Of an operation that has to run in one piece."""
        expected = _forecast(call)
        if self._tiling_for(call, expected) and can_tile(call, expected):
            return 0
        return sum(tensor.nbytes for tensor in call.read()) + expected.new_bytes + expected.workspace_bytes

    def _advice(self, call: Call) -> str:
        expected = _forecast(call)
        if expected.is_small:
            return ", or free some of what cannot be moved out: NumPy arrays, Python objects and tensors under 128 KiB"
        if not can_tile(call, expected):
            return ", or make this operation smaller, since it cannot be tiled"
        return "" if self._tiling_for(call, expected) else ", or allow tiling with exact=False"


def _forecast(call: Call) -> Forecast:
    expected = forecast(call)
    device = cuda.with_index(expected.device)
    return expected if device is expected.device else replace(expected, device=device)


def _is_repeatable(call: Call, expected: Forecast) -> bool:
    """Whether running the call again on equal inputs gives equal bits, and changes nothing else."""
    is_pure = call.op.is_repeatable and not call.op.is_random
    return is_pure and bool(tensors_in(expected.results)) and can_tile(call, expected)


def _is_large(tensor: Tensor) -> bool:
    return private.is_ordinary(tensor) and tensor.untyped_storage().nbytes() >= SMALLEST_BLOCK


def _name(call: Call) -> str:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors[:3] or tensors_in(forecast(call).results))
    return f"{call.op.func}({shapes})"
