"""What the engine does around a `fork`, as of a `DataLoader`'s workers."""

import os
import sys
from contextlib import ExitStack, suppress

from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.dispatch.monitor import Monitor
from outsize.memory.errors import SpillError
from outsize.memory.offload.transfers import TransferQueue
from outsize.memory.sizes import MIB
from outsize.memory.threads import membership
from outsize.memory.tiers.forks import forks
from outsize.runtime import signals

# A child keeps the tensors that are resident for as long as it lives. They may take this share of the room.
_SHARE_FOR_A_SNAPSHOT, _SHARE_WHEN_SHORT = 0.45, 0.1
_ROOM_FOR_A_CHILD = 48 * MIB


class ForkHandlers:
    """Parent and child each keep their own bytes. Under a supervisor the child is bounded, and else only counted."""

    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self._engine, self._monitor, self._forking = engine, monitor, ExitStack()
        self._of_the_parent: list[object] = []
        if sys.platform != "win32":
            os.register_at_fork(before=self._before, after_in_parent=self._after, after_in_child=self._in_the_child)

    def _before(self) -> None:
        engine = self._engine
        self._forking.enter_context(engine.lock)
        with signals.deferred(deliver_at_end=False):  # Python swallows an exception here, and forks all the same.
            try:
                if engine.recomputer.has_missing() and not engine.is_busy_here:
                    engine.store_all()
                if CPU in engine.tilings and not engine.is_inherited and not engine.is_busy_here:
                    with engine.exclusively(), engine.recomputer.paused(), suppress(SpillError):
                        self._make_room()
            finally:
                self._forking.enter_context(forks.forking(is_shared=engine.host.has_spilled()))
                engine.host.prepare_to_fork()

    def _make_room(self) -> None:
        pager = self._engine.host_pager
        pager.catch_up()
        pager.tier.release_unused()
        share = _SHARE_FOR_A_SNAPSHOT if pager.is_all_resident else _SHARE_WHEN_SHORT
        if pager.movable_bytes() > share * (room := pager.room_bytes()):
            pager.evict_what_can_go(room)
        else:
            pager.evict_what_can_go(min(room, _ROOM_FOR_A_CHILD))
        pager.share.forked_bytes = pager.movable_bytes()

    def _after(self) -> None:
        self._forking.pop_all().close()

    def _in_the_child(self) -> None:
        engine = self._engine
        self._after()
        membership.forget_other_threads()
        signals.forget_held()
        engine.is_inherited = not engine.host_pager.share.supervisor
        engine.host.detach_from_parent()
        for pager in engine.pagers.values():
            pager.transfers = TransferQueue(pager.tier, bool)  # Its thread stayed with the parent.
        engine.host_pager.start_afresh()
        if not engine.is_inherited:
            for gpu in engine.pagers.keys() - {CPU}:  # CUDA does not survive a fork.
                self._of_the_parent.append(engine.pagers.pop(gpu))
                engine.tilings.pop(gpu, None)
            engine.fast_path.reset()
            engine.fast_path.distrust_reading()
        if CPU in engine.tilings:
            self._monitor.wake()
