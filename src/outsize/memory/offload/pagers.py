"""The pagers of all devices together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.offload.collectives import Collective
from outsize.memory.offload.pager import Pager
from outsize.memory.ops.calls import Call
from outsize.memory.threads import safepoint
from outsize.runtime import private


class Pagers(dict[torch.device, Pager]):
    """The pager of each device, the host's first."""

    def are_all_resident(self) -> bool:
        return all(pager.is_all_resident for pager in self.values())

    @contextmanager
    def with_fallbacks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for pager in self.values():
                stack.enter_context(pager.tier.with_fallbacks())
            yield

    def that_may_refuse(self, call: Call, device: torch.device) -> Pager:
        """That of the results' device, or in a copy to the host that of the GPU, where the source may need room."""
        devices = [device, *(tensor.device for tensor in call.tensors)]
        return self[next((each for each in devices if each.type != "cpu" and each in self), device)]

    def note_streams(self) -> None:
        for pager in self.values():
            pager.tier.note_stream()

    def find(self, tensor: Tensor) -> Block | None:
        pager = self.get(tensor.device)
        return pager.find(tensor) if pager else None

    def known(self, tensor: Tensor) -> Block | None:
        """`find` without the engine's lock. The block may be out of date."""
        pager = self.get(tensor.device)
        return pager.registry.blocks.get(private.storage_id(tensor.untyped_storage())) if pager else None

    def use(self, tensors: list[Tensor]) -> set[Block]:
        blocks = (self[tensor.device].use(tensor) for tensor in tensors if tensor.device in self)
        return {block for block in blocks if block}

    @contextmanager
    def computing_on(self, blocks: set[Block]) -> Iterator[None]:
        """What asks for their data meanwhile is the engine's own kernel. The set may grow by the results."""
        for block in blocks:
            block.unwatch()
        try:
            yield
        finally:
            for block in () if self.are_all_resident() else blocks:  # The fast path would trip the watch.
                block.watch()

    def hold_for(self, call: Call, results: Any, blocks: set[Block]) -> None:
        """Those of a collective."""
        if "wait_tensor" in call.op.name:
            for pager in self.values():
                pager.in_flight.note_awaited(call.tensors)
        collective = Collective(call, results)
        for block in blocks:
            self[block.device].hold_for(block, collective)

    def writing_parts_of(self, tensors: list[Tensor]) -> AbstractContextManager[None]:
        """A staged view goes back with the bytes around it, to which another thread may be writing."""
        parts = [
            block
            for each in tensors
            if (block := self.find(each)) and block.is_offloaded and each.nbytes < block.nbytes
        ]
        return safepoint.paused(members_too=not all(map(Block.is_private, parts))) if parts else nullcontext()
