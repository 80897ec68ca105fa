"""A loader's threads, processes and kept samples, within its share of the limit. They last from epoch to epoch."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from outsize.data.arrays import Unread
from outsize.data.errors import WorkerError
from outsize.data.loading.autotune import Autotuner, Footprint, WorkerCounts, usable_cores
from outsize.data.loading.batch_builder import BatchBuilder, Runner, SampleGroup
from outsize.data.loading.placement import Placement
from outsize.data.loading.sample_cache import SampleCache
from outsize.data.loading.settings import Settings
from outsize.data.loading.steps import SeedKeys, Step, StepTime
from outsize.data.loading.worker_processes import TASKS_EACH, WorkerProcesses
from outsize.data.loading.worker_threads import Task, WorkerThreads, no_drawing
from outsize.data.order import BATCHES_TO_ECHO
from outsize.data.samples import leaves, size_of
from outsize.memory import room
from outsize.memory.offload.reservations import Reservation, reservations
from outsize.memory.sizes import MIB
from outsize.memory.tiers import disk

# Until one has been measured: Python with torch and a library of transforms.
_WORKER_BYTES = 400 * MIB
# Unpickled, Python's objects take about this many times as much.
_UNPICKLED = 4
_SECONDS_TO_STOP = 5.0


class WorkerPool:
    """A loader's threads, processes and cached samples, which last from epoch to epoch.

    The queues, the processes and the kept samples may each take a quarter of the room.

    Attributes:
        depth: How many batches to make ahead. With 0, the caller makes each itself.
        notes: Why work that could be in the background is not.
        on_leaving: Drops the batches that are under way.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.depth, self.is_tried = settings, 0, False
        self.notes: dict[str, str] = {}
        self.on_leaving: Callable[[], None] = lambda: None
        self._reservation = Reservation(lambda: self.kept.drop(), self._leave)
        self.kept: SampleCache = SampleCache(self._reservation)
        self.recipe = BatchBuilder(settings, self.kept)
        self.threads, self.processes = WorkerThreads(), WorkerProcesses(settings.timeout, None)
        self.footprint = Footprint(settings.samples_per_batch)
        self.placements = {step: Placement(step) for step in (*self.recipe.steps, self.recipe.collate) if step}
        self._tuner, self._applied = Autotuner(usable_cores()), (WorkerCounts(), 0)
        self._share_bytes, self._most_share, self._worker_bytes = 0, sys.maxsize, _WORKER_BYTES
        self._room_bytes = 0
        self._cpu_seconds, self._cpu_reported, self._pid = 0.0, 0.0, os.getpid()

    # For an assembly

    def submit(self, priority: int, tasks: list[Task]) -> None:
        self.threads.submit(priority, tasks)

    def run_here(self, steps: list[Step], values: list[Any], keys: SeedKeys) -> tuple[list[Any], list[StepTime]]:
        values, spent = steps[0].run(values, keys, owns_generators=True)
        return values, [spent]

    def in_background(self, steps: list[Step]) -> tuple[int, Runner]:
        processes = self.processes
        if count := next((at for at, step in enumerate(steps) if not processes.serves(step)), len(steps)):
            return count, processes.run
        return int(bool(steps) and not self.placements[steps[0]].why_no_threads), _run_in_thread

    def measure(self, part: SampleGroup) -> None:
        self._cpu_seconds += sum(spent.cpu_seconds for spent in part.spent)
        nbytes = max(map(size_of, part.values[:: max(1, len(part.values) // 4)]))
        self.footprint.note(nbytes, sum(spent.seconds for spent in part.spent) / len(part.values))

    # For an epoch

    def begin_epoch(self) -> None:
        if self._reservation not in reservations:
            reservations.append(self._reservation)
        self._room_bytes = room.room_bytes(self._room_bytes)
        self._share_bytes = min(self._room_bytes // 4, self._most_share)
        for placement in self.placements.values():
            placement.was_assigned_to()
            placement.step.look_again()
        if self.processes.wanted:  # A change may lie where no quick look reaches.
            self._send_code()
        self._tuner.settle(self.depth + 1)
        self._applied = WorkerCounts(-1), 0
        if self.is_tried:
            self._apply()

    def wants_a_trial(self) -> bool:
        """Stated workers take the user's code unseen, so that not even the first sample can hang the caller."""
        count, kind = self.settings.num_workers, self.settings.worker_kind
        is_foreign = any(step.is_foreign for step in self.recipe.steps)
        if count not in ("auto", 0) and (kind == "processes" or (kind == "auto" and is_foreign)):
            self._tuner.workers = WorkerCounts(0, int(count))
            self._apply()
            self.is_tried = bool(self.processes.wanted)
        if not self.is_tried and count != 0:
            for placement in self.placements.values():
                placement.before_trying()
        return not self.is_tried

    def after_trial(self, parts: list[SampleGroup], seconds: float, cpu_seconds: float) -> None:
        """Choose the first workers, from what one sample took."""
        self.is_tried, settings, tuner = True, self.settings, self._tuner
        found = [leaf for part in parts for leaf in leaves(part.values)]
        is_unread = any(isinstance(leaf, Unread) for leaf in found)
        self._decide_on_keeping(
            is_worth_it=settings.samples.records is not None and not (is_unread or self.recipe.take)
        )
        if settings.num_workers == 0:
            return
        for step, placement in self.placements.items():
            if step is not self.recipe.collate:
                placement.after_trying(parts[0].keys.indices[0] if parts else None)
            if settings.worker_kind == "threads":
                placement.no_threads = None
            if any(getattr(leaf, "requires_grad", False) or not getattr(leaf, "is_cpu", True) for leaf in found):
                placement.no_threads = placement.no_processes = "its samples are on a GPU, or take gradients"
            elif is_unread or self.recipe.take:
                placement.no_processes = "it only copies"
        self._tell_tuner()
        if is_unread:  # Reading is still to come, at about a gigabyte a second or less.
            seconds, cpu_seconds = (each + self.footprint.sample_bytes / 1e9 for each in (seconds, cpu_seconds))
        if settings.num_workers == "auto":
            tuner.begin(seconds, cpu_seconds, 1 if self.recipe.take else settings.samples_per_batch)
        elif tuner.may_use_threads:
            tuner.workers = WorkerCounts(settings.num_workers)
        self._apply()

    def after_first_batch(self) -> None:
        if (collate := self.recipe.collate) and self.settings.num_workers != 0:
            self.placements[collate].after_trying(None)
        if self.settings.keep is True and not self.kept.most_bytes:
            self._decide_on_keeping(is_worth_it=True)

    def after_batch(self, samples: int, seconds: float, waited: float) -> None:
        cpu_seconds, self._cpu_reported = self._cpu_seconds - self._cpu_reported, self._cpu_seconds
        if self.settings.num_workers == "auto" and self.processes.ready == self.processes.wanted:
            self._tuner.observe(samples, seconds, waited, cpu_seconds, self.depth)
        self._apply()

    def make_room_for_a_batch(self) -> None:
        """For one that the caller makes itself. Where that is all torch's work, the engine sees to it."""
        if not self.settings.samples.is_in_memory and (nbytes := self.footprint.batch_bytes) >= MIB:
            room.make_room(nbytes + self.footprint.thread_bytes)

    def runs_foreign_code_in_threads(self) -> bool:
        foreign = [each for step, each in self.placements.items() if step.is_foreign]
        return self.depth > 0 and any(not each.why_no_threads for each in foreign)

    def forbid(self, placements: list[Placement], reason: str, *, processes_too: bool = False) -> None:
        self.threads.drain(self.settings.timeout)
        for placement in placements:
            placement.no_threads = reason
            placement.no_processes = reason if processes_too else placement.no_processes
        if processes_too:
            self._stop_processes()
        self._tell_tuner()
        if not self._tuner.may_use_threads:
            self._tuner.workers = self._tuner.workers._replace(threads=0)
        self._apply()

    def check_for_hangs(self) -> None:
        # A process ends itself at the timeout, and its traceback tells more than that of the thread that waits for it.
        timeout = self.settings.timeout
        if stack := self.threads.stuck_at(TASKS_EACH * timeout + 10 if self.processes.wanted else timeout):
            raise WorkerError(
                f"A worker thread hung for {timeout:g} s. If it is only slow, raise the loader's `timeout`. "
                f"It is at:\n{stack}"
            )

    def end_epoch(self) -> None:
        self.threads.drain(_SECONDS_TO_STOP)
        self._reservation.promised_bytes = 0
        if room.is_short():
            self.recipe.buffers.clear()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.stop_workers()
            self.kept.drop()
            if self._reservation in reservations:
                reservations.remove(self._reservation)

    def stop_workers(self) -> None:
        self._stop_processes()
        self.threads.close(_SECONDS_TO_STOP)
        self.threads, self.depth, self._applied = WorkerThreads(), 0, (WorkerCounts(-1), 0)
        self.recipe.buffers.clear()
        self._reservation.promised_bytes = 0

    # Carrying out the tuner's choice

    def _apply(self) -> None:
        if self.processes.error:
            self._give_up_on_processes(self.processes.error)
        if records := self.settings.samples.records:
            self.footprint.decoded_bytes = records.most_decoded_bytes
        wanted = self._tuner.workers
        if wanted.processes < self.processes.wanted:
            self.on_leaving()
            self._stop_processes()
        if wanted.processes > self.processes.wanted:
            self._start_processes(wanted.processes)
            wanted = self._tuner.workers = wanted._replace(processes=self.processes.wanted)
        if self.processes.wanted:
            self._count_processes()
        wanted = WorkerCounts(max(wanted.threads, TASKS_EACH * self.processes.ready), self.processes.ready)
        if (wanted, sizes := self.footprint.batch_bytes + self.footprint.thread_bytes) == self._applied:
            return
        self._applied = wanted, sizes
        echoed = (self.settings.echo > 1) * BATCHES_TO_ECHO * self.footprint.batch_bytes // 2
        threads, self.depth, nbytes = self.footprint.fit(wanted.threads, self._share_bytes - echoed)
        if wanted.threads and not threads:
            self.notes["memory"] = "the limit leaves no room to make batches ahead"
            self.on_leaving()
        if not self.footprint.sample_bytes:
            self.depth = min(self.depth, 1)
        self._reservation.promised_bytes = nbytes
        room.make_room()
        self.threads.resize(threads)
        self._tuner.settle(self.depth + 1)

    def _start_processes(self, count: int) -> None:
        is_stated = self.settings.num_workers != "auto"
        if not self.processes.wanted:
            shared_file = None if sys.platform == "win32" else disk.nameless_file(disk.choose_folder(None))
            self.processes = WorkerProcesses(self.settings.timeout, shared_file)
            if not self._send_code():
                return
        # One at a time until one has been measured, unless there is room for all at the guess.
        most = 2 * self._share_bytes // self._worker_bytes
        if is_stated and not most:
            room.require_room(self._worker_bytes, "A loader's worker process", ', or use num_workers="auto"')
        self._grow_to(max(min(count, most), is_stated))
        while is_stated and not self.processes.error:
            self.processes.wait_until_ready()
            self._count_processes()
            if self.processes.wanted == count or self.processes.error:
                break
            room.require_room(
                self._reservation.nbytes + self._worker_bytes, f"A loader with {count} workers", ", or use fewer"
            )
            self._grow_to(self.processes.wanted + 1)
        if self.processes.error:
            self._give_up_on_processes(self.processes.error)
        elif self.processes.wanted < count:
            self.notes["memory"] = "the limit leaves no room for more worker processes"
            self._tuner.may_use_processes = False

    def _grow_to(self, count: int) -> None:
        self._reservation.child_bytes += max(0, count - self.processes.wanted) * self._worker_bytes
        room.make_room()
        self.processes.grow_to(count)

    def _count_processes(self) -> None:
        held = self.processes.held_bytes()
        if held and len(held) == self.processes.wanted:
            self._worker_bytes = max(held) * 5 // 4
        self._reservation.child_bytes = sum(held) * 9 // 8 + (self.processes.wanted - len(held)) * self._worker_bytes

    def _send_code(self) -> bool:
        if file := self.processes.shared_file:
            file.seek(0)
        pickled_steps = []
        for placement in self._for_processes():
            try:
                pickled_steps.append(placement.pickled_step(file, self._share_bytes))
            except Exception as error:
                self._give_up_on_processes(error)
                return False
        if not self.processes.wanted:
            self._worker_bytes = _WORKER_BYTES + _UNPICKLED * sum(
                len(pickled_step.body) for pickled_step in pickled_steps
            )
        self.processes.load(pickled_steps)
        return bool(pickled_steps)

    def _for_processes(self) -> list[Placement]:
        """The user's code. Ours goes there only if there is none, since threads can do many reads at once."""
        samples, steps = self.settings.samples, self.recipe.steps
        is_local_file = samples.records is not None and samples.records.can_be_sent and len(steps) == 1
        chosen = [self.placements[step] for step in steps if step.is_foreign or is_local_file]
        return [placement for placement in chosen if not placement.no_processes]

    def _give_up_on_processes(self, error: Exception) -> None:
        self.on_leaving()
        self._stop_processes()
        if self.settings.worker_kind == "processes":
            error.add_note('This happened while the data was sent to a worker process. Try worker_kind="auto".')
            raise error
        for placement in self.placements.values():
            placement.no_processes = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"
        self._tell_tuner()

    def _stop_processes(self) -> None:
        self.processes.close()
        self.processes, self._reservation.child_bytes = WorkerProcesses(self.settings.timeout, None), 0

    def _tell_tuner(self) -> None:
        tuner, samples, kind = self._tuner, self.settings.samples, self.settings.worker_kind
        # What is in memory already is read by the caller.
        own = [self.placements[step] for step in self.recipe.steps[samples.is_in_memory or bool(samples.stream) :]]
        tuner.may_use_threads = bool(own) and not own[0].why_no_threads
        tuner.may_use_processes = kind != "threads" and bool(self._for_processes())
        tuner.needs_processes = kind == "processes" or any(each.why_no_threads for each in own)
        if not tuner.may_use_processes:
            tuner.workers = tuner.workers._replace(processes=0)
        for each in own:
            if each.why_no_threads and (each.no_processes or kind == "threads"):
                reasons = " and ".join(dict.fromkeys(filter(None, [each.why_no_threads, each.no_processes])))
                self.notes[each.step.stage] = f"{each.step.stage} is left to the caller: {reasons}"

    def _decide_on_keeping(self, *, is_worth_it: bool) -> None:
        keep, samples = self.settings.keep, self.settings.samples
        if keep is False or self.kept.was_dropped or samples.stream or room.is_short():
            return
        if keep is True or (is_worth_it and len(samples) * self.footprint.sample_bytes <= self._share_bytes):
            self.kept.most_bytes = self._share_bytes

    def _leave(self) -> None:
        self._most_share = self._share_bytes = self._share_bytes // 4
        self.notes["memory"] = "an operation needed the workers' memory"
        self.on_leaving()
        self.stop_workers()
        self.kept.drop()
        self._tuner.workers = self._tuner.workers._replace(processes=0)


def _run_in_thread(steps: list[Step], values: list[Any], keys: SeedKeys) -> tuple[list[Any], list[StepTime]]:
    with no_drawing() if steps[0].is_foreign else nullcontext():
        values, spent = steps[0].run(values, keys, owns_generators=False)
    return values, [spent]
