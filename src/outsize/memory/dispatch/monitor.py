"""A thread that keeps the process inside its limit while no operation runs.

Children grow, a supervisor lowers the cap, and other libraries read evicted memory, all while the program waits or
computes elsewhere.
"""

import threading
import time
from contextlib import suppress

from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.errors import SpillError
from outsize.memory.sizes import MIB
from outsize.memory.threads import safepoint
from outsize.memory.threads.membership import TRANSFER_PREFIX

# It looks before the free room could be gone at these rates, and within these times.
_BYTES_A_SECOND, _BYTES_READ_A_SECOND = 1e10, 1e11
_URGENT_SECONDS, _USUAL_SECONDS, _LONGEST_SECONDS = 1e-3, 1e-2, 5e-2
_SECONDS_ON_ALERT, _SECONDS_AFTER_A_FAILURE, _SECONDS_WITHOUT_A_BUDGET = 5.0, 0.1, 1.0
# What grows once tends to go on.
_ROOM_TO_GROW, _ROOM_TO_READ = 32 * MIB, 128 * MIB


class Monitor:
    """It starts with the first budget, and sleeps while there is none."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._pager = engine, engine.host_pager
        self._thread: threading.Thread | None = None
        self._wakeup = threading.Event()
        self._on_alert_until = self._next_attempt = 0.0

    def wake(self) -> None:
        if not self._thread or not self._thread.is_alive():  # A fork leaves it with the parent.
            self._wakeup = threading.Event()
            self._thread = threading.Thread(target=self._run, name=f"{TRANSFER_PREFIX}-monitor", daemon=True)
            self._thread.start()
        self._wakeup.set()

    def alert(self) -> None:
        """Memory is about to be taken where the engine does not see it."""
        was_calm, self._on_alert_until = time.monotonic() > self._on_alert_until, time.monotonic() + _SECONDS_ON_ALERT
        if was_calm:
            self._wakeup.set()

    def _run(self) -> None:
        while True:
            self._wakeup.clear()
            with suppress(SpillError, TimeoutError):  # The next operation meets it too, and can raise it.
                self._wakeup.wait(self._look())
                continue
            time.sleep(_SECONDS_AFTER_A_FAILURE)

    def _look(self) -> float | None:
        """Gives the time until the next look."""
        engine, pager = self._engine, self._pager
        if CPU not in engine.tilings:
            return self._release_dead_arrays()
        if engine.is_inherited:
            return self._release_inherited_pages()
        pager.share.refresh(pager.tier.used_bytes(), pager.free_bytes() + pager.movable_bytes())
        if pager.mapped:
            pager.mapped.arrays.release_young()
        with engine.if_idle() as is_idle:
            if is_idle and CPU in engine.tilings:
                engine.accept_offer()
                if pager.mapped and self._is_urgent() and pager.free_bytes() < _ROOM_TO_READ:
                    pager.mapped.release_touched(least_bytes=_ROOM_TO_GROW // 2)
                if pager.free_bytes() < -pager.tier.margin // 4:
                    self._make_room()
        is_urgent = is_idle and self._is_urgent()
        least, rate = (_URGENT_SECONDS, _BYTES_READ_A_SECOND) if is_urgent else (_USUAL_SECONDS, _BYTES_A_SECOND)
        return max(least, min(pager.free_bytes() / rate, _LONGEST_SECONDS))

    def _is_urgent(self) -> bool:
        mapped = self._pager.mapped
        return time.monotonic() < self._on_alert_until or bool(mapped and mapped.arrays.has_evicted)

    def _make_room(self) -> None:
        engine, pager = self._engine, self._pager
        self.alert()
        engine.host.release_touched()
        if pager.free_bytes() >= _ROOM_TO_GROW or time.monotonic() < self._next_attempt:
            return
        # A kernel that the mode does not see may be reading any tensor, so none loses its memory here.
        with (
            engine.exclusively(),
            engine.recomputer.paused(),
            safepoint.from_the_background(engine.host.release_touched),
        ):
            if pager.ask_for_spare(_ROOM_TO_GROW - pager.free_bytes()):
                return
            pager.catch_up()
            engine.strays.run_if_short(_ROOM_TO_GROW)
            if not pager.evict_what_can_go(_ROOM_TO_GROW):
                self._next_attempt = time.monotonic() + _SECONDS_AFTER_A_FAILURE
                if supervisor := pager.share.supervisor:
                    supervisor.report_fixed(pager.tier.used_bytes())

    def _release_dead_arrays(self) -> float | None:
        if not self._pager.mapped or not len(arrays := self._pager.mapped.arrays):
            return None
        with self._engine.if_idle() as is_idle:
            if is_idle:
                arrays.release_dead()
        return _SECONDS_WITHOUT_A_BUDGET

    def _release_inherited_pages(self) -> float:
        """In a forked child, which has no limit of its own, but counts against its parent's."""
        with self._engine.if_idle() as is_idle:
            if is_idle and self._pager.mapped:
                self._pager.mapped.release_file_pages(least_bytes=_ROOM_TO_GROW)
        return _USUAL_SECONDS
