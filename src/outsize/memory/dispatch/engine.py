"""The engine: one for the process, since spilled tensors outlive the budget that spilled them."""

import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.dispatch import foreach
from outsize.memory.dispatch.fast_path import BLOCKED, FastPath
from outsize.memory.dispatch.limits import Tiling
from outsize.memory.dispatch.lowered import NeedsLowering, run_lowered
from outsize.memory.dispatch.refusal import refusal
from outsize.memory.dispatch.runner import Runner, deferred_among
from outsize.memory.dispatch.storage_events import StorageEvents
from outsize.memory.errors import NoRoom
from outsize.memory.offload.host_pager import HostPager
from outsize.memory.offload.pager import Pager
from outsize.memory.offload.pagers import Pagers
from outsize.memory.offload.retrying import until_it_fits
from outsize.memory.offload.strays import StraySearch
from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.forecast import Forecast, forecast
from outsize.memory.policy.eviction import DEFERRED_SHARE
from outsize.memory.recompute.deferring import Deferrer, is_scalar_or_vector
from outsize.memory.recompute.recomputer import Recomputer
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers import cuda, linux
from outsize.memory.tiers.gpu import Gpu
from outsize.memory.tiers.mapped import MappedHost
from outsize.memory.tiers.portable import PortableHost
from outsize.memory.tiers.tier import UNLIMITED, HostTier, Tier
from outsize.memory.tiling.executor import Executor
from outsize.memory.tiling.plan import CannotTile, can_tile
from outsize.memory.timeline import timeline
from outsize.memory.values import Recipe, deferred_value
from outsize.runtime import private, signals, trees

