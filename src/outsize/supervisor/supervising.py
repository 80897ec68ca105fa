"""The supervisor's loop: hear the members, measure all, deal the limit, and stop a job that outgrows it."""

import os
import queue
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection as connections
from pathlib import Path
from typing import Any

import psutil

from outsize.memory.sizes import GIB, MIB
from outsize.memory.tiers import system
from outsize.memory.tiers.disk import choose_folder
from outsize.runtime.log import logger
from outsize.runtime.process_tree import Meter, Usage
from outsize.supervisor import messages, verdicts
from outsize.supervisor.command import Command
from outsize.supervisor.job_limit import BASE_OF_ANY_PROCESS, JobLimit
from outsize.supervisor.ledger import Account, deal
from outsize.supervisor.messages import NO_CAP, Offer, Settings, Status
from outsize.supervisor.outsiders import Outsiders
from outsize.supervisor.status_line import StatusLine

_URGENT_SECONDS, _TIGHT_SECONDS, _USUAL_SECONDS, _BYTES_A_SECOND = 0.004, 0.015, 0.05, 1e10
_SECONDS_TO_SETTLE = 1.0
_SHARE_OF_TIME_FOR_PSS, _SHARE_OF_TIME_WHILE_ASKED = 0.02, 0.3
_SECONDS_OVER_THE_LIMIT, _SECONDS_TO_SAVE, _SECONDS_TO_END = 2.0, 10.0, 2.0
# Short of this, processes that cannot be asked are held back.
_LEAST_FREE = 64 * MIB
# With a name of `multiprocessing`'s in it, a socket's path has to stay under 104 bytes.
_LONGEST_FOLDER = 60


def supervise(words: list[str], settings: Settings) -> int:
    """Run a command inside the limit, and give its exit code, which is negative for a signal.

    Raises:
        ValueError: The limit is more than the machine has.
        OSError: The spill folder cannot be used, or the command cannot be started.
    """
    limit, line = JobLimit(settings, system.held_bytes()), StatusLine()
    spill_dir = str(choose_folder(settings.spill_dir))
    is_too_long = sys.platform != "win32" and len(tempfile.gettempdir()) > _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="outsize-", dir="/tmp" if is_too_long else None)
    with connections.Listener(None if sys.platform == "win32" else str(Path(folder, "job")), backlog=256) as listener:
        settings = settings._replace(spill_dir=spill_dir, folder=folder, address=str(listener.address))
        job = _Job(Command(words, settings, line.reset, line.clear), limit, line)
        threading.Thread(target=job.accept_members, args=[listener], daemon=True).start()
        try:
            exit_code = job.run()
        finally:
            line.clear()
    logger.error(f"Error: {job.error}") if job.error else logger.info(job.report())
    if survivors := job.command.survivors():
        logger.warning(
            f"The command has left processes running, each under the limit alone: {[p.pid for p in survivors]}"
        )
    else:
        shutil.rmtree(folder, ignore_errors=True)
    job.command.dismiss_guard()
    return 1 if job.error else exit_code


