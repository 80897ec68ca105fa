"""The last resort on the CPU: a kernel runs whole on mapped files, while a thread drops the pages it touches."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.offload.collectives import Collective, may_wait_for
from outsize.memory.offload.pager import Pager
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import Geometry, bytes_of
from outsize.memory.sizes import GIB, MIB, SMALLEST_BLOCK
from outsize.memory.tiers.sweeper import sweeping
from outsize.memory.tiers.tier import HostTier
from outsize.memory.tiling import passes
from outsize.runtime import private, trees

# The kernel gets all the room that can be had, up to the second. Less than the first could not be held.
_LEAST_ROOM, _AMPLE_ROOM = 48 * MIB, GIB
# The scratch file has room for that many times a call's tensors.
_SCRATCH_SHARE = 16


class PagedCall:
    """One call whose tensors lie on the host."""

    def __init__(self, pager: Pager, host: HostTier, call: Call, expected: Forecast, blocks: set[Block]) -> None:
        self._pager, self._host, self._call, self._expected, self._blocks = pager, host, call, expected, blocks

    @functools.cached_property
    def _staying(self) -> set[Block]:
        """Those that the kernel may resize. It must not find a file in the memory that it frees."""
        call, schema = self._call, private.schema(self._call.op.func)
        is_in_place = call.op.func.namespace == "aten" and not any(each.is_out for each in schema.arguments)
        is_sparse = bool(call.op.written) and not tensors_in(call[call.op.written[0]])
        if call.op.is_collective or (is_in_place and not is_sparse and not call.op.needs_storage):
            return set()
        return set(filter(None, map(self._pager.find, call.written())))

    @property
    def _writer(self) -> tuple[private.OpOverload, tuple[str, ...]] | None:
        is_known = self._expected.results is not None and not self._call.op.written
        return passes.out_overload_with_all(self._call.op.func) if is_known else None

    @property
    def _uses_scratch_heap(self) -> bool:
        """A collective's handle would outlive it."""
        return self._host.has_scratch_heap() and not self._call.op.is_collective

    def is_possible(self) -> bool:
        call, expected = self._call, self._expected
        devices = {expected.device, *(each.device for each in call.tensors + call.unusual)}
        if (
            (call.op.is_collective and not may_wait_for(call))
            or call.op.name.startswith("resize")
            or expected.is_small
            or devices != {self._host.device}
        ):
            return False
        needed = _LEAST_ROOM + sum(block.nbytes for block in self._staying if block.is_offloaded)
        if not self._uses_scratch_heap:
            needed += expected.workspace_bytes + (0 if self._writer else expected.new_bytes)
            is_known = expected.results is not None or call.op.is_collective
            if not all(map(self._host.can_move, self._blocks)) or not is_known:
                return False
        return self._pager.can_fit(needed, self._staying)

    def suits_python(self) -> bool:
        """Torch's own Python kernels only make operations, which the engine bounds faster."""
        is_torchs = self._call.op.func.namespace.startswith("torch_nn")
        return not is_torchs and self._host.has_scratch_heap() and self.is_possible()

    def run(self) -> Any:
        pager, call = self._pager, self._call
        for block in self._staying:
            if block.is_offloaded:
                pager.make_room(block.nbytes, self._staying)
                pager.fetch(block, to_write=True)
        pager.make_room_for_once(_LEAST_ROOM, self._staying, spare_bytes=_AMPLE_ROOM + self._expected.own_bytes)
        for block in filter(None, map(pager.find, call.written())):
            pager.prepare_to_write(block)
        with ExitStack() as stack:
            if not self._uses_scratch_heap:
                run = self._into_evicted_results() if self._writer else call.run
                release = functools.partial(self._host.release_mapped, self._blocks)
                stack.enter_context(sweeping(self._host, release, self._spare_bytes()))
                results = run()
                if call.op.is_collective:
                    Collective(call, results).wait(self._host.device)
                return results
            nbytes = max(_SCRATCH_SHARE * self._expected.own_bytes, 4 * GIB)
            heap = stack.enter_context(self._host.scratch_heap(nbytes, self._blocks))
            stack.enter_context(sweeping(self._host, heap.release, pager.free_bytes()))
            results = call.run()
            for storage in _storages_in([results, call.written()]):
                if heap.holds(storage):
                    heap.seal()  # Again for each, since the last one has left a hole.
                    self._move_out(storage, heap.release_also)
            return results

    def _spare_bytes(self) -> int:
        taken = self._expected.workspace_bytes + (0 if self._writer else self._expected.new_bytes)
        return self._pager.free_bytes() - taken

    def _into_evicted_results(self) -> Callable[[], Any]:
        assert self._writer
        func, names = self._writer
        outs = [
            Geometry.of(each).on(self._evicted(each.untyped_storage())) for each in tensors_in(self._expected.results)
        ]
        self._blocks.update(filter(None, map(self._pager.find, outs)))
        return lambda: func(**self._call.named(), **dict(zip(names, outs, strict=True)))

    def _evicted(self, like: UntypedStorage) -> UntypedStorage:
        return self._pager.allocate(like.nbytes(), (), self._host.limit_bytes)

    def _move_out(self, storage: UntypedStorage, release_also: Callable[[Block], None]) -> None:
        """Give a result a place in the spill file."""
        if storage.nbytes() < SMALLEST_BLOCK or not storage.resizable():
            return
        if earlier := self._pager.registry.find(storage):
            self._pager.registry.retire(earlier, address_is_valid=False)
        block = self._pager.registry.find(moved := self._evicted(storage))
        assert block
        release_also(block)
        bytes_of(moved).copy_(bytes_of(storage))
        self._pager.hand_over(moved, storage, None)
        block.unwatch()


def _storages_in(results: Any) -> list[UntypedStorage]:
    found: list[Tensor] = trees.tensors(results)
    parts = (part for each in found for part in tensors_in(each) or private.parts_of(each))
    return [part.untyped_storage() for part in parts]