CPU = torch.device("cpu")
LEAST_ROOM = 8 * MIB
# A deferred result that is pulled this often is stored after all.
_MOST_PULLS = 12
_SLAB_FOR_COPIES = 16 * MIB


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
        rooms: For each of them, what the limit as stated leaves for tensors.
        on_unbounded_device: Called before an operation on any other device. It may bound that, or raise.
        under_the_mode: Has this thread's operations come to the engine again, from inside one.
        is_inherited: This is a forked child with no supervisor. It has the mode, but no limit.
    """

    def __init__(self, host: HostTier) -> None:
        self.tilings: dict[torch.device, Tiling | None] = {}
        self.rooms: dict[torch.device, int] = {}
        self.on_unbounded_device: Callable[[torch.device, Call], None] = lambda device, call: None
        self.under_the_mode: Callable[[], AbstractContextManager[None]] = nullcontext
        self.is_inherited = False
        self._lowering: set[Operator] = set()
        self.host, self.pagers = host, Pagers()
        self.recomputer = Recomputer(self.pagers, self)
        self.runner = Runner(self.pagers, host, self.recomputer.compute)
        self.deferrer = Deferrer(self.recomputer)
        self.lock = threading.RLock()
        self._busy_thread: int | None = None
        self.fast_path = FastPath(self.pagers, self.lock, self.accept_offer)
        self.pagers[CPU] = self.host_pager = HostPager(host, self.recomputer)
        self.strays = StraySearch(self.host_pager, self.recomputer.sees_all_readers)
        self.storages = StorageEvents(self)

    @property
    def is_busy_here(self) -> bool:
        """Whether this thread is inside the engine."""
        return self._busy_thread == threading.get_ident()

    def _holds_lock(self) -> bool:
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def tier(self, device: torch.device) -> Tier:
        with self.exclusively():
            if device not in self.pagers:
                self.pagers[device] = Pager(gpu := Gpu(device, self.pagers[CPU], self._holds_lock), self.recomputer)
                gpu.stop_transfers = self.pagers[device].transfers.close
                self.pagers[CPU].upper_tiers.append(gpu)
        return self.pagers[device].tier

    def accept_offer(self) -> None:
        """Of a lower cap. Under the lock, and between two operations, since each counts on the room that it found."""
        if supervisor := self.host_pager.share.supervisor:
            supervisor.accept_offer()

    def between_operations(self, nbytes: int) -> None:
        """Before the host is asked for that much."""
        self.accept_offer()
        if not self._lowering:
            self.strays.run_if_short(nbytes + LEAST_ROOM)
            self.host_pager.report_fixed()

    # One operation

    def run(self, call: Call, *, may_lower: bool = True) -> Any:
        """Run one operation within the limit."""
        expected = _forecast(call)
        if expected.device not in self.tilings:
            self.on_unbounded_device(expected.device, call)
            if expected.device not in self.pagers:
                for tensor in call.tensors + call.hidden_tensors():
                    self.storages.expose(tensor.untyped_storage(), to_writes=bool(call.op.written))
                return call.run()
        tiling = self._tiling_for(call, expected)
        if call.op.takes_all_parameters and len(call.args[0]) > 1 and not expected.is_small:
            if not foreach.fits_together(call, expected, self.pagers, tiling):
                return foreach.run_one_by_one(call, self.run)
            tiling = None
        is_new = self.fast_path.learn(call, expected, is_large=bool(tiling and tiling.is_large(expected)))
        if is_new and (results := self.fast_path.run(call.op, call.args, call.kwargs)) is not BLOCKED:
            return results
        is_outermost = not self.is_busy_here
        if call.op.fills_results or expected.total_bytes > MIB:
            self.fast_path.streak.digest = None
        with self.exclusively(call), suppress(NeedsLowering):
            if is_outermost:
                self.pagers.note_streams()
                on_host = min(expected.new_bytes, tiling.whole_bytes if tiling else UNLIMITED)
                self.between_operations(on_host * (expected.device == CPU))
            started, pager = time.perf_counter(), self.pagers[expected.device]
            if expected.depends_on_data and call.op.count_results:
                counted_bytes = call.op.count_results(call, self._reduce)
                expected = replace(expected, new_bytes=expected.new_bytes + counted_bytes)
            may_lower = bool(may_lower and tiling and call.op.lowering and call.op not in self._lowering)
            attempt = functools.partial(self._run_and_record, call, expected, tiling, may_lower)
            # A refusal that nothing further in has met comes before the kernel, as the arguments are got ready.
            results, how = until_it_fits(self.pagers.that_may_refuse(call, expected.device), attempt)
            timeline.add(call.op.name + how, started, pager.recent_bytes(), is_operation=True)
            return results
        assert tiling
        with suppress(CannotTile):
            return self._lower(call, expected, tiling)
        return self.run(call, may_lower=False)

    def _lower(self, call: Call, expected: Forecast, tiling: Tiling) -> Any:
        """Its operations come back through the mode. Those of its own kind must not be lowered again."""
        with self.lock, self.recomputer.on_behalf_of(call), self.under_the_mode():
            self._lowering.add(call.op)
            try:
                results = run_lowered(call, expected, tiling.slab_bytes)
            finally:
                self._lowering.remove(call.op)
            self.runner.tiled_ops += not call.op.has_python_kernel
            for block in filter(None, map(self.pagers.find, tensors_in(results))):
                block.version_source = None  # A view that was taken below autograd has a version of its own.
            return results

    def _reduce(self, name: str, tensor: Tensor) -> int:
        result = self.run(Call(describe(getattr(torch.ops.aten, name).default), [tensor], {}))
        self.recomputer.compute(result.untyped_storage())
        return int(result.abs())

    def _run_and_record(
        self, call: Call, expected: Forecast, tiling: Tiling | None, may_lower: bool
    ) -> tuple[Any, str]:
        """Gives the results, and how they came about."""
        pager, recomputer = self.pagers[expected.device], self.recomputer
        if not expected.is_small:
            pager.begin(hash(call.signature))
        recomputer.begin()
        with recomputer.at_hand(call.read() + call.hidden_tensors()):
            if may_lower and tiling and not can_tile(call, expected) and expected.own_bytes > tiling.whole_bytes:
                raise NeedsLowering  # Before its deferred arguments are stored.
            call = self._with_deferred_arguments_settled(call, expected, tiling)
            blocks = self.pagers.use(call.tensors + call.hidden_tensors())
            if tiling and (results := self._defer(call, expected, blocks, tiling)) is not None:
                return results, " (deferred)"
            for tensor in call.written():
                recomputer.compute(tensor.untyped_storage())
            blocks |= self.pagers.use(call.written())
            recipe = self._note_arguments(call, expected)
            for tensor in call.written():
                self.prepare_to_write(tensor)
            results, slab_bytes, seconds = self._execute_and_note(call, expected, blocks, tiling, may_lower)
        if call.op.is_collective:
            self.pagers.hold_for(call, results, blocks)
        if recipe:
            recomputer.record(recipe._replace(slab_bytes=slab_bytes, seconds=seconds), results)
        return results, " (tiled)" * bool(slab_bytes)

    def _execute_and_note(
        self, call: Call, expected: Forecast, blocks: set[Block], tiling: Tiling | None, may_lower: bool
    ) -> tuple[Any, int | None, Callable[[], float]]:
        pager = self.pagers[expected.device]
        # A custom function's forward runs without grad mode, and may write through raw pointers.
        is_differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
        with self.pagers.computing_on(blocks):
            with pager.tier.timing(call.signature) as seconds:
                results, slab_bytes = self.runner.run(call, expected, blocks, tiling, may_lower)
            for result in tensors_in(results):
                if result.device in self.pagers and (block := self.pagers[result.device].use(result)):
                    if is_differentiated and block not in blocks and not pager.is_all_resident:
                        self.pagers[block.device].track_writes(block, result)
                    blocks.add(block)
            if not pager.is_all_resident and expected.device != CPU:
                pager.tier.note_written(filter(None, map(pager.find, tensors_in(results) + call.written())))
        return results, slab_bytes, seconds

    def make_resident(self, tensors: list[Tensor], new_bytes: Counter[torch.device]) -> set[Block]:
        """For kernels that may read and write all of these, and allocate so much on each device."""
        self.pagers.note_streams()
        self.between_operations(new_bytes[CPU])
        self.recomputer.begin()
        if not self.pagers.are_all_resident():
            with self.recomputer.paused():  # Or one would be dropped to make room for the next.
                for tensor in tensors:
                    self.recomputer.compute(tensor.untyped_storage())
                    self.prepare_to_write(tensor)
        blocks = self.pagers.use(tensors)
        for device, pager in reversed(self.pagers.items()):
            away = [
                each for each in blocks if each.device == device and each.is_offloaded and pager.tier.can_move(each)
            ]
            slack_bytes = new_bytes[device] // 4 * (device != CPU)  # They cannot be tried again.
            pager.make_room(new_bytes[device] + sum(each.nbytes for each in away), blocks, spare_bytes=slack_bytes)
            for block in away:
                until_it_fits(pager, functools.partial(pager.fetch, block, to_write=True), blocks)
        return blocks

    def prepare_to_write(self, tensor: Tensor) -> None:
        self.recomputer.prepare_to_write(tensor.untyped_storage())
        if block := self.pagers.find(tensor):
            self.pagers[block.device].prepare_to_write(block)

    def _tiling_for(self, call: Call, expected: Forecast) -> Tiling | None:
        """A copy between two devices has to suit both."""
        others = {tensor.device for tensor in call.tensors if tensor.dim()} & self.tilings.keys()
        tilings = [self.tilings.get(device) for device in (expected.device, *others)]
        return min(filter(None, tilings)) if all(tilings) else None

    # Deferring and recomputing

    def _with_deferred_arguments_settled(self, call: Call, expected: Forecast, tiling: Tiling | None) -> Call:
        """Store those that cannot be pulled. A glance at one is computed by itself."""
        for name in call.op.tables:
            if call[name].nbytes <= (tiling.slab_bytes if tiling else 0):
                self.recomputer.compute(call[name].untyped_storage())
        if not (pulled := deferred_among(call.read() + call.hidden_tensors())):
            return call
        is_tiled, glances = tiling and can_tile(call, expected), dict[int, Tensor]()
        for tensor in pulled:
            if not (value := deferred_value(storage := tensor.untyped_storage())):
                continue
            value.deferral.pulled_bytes += tensor.nbytes
            is_plain = tensor.dtype == value.deferral.geometry.dtype and not (tensor.is_conj() or tensor.is_neg())
            is_small = is_scalar_or_vector(tensor) if is_tiled else tensor.nbytes < SMALLEST_BLOCK
            is_written = any(each.untyped_storage() is storage for each in call.written())
            if is_plain and is_small and not (is_written or call.op.needs_storage or call.unusual):
                glances[id(tensor)] = self.copy(tensor)
            elif not (is_plain and is_tiled) or is_small or value.deferral.pulled_bytes > _MOST_PULLS * value.nbytes:
                self.recomputer.compute(storage)
        if not glances:
            return call
        return Call(call.op, *trees.map_only(Tensor, lambda t: glances.get(id(t), t), (tuple(call.args), call.kwargs)))

    def _defer(self, call: Call, expected: Forecast, blocks: set[Block], tiling: Tiling) -> Any:
        is_large = tiling.is_large(expected) or deferred_among(call.tensors)
        if not is_large or not can_tile(call, expected):
            return None
        if not self.deferrer.is_worth_trying(call, expected, tiling.whole_bytes // DEFERRED_SHARE):
            return None
        self.pagers[expected.device].is_all_resident = False
        for tensor in call.written():
            if not deferred_value(tensor.untyped_storage()):  # Running statistics.
                self.prepare_to_write(tensor)

        def attempt() -> Any:
            executor = Executor(self.pagers, call, expected.device, blocks, tiling.slab_bytes)
            return self.deferrer.defer(executor.with_small_arguments_at_hand(call), expected, executor)

        with self.pagers.computing_on(blocks), suppress(CannotTile):
            results = self.runner.retried(attempt, call, expected)
            self.runner.tiled_ops += results is not None
            return results
        return None

    def _note_arguments(self, call: Call, expected: Forecast) -> Recipe | None:
        if self.pagers.are_all_resident() or not _is_repeatable(call, expected):
            return None
        if not self.recomputer.is_activation(call) or not self.recomputer.may_hide():
            return None
        largest = max(result.nbytes for result in tensors_in(expected.results))
        return self.recomputer.note_arguments(call, largest, expected.device) if largest >= SMALLEST_BLOCK else None

    def replay(self, call: Call, slab_bytes: int | None) -> Any:
        with timeline.doing("recomputing"):
            expected = _forecast(call)
            if slab_bytes:
                tiling: Tiling | None = Tiling(slab_bytes, whole_bytes=0)
            elif tiling := self._tiling_for(call, expected):
                tiling = tiling._replace(whole_bytes=UNLIMITED)
            return self._run_aside(call, expected, tiling)

    def copy(self, tensor: Tensor) -> Tensor:
        call = Call(describe(torch.ops.aten.clone.default), [tensor], {})
        if value := deferred_value(tensor.untyped_storage()):
            slab_bytes = value.deferral.slab_bytes
        else:
            slab_bytes = (self.tilings.get(tensor.device) or Tiling(_SLAB_FOR_COPIES, 0)).slab_bytes
        return self._run_aside(call, _forecast(call), Tiling(slab_bytes, slab_bytes), may_store=False)

    def _run_aside(self, call: Call, expected: Forecast, tiling: Tiling | None, *, may_store: bool = True) -> Any:
        """An operation of the engine's own, in the middle of the program's."""
        pager = self.pagers[expected.device]
        was_replaying, pager.is_replaying = pager.is_replaying, True
        try:
            blocks = self.pagers.use(call.tensors)
            for block in filter(None, map(self.pagers.find, call.written())):
                pager.prepare_to_write(block)
            with self.pagers.computing_on(blocks):
                if may_store or not tiling or not deferred_among(call.tensors):
                    results = self.runner.run(call, expected, blocks, tiling)[0]
                else:
                    executor = Executor(self.pagers, call, expected.device, blocks, tiling.slab_bytes, must_pull=True)
                    results = executor.run(executor.new_plan(expected).apply_rule(call))
                blocks |= self.pagers.use(tensors_in(results))
            return results
        finally:
            pager.is_replaying = was_replaying

    def store_all(self, *, only_deferred: bool = False) -> None:
        """Give the user's tensors their bytes. Unless it is `only_deferred`, none of them is dropped again."""
        if self.is_inherited or (only_deferred and not self.recomputer.has_missing()):
            return
        with self.exclusively():
            self.recomputer.compute_all(only_deferred=only_deferred)
            if not only_deferred:
                self.recomputer.begin_era()

    # Keeping others out, and explaining a lack of room

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Gives whether it has got the lock without waiting."""
        is_idle = self.lock.acquire(blocking=False)
        try:
            if is_idle:
                self.fast_path.close_until_read()
            yield is_idle
        finally:
            if is_idle:
                self.lock.release()

    @contextmanager
    def exclusively(self, call: Call | None = None) -> Iterator[None]:
        """Keep other threads, signals and torch's own machinery out while storages move."""
        with signals.deferred(), self.lock, private.bare_kernels():
            outer, self._busy_thread = self._busy_thread, threading.get_ident()
            try:
                yield
            except NoRoom as no_room:
                if call is None:
                    raise no_room.explain("Bringing a storage back", "") from None
                expected = _forecast(call)
                raise refusal(no_room, call, expected, may_tile=bool(self._tiling_for(call, expected))) from None
            finally:
                self._busy_thread = outer
                self.fast_path.distrust_reading()


def _forecast(call: Call) -> Forecast:
    expected = forecast(call)
    device = cuda.with_index(expected.device)
    return expected if device is expected.device else replace(expected, device=device)


def _is_repeatable(call: Call, expected: Forecast) -> bool:
    """Whether running the call again on equal inputs gives equal bits, and changes nothing else."""
    is_pure = (
        call.op.is_repeatable and not call.unusual if call.op.is_repeatable is not None else can_tile(call, expected)
    )
    return bool(is_pure and tensors_in(expected.results)) and not call.get("pin_memory")
