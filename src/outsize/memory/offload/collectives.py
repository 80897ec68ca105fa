"""Collectives of `torch.distributed` go on using their tensors after the call has returned."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.ops.calls import Call
from outsize.runtime import private, trees

_START_NOTHING = ("wait_tensor", "_wrap_tensor_autograd")


def may_wait_for(call: Call) -> bool:
    """The peer of a send or a receive may be waiting for a message that this process has yet to send."""
    return not any(name in call.op.name for name in ("send", "recv", "p2p"))


class Collective:
    """One that has been started. A functional one has no handle but its results, and ends with `wait_tensor`."""

    def __init__(self, call: Call, results: Any) -> None:
        self._works = private.works_in(results)
        if self._works and all(each.is_cpu for each in call.tensors):
            _watch_waits()
            _by_work.update(dict.fromkeys(map(id, self._works), self))
        is_functional = "functional" in call.op.func.namespace and not call.op.name.endswith(_START_NOTHING)
        self._awaited: list[Tensor] = trees.tensors(results) if is_functional else []
        self._may_wait = may_wait_for(call)

    def is_over(self) -> bool:
        return not self._awaited and all(work.is_completed() for work in self._works)

    def note_waited(self, work: Any) -> None:
        self._works = [each for each in self._works if each is not work]

    def note_awaited(self, tensors: list[Tensor]) -> None:
        storages = [each.untyped_storage() for each in tensors]
        self._awaited = [each for each in self._awaited if each.untyped_storage() not in storages]

    def wait(self, device: torch.device) -> None:
        if not self._may_wait:
            return
        for work in self._works:
            work.wait()
        while self._awaited:
            private.wait_tensor(self._awaited.pop())
        if device.type != "cpu":  # Not the whole device, where a `recv` may be under way.
            torch.accelerator.current_stream(device).synchronize()


_by_work: weakref.WeakValueDictionary[int, Collective] = weakref.WeakValueDictionary()


@functools.cache
def _watch_waits() -> None:
    """Some of gloo's handles never say that they are done. They do their last part in `wait`."""

    def note(work: Any) -> None:
        if collective := _by_work.pop(id(work), None):
            collective.note_waited(work)

    private.after_waiting_for_work(note)


class InFlight:
    """The blocks of one tier that stay put until their collectives have ended."""

    def __init__(self) -> None:
        self._held: dict[Block, list[Collective]] = {}
        self._may_wait = True

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """For a caller that has another way. A peer may join a collective only after this process has gone on."""
        before, self._may_wait = self._may_wait, False
        try:
            yield
        finally:
            self._may_wait = before

    def hold(self, block: Block, collective: Collective) -> None:
        if block.state.is_movable or block in self._held:
            self._held.setdefault(block, []).append(collective)
            block.mark_in_flight()

    def note_awaited(self, tensors: list[Tensor]) -> None:
        for collectives in self._held.values():
            for each in collectives:
                each.note_awaited(tensors)

    def take_ended(self, *, wait: bool) -> Iterator[Block]:
        """With `wait`, at least the oldest, if that is possible."""
        for block, collectives in list(self._held.items()):
            for each in collectives if wait and self._may_wait else ():
                each.wait(block.device)
            if all(each.is_over() for each in collectives):
                del self._held[block]
                block.mark_movable()
                wait = False
                yield block