class _Job:
    """The running job.

    Attributes:
        error: Why it was stopped.
    """

    def __init__(self, command: Command, limit: JobLimit, line: StatusLine) -> None:
        self.command, self._limit, self._line = command, limit, line
        self.error: str | None = None
        self._arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._accounts: dict[Any, Account | None] = {}
        self._ended: list[Status] = []
        self._meter, self._outsiders = Meter(), Outsiders()
        self._usages: dict[int, Usage] = {}
        self._bases: dict[int, int] = {}
        self._held_bytes = self._limit_bytes = self._most_processes = 0
        self._peak = 0, 0  # With the limit of that moment.
        self._hopeless_since: float | None = None
        self._is_in_doubt = False
        self._pids, self._newest_since = set[int](), 0.0

    def accept_members(self, listener: connections.Listener) -> None:
        with suppress(OSError):
            while True:
                self._arrivals.put(listener.accept())

    def run(self) -> int:
        self._run_until(lambda: self.command.exit_code() is not None or bool(self.error))
        self._outsiders.hold_back(is_short=False)
        if self.error and self.command.exit_code() is None:  # It may save its work, as long as it does not grow.
            self.command.signal_all(psutil.Process.terminate)
            most = self._held_bytes + _LEAST_FREE // 2
            self._run_until(lambda: self.command.exit_code() is not None or self._held_bytes > most, _SECONDS_TO_SAVE)
        has_failed = self.error or self.command.exit_code()

        def have_all_ended() -> bool:
            if has_failed:
                self.command.signal_all(psutil.Process.kill)
            self.command.exit_code()
            return not self.command.survivors()

        self._run_until(have_all_ended, _SECONDS_TO_END)
        self._outsiders.hold_back(is_short=False)
        self._hear(0)
        return self.command.exit_code() or 0

    def report(self) -> str:
        members, (peak, limit) = self._ended + [each.status for each in self._members()], self._peak
        return verdicts.report(members, peak, limit, self._most_processes)

    def _members(self) -> list[Account]:
        return [account for account in self._accounts.values() if account]

    def _run_until(self, is_done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            self._measure()
            self._deal()
            self._judge()
            self._hear(self._seconds_to_wait())

    def _seconds_to_wait(self) -> float:
        """Less than it would take to fill the free room. A new process may begin to at once."""
        if any(each.request for each in self._members()):
            return _URGENT_SECONDS
        is_urgent = self._outsiders.any_large() or time.monotonic() < self._newest_since + _SECONDS_TO_SETTLE
        seconds = min((self._limit_bytes - self._held_bytes) / _BYTES_A_SECOND, _USUAL_SECONDS)
        return max(seconds, _URGENT_SECONDS if is_urgent else _TIGHT_SECONDS)

    def _hear(self, seconds: float) -> None:
        while not self._arrivals.empty():
            self._accounts[self._arrivals.get()] = None
        ready: list[Any] = connections.wait(list(self._accounts), seconds)
        for connection in ready:
            try:
                while connection.poll():
                    status = messages.receive(connection, Status)
                    status = status._replace(pid=_peer_of(connection) or status.pid)
                    account = self._accounts[connection] = self._accounts[connection] or Account(connection, status)
                    account.hear(status._replace(report=status.report or account.status.report))
                    self.error = self.error or status.error
                    self._note_own_peak(account, status)
            except (OSError, EOFError):
                connection.close()
                if ended := self._accounts.pop(connection):
                    self._ended.append(ended.status)

    def _note_own_peak(self, account: Account, status: Status) -> None:
        """A process that is alone knows its peak from the kernel, where readings miss it."""
        if status.report and self._most_processes == 1 and (own := self._usages.get(os.getpid())):
            peak = status.report["host_peak_bytes"] - account.shared_bytes + own.held
            self._peak = max(self._peak, (peak, self._limit_bytes))

    def _measure(self) -> None:
        members, own = {each.status.pid: each for each in self._members()}, os.getpid()
        share = _SHARE_OF_TIME_WHILE_ASKED if any(each.request for each in members.values()) else _SHARE_OF_TIME_FOR_PSS
        pids = {own, *members, *self.command.pids()}
        self._newest_since, self._pids = time.monotonic() if pids - self._pids else self._newest_since, pids
        self._usages = usages = self._meter.read(pids, share, settled={own, *members})
        self._outsiders.measure({pid: usage for pid, usage in usages.items() if pid not in members and pid != own})
        self._bases = {pid: self._bases.get(pid, 0) for pid in usages}
        for pid, usage in usages.items():
            if not (member := members.get(pid)):
                self._bases[pid] = max(self._bases[pid], min(usage.held, BASE_OF_ANY_PROCESS))
                continue
            if member.status.stage == "forked":
                self._bases[pid] = 0
            elif not member.has_started:
                self._bases[pid], member.has_started = usage.held, member.status.stage == "running"
            member.measure(usage)
        self._held_bytes = sum(usage.held for usage in usages.values())
        uses_gpu = any(each.status.is_on_gpu for each in members.values())
        self._limit_bytes = self._limit.now(self._held_bytes, sum(self._bases.values()), uses_gpu=uses_gpu)
        self._peak = max(self._peak, (self._held_bytes, self._limit_bytes))
        self._most_processes = max(self._most_processes, len(usages) - 1)
        statuses = self._ended + [each.status for each in members.values()]
        totals = sum(each.written_bytes for each in statuses), sum(each.read_bytes for each in statuses)
        self._line.draw(self._held_bytes, self._limit_bytes, len(usages) - 1, totals)

    def _deal(self) -> None:
        members = [each for each in self._members() if each.status.pid in self._usages]
        for unseen in (each for each in self._members() if each.request and each not in members):
            unseen.offer(Offer(unseen.offers[-1].number + 1, NO_CAP, NO_CAP, NO_CAP, is_answer=True))
        others = self._held_bytes - sum(self._usages[each.status.pid].held for each in members)
        room = self._limit_bytes - others - sum(each.floor_bytes - each.shared_bytes for each in members)
        asked = max((each.request.cap_bytes - each.floor_bytes for each in members if each.request), default=0)
        headroom = max(0, min(self._outsiders.headroom_bytes, room // 2, room - asked if asked < room else room))
        deal(members, self._limit_bytes - others - headroom)
        is_reclaiming = any(each.committed_bytes > each.offers[-1].cap_bytes + MIB for each in members)
        committed = others + sum(
            each.committed_bytes - each.shared_bytes - each.status.margin_bytes for each in members
        )
        self._outsiders.hold_back(
            is_short=is_reclaiming and self._limit_bytes - committed < _LEAST_FREE + headroom // 4
        )

    def _judge(self) -> None:
        evictable = sum(each.resident_bytes - (each.fixed_bytes or 0) for each in self._members())
        # One that is importing torch will say by itself if that does not fit.
        evictable += sum(min(each.resident_bytes, GIB) for each in self._members() if each.status.stage == "starting")
        is_hopeless = self._held_bytes - evictable > self._limit_bytes
        self._hopeless_since = (self._hopeless_since or time.monotonic()) if is_hopeless else None
        has_lasted = self._hopeless_since and time.monotonic() > self._hopeless_since + _SECONDS_OVER_THE_LIMIT
        is_far_over = self._held_bytes - evictable > self._limit_bytes * 5 // 4 + _LEAST_FREE
        is_machine_full = self._limit.spare_bytes < 0 and self._held_bytes > self._limit_bytes + _LEAST_FREE
        # Between exact readings, what several processes have begun to share counts for each.
        was_in_doubt, self._is_in_doubt = self._is_in_doubt, bool(has_lasted or is_far_over or is_machine_full)
        if self._is_in_doubt and not was_in_doubt:
            self._meter.read_exactly_next()
        elif self._is_in_doubt and not self.error:
            usages = self._usages
            members = {each.status.pid for each in self._members()}
            self.error = verdicts.outgrown(
                usages, members, self._limit_bytes, is_machine_full=self._limit.spare_bytes < 0
            )
            self.error += " If the limit is meant for the GPU, say --device cuda." * self._limit.may_yet_mean_gpu


def _peer_of(connection: Any) -> int:
    """Its pid, which it knows otherwise in a namespace of its own. 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    with socket.socket(fileno=os.dup(connection.fileno())) as copy:
        return copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
