"""Running an operation in one piece: the room that it takes, and how it reaches its evicted arguments."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.offload.pagers import Pagers
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.runs import Runs
from outsize.memory.ops.workspace import UNKNOWN
from outsize.runtime import trees


class UntiledCall:
    """One call, and what running it whole would take as the storages lie now."""

    def __init__(self, pagers: Pagers, call: Call, expected: Forecast, blocks: set[Block]) -> None:
        self._pagers, self._call, self._expected, self._blocks = pagers, call, expected, blocks
        self._needed: Counter[torch.device] = Counter({expected.device: expected.new_bytes + expected.workspace_bytes})
        self._to_fetch: list[Block] = []
        self._to_stage: list[tuple[Block, Tensor]] = []
        views: dict[Block, dict[int, Tensor]] = {}
        for tensor in call.read() + call.hidden_tensors():
            if block := pagers.find(tensor):
                views.setdefault(block, {})[id(tensor)] = tensor
        for block, own in views.items():
            self._needed[block.device] += self._plan(block, list(own.values()))

    def fits(self) -> bool:
        expected, fits = self._expected, True
        for device, nbytes in self._needed.items():
            spare_bytes = expected.spare_bytes * (device == expected.device and self._call.op.workspace is UNKNOWN)
            fits = fits and self._pagers[device].can_fit(nbytes + spare_bytes, self._blocks)
        return fits

    def run(self) -> Any:
        call, expected, pager = self._call, self._expected, self._pagers[self._expected.device]
        # The host comes last, since a GPU makes room by taking some of the host's.
        for device, each in reversed(self._pagers.items()):
            if each is pager or self._needed[device]:
                each.make_room(self._needed[device], self._blocks, spare_bytes=expected.spare_bytes * (each is pager))
        written = set(map(self._pagers.find, call.written())) if self._to_fetch else ()
        for block in self._to_fetch:
            self._pagers[block.device].fetch(block, to_write=block in written)
        pager.lookahead.offload_and_prefetch(self._blocks)
        # A GPU's workspace is gone when the kernel returns. There, a refusal tells its size.
        before, incoming = expected.device.type == "cpu" and pager.tier.used_bytes(), pager.transfers.incoming_bytes
        with self._pagers.writing_parts_of(call.written() if self._to_stage else []), pager.tier.kernels():
            results = self._run_staged() if self._to_stage else call.run()
        if before and not any(block.is_offloaded or not block.state.is_movable for block in self._blocks):
            expected.learn(pager.tier.used_bytes() - before - incoming)
        if not call.op.fills_results:
            for result in tensors_in(results):
                pager.tier.touch(result.untyped_storage())
        return results

    def _plan(self, block: Block, views: list[Tensor]) -> int:
        """Choose between fetching a storage, using it where it lies, and copying its views in. Gives the cost."""
        tier = self._pagers[block.device].tier
        in_place = [tier.bytes_to_use_in_place(block, view) for view in views]
        if None in in_place:
            cost = sum(Runs(view.shape, view.stride(), view.itemsize).staged_bytes for view in views)
        else:
            cost = min(block.nbytes, sum(filter(None, in_place)))
        if not block.is_offloaded:
            return cost
        # A glance at a large storage is not worth fetching it.
        needs_storage = self._needs_the_storage(views)
        if (tier.can_move(block) and (needs_storage or 2 * cost > block.nbytes)) or (
            needs_storage and None in in_place
        ):
            self._to_fetch.append(block)
            return block.nbytes
        if None in in_place:
            self._to_stage += [(block, view) for view in views]
        return cost

    def _needs_the_storage(self, views: list[Tensor]) -> bool:
        """Whether the kernel may resize it, keep it, or see more in it than a copy of the views would hold."""
        op, expected = self._call.op, self._expected
        may_resize = bool(op.written) and (expected.results is None or expected.new_bytes > 0)
        is_marked = any(view.is_conj() or view.is_neg() or view.is_quantized for view in views)
        return may_resize or is_marked or bool(self._call.unusual) or op.needs_storage

    def _run_staged(self) -> Any:
        staged = {id(view): self._pagers[block.device].tier.stage(block, view) for block, view in self._to_stage}
        originals = {id(staged[id(view)].tensor): view for _, view in self._to_stage}
        for copy in staged.values():
            copy.load()
        call = self._call
        arguments = trees.map_only(Tensor, lambda t: staged[id(t)].tensor if id(t) in staged else t, call.named())
        results = call.run(**arguments)
        for target in call.written():
            if id(target) in staged:
                staged[id(target)].store()
        return trees.map_only(Tensor, lambda result: originals.get(id(result), result), results)
