"""Once one process is in trouble, each says where it stands, and none outlives the run."""

import os
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from outsize.data.errors import some
from outsize.data.loading.worker_threads import stack_of
from outsize.parallel.comm.communicator import Communicator
from outsize.runtime.log import logger

EXIT_CODE = 75
_ALARM = "alarm"
_SECONDS_BETWEEN_LOOKS, _SECONDS_FOR_ACCOUNTS, _SECONDS_TO_LEAVE = 0.5, 3.0, 5.0
_RAISED, _BUSY, _WAITING = "has failed", "did not answer. It is at", "waits"


class Watchdog:
    """A thread that ends this rank when another has failed, and tells where each one stood."""

    def __init__(self, store: "dist.Store", group: Communicator) -> None:
        self._store, self._group, self._watched = store, group, threading.get_ident()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="outsize-watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join(1)

    def report_failure(self, traceback: str) -> None:
        self._is_over.set()
        self._report(_RAISED, traceback)

    def account(self, error: Exception, timeout: float) -> str:
        """Of why a call has failed."""
        self._is_over.set()
        self._report(_WAITING, "")
        reports, deadline = dict[int, tuple[str, str]](), time.monotonic() + _SECONDS_FOR_ACCOUNTS
        with suppress(RuntimeError):  # The store may have gone with its machine.
            while len(reports) < self._group.size and time.monotonic() < deadline:
                for rank in set(range(self._group.size)) - reports.keys():
                    if self._store.check([f"report/{rank}"]):
                        state, _, text = self._store.get(f"report/{rank}").decode().partition("\n")
                        reports[rank] = state, text
                time.sleep(0.05)
        silent = [rank for rank in range(self._group.size) if rank not in reports and rank != self._group.rank]
        is_late = "timed out" in str(error).lower()
        waited = (
            f"Rank {self._group.rank} has waited for {timeout:g} s. If the run is only slow, raise `timeout`. "
            * is_late
        )
        for culprit in (_RAISED, *[_BUSY] * (is_late and not silent)):
            for rank, (state, text) in reports.items():
                if state == culprit:
                    return f"{waited}Rank {rank} {culprit}:\n{text.rstrip()}"
        if silent:
            return f"{waited}Rank {some(silent)} gives no sign of life: it has died, is frozen or is cut off."
        rule = "All have to run the same batch norms, and stages the same Python."
        return f"{waited}The processes have lost touch. {rule} {error}"

    def _report(self, state: str, text: str) -> None:
        with suppress(RuntimeError):
            self._store.set(f"report/{self._group.rank}", f"{state}\n{text}")
            self._store.set(_ALARM, "")

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._store.check([_ALARM]):
                if self._is_over.wait(_SECONDS_BETWEEN_LOOKS):
                    return
        if self._is_over.is_set():
            return
        self._report(_WAITING if self._group.traffic.is_in_a_call else _BUSY, stack := stack_of(self._watched))
        if not self._is_over.wait(_SECONDS_TO_LEAVE):
            logger.error(f"The run has failed, so rank {self._group.rank} ends. It was at:\n{stack}")
            os._exit(EXIT_CODE)
