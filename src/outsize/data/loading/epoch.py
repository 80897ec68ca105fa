"""One pass over the data: keeping batches under way, and handing them over in order."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from outsize.data.loading.batch_builder import BatchBuilder, BatchRequest, BuiltBatch, Runner, SampleGroup
from outsize.data.loading.batch_requests import BatchRequests
from outsize.data.loading.steps import SeedKeys, Step, StepTime
from outsize.data.loading.worker_pool import WorkerPool
from outsize.data.loading.worker_threads import Task, one_torch_thread
from outsize.data.samples import size_of
from outsize.runtime import private
from outsize.runtime.rng import DrawRefused, unguarded_states

_SAMPLES_TO_TRY = 2
_SECONDS_BETWEEN_CHECKS = 0.2


class Workers(Protocol):
    """What a pending batch asks of the pool."""

    recipe: BatchBuilder

    def run_here(self, steps: list[Step], values: list[Any], keys: SeedKeys) -> tuple[list[Any], list[StepTime]]: ...

    def submit(self, priority: int, tasks: list[Task]) -> None: ...

    def in_background(self, steps: list[Step]) -> tuple[int, Runner]:
        """How many of the first steps can run there in one go, and how."""

    def measure(self, part: SampleGroup) -> None: ...


class PendingBatch:
    """A batch that the workers are making.

    Whatever cannot be done in the background is left for `finish`, in the loader's caller.
    """

    def __init__(self, request: BatchRequest, helpers: Workers) -> None:
        self.request, self.is_started = request, False
        self.has_stopped = threading.Event()
        self.error: BaseException | None = None
        self._helpers, self._recipe = helpers, helpers.recipe
        self._parts: list[SampleGroup] = []
        self._made: BuiltBatch | None = None
        self._lock, self._tasks_left, self._is_cancelled = threading.Lock(), 0, False

    def try_first_samples(self, count: int) -> list[SampleGroup]:
        """One at a time and right here, to see what they cost."""
        self._parts = self._recipe.split(self.request, 0, 1, stop=count)
        with one_torch_thread():
            for part in self._parts:
                self._advance_here(part)
        return self._parts

    def start(self, part_size: int) -> None:
        self.is_started = True
        if self._recipe.take:
            return self._submit([self._take], then=self.has_stopped.set)
        parts = self._recipe.split(self.request, len(self._parts), part_size)
        self._parts += parts
        if self._recipe.settings.samples.is_in_memory or self.request.given is not None:
            with private.bare_kernels():  # The engine must not move the copies while a thread has them.
                for part in parts:
                    self._recipe.advance(part, 1, self._helpers.run_here)
        self._submit([functools.partial(self._advance, part) for part in parts], then=self._put_together)

    def cancel(self) -> None:
        self._is_cancelled = True

    def finish(self) -> BuiltBatch:
        if self.error:
            raise self.error
        recipe = self._recipe
        if recipe.take and not self.is_started and not self._parts:
            self._made = recipe.take_whole(self.request)
        if self._made is None:
            self._parts += recipe.split(
                self.request, sum(len(p.values) for p in self._parts), len(self.request.indices)
            )
            with one_torch_thread():
                for part in self._parts:
                    self._advance_here(part)
                self._made = recipe.put_together(self.request, self._parts, self._helpers.run_here)
            for copy in self._made.copies:
                self._copy(copy)
            self._made.copies = []
        return self._made

    def _advance_here(self, part: SampleGroup) -> None:
        if part.done < len(self._recipe.steps):
            while part.done < len(self._recipe.steps):
                self._recipe.advance(part, 1, self._helpers.run_here)
            self._helpers.measure(part)

    # In the background

    def _take(self) -> None:
        self._made = self._recipe.take_whole(self.request)

    def _advance(self, part: SampleGroup) -> None:
        while steps := self._recipe.steps[part.done :]:
            count, run = self._helpers.in_background(steps)
            if not count:
                return
            self._recipe.advance(part, count, run)
        self._helpers.measure(part)

    def _put_together(self) -> None:
        collate = self._recipe.collate
        count, run = self._helpers.in_background([collate] if collate else [])
        if (collate and not count) or any(part.done < len(self._recipe.steps) for part in self._parts):
            return self.has_stopped.set()
        self._made = self._recipe.put_together(self.request, self._parts, run)
        copies, self._made.copies, self._parts = self._made.copies, [], []
        if not copies:
            return self.has_stopped.set()
        self._submit([functools.partial(self._copy, copy) for copy in copies], then=self.has_stopped.set)

    def _copy(self, copy: Callable[[], None]) -> None:
        assert self._made
        started = time.perf_counter()
        copy()
        self._made.seconds[self._made.stage_of_copies] += time.perf_counter() - started

    def _submit(self, tasks: list[Task], then: Task) -> None:
        """Whoever ends the last task goes on with `then`."""
        tasks = tasks or [lambda: None]
        self._tasks_left = len(tasks)
        self._helpers.submit(self.request.number, [functools.partial(self._run, task, then) for task in tasks])

    def _run(self, task: Task, then: Task) -> None:
        try:
            if not self._is_cancelled:
                task()
            with self._lock:
                self._tasks_left -= 1
                is_last = not self._tasks_left
            if is_last and not self._is_cancelled:
                then()
        except BaseException as error:
            self.error, self._is_cancelled = self.error or error, True
            self.has_stopped.set()


class Epoch:
    """The batches of one epoch, prefetched and handed over in order.

    A batch is a pure function of its request, so one that is under way can always be dropped and made again.
    """

    def __init__(self, worker_pool: WorkerPool, requests: BatchRequests) -> None:
        self._worker_pool, self._requests = worker_pool, requests
        self._under_way: deque[PendingBatch] = deque()
        self._has_more = True
        self._foreign = [placement for step, placement in worker_pool.placements.items() if step.is_foreign]
        self._states = self._unguarded_states()
        self._stream_error: Exception | None = None
        worker_pool.on_leaving = self._start_over

    def __iter__(self) -> Iterator[BuiltBatch]:
        worker_pool, delivered = self._worker_pool, time.perf_counter()
        while True:
            asked, is_first = time.perf_counter(), not worker_pool.is_tried
            if worker_pool.depth:
                self._notice_assignments()
            if (made := self._next()) is None:
                return
            if is_first:
                worker_pool.after_first_batch()
            now = time.perf_counter()
            worker_pool.after_batch(made.samples, now - delivered, now - asked)
            delivered = now
            if worker_pool.depth:
                self._offload_and_prefetch(worker_pool.depth)
                for placement in self._foreign:
                    placement.was_assigned_to()
            yield made
            del made

    def close(self) -> None:
        for assembly in self._under_way:
            assembly.cancel()
        self._under_way.clear()
        self._requests.close()
        self._worker_pool.on_leaving = lambda: None
        self._worker_pool.end_epoch()

    def _next(self) -> BuiltBatch | None:
        worker_pool = self._worker_pool
        if not self._under_way and not self._take_request():
            if self._stream_error:
                raise self._stream_error
            return None
        if not worker_pool.is_tried and worker_pool.wants_a_trial():
            self._try(self._under_way[0])
        while worker_pool.depth:
            self._offload_and_prefetch(worker_pool.depth)
            assembly = self._under_way[0]
            while not assembly.has_stopped.wait(_SECONDS_BETWEEN_CHECKS):
                worker_pool.check_for_hangs()
            if not self._threads_drew(assembly):
                break
        else:
            worker_pool.make_room_for_a_batch()
        assembly = self._under_way.popleft()
        made = assembly.finish()
        made.number, made.is_stand_in = assembly.request.number, assembly.request.is_stand_in
        return made

    def _try(self, assembly: PendingBatch) -> None:
        if self._worker_pool.recipe.take:
            started, cpu_started = time.perf_counter(), time.thread_time()
            made = self._worker_pool.recipe.take_whole(assembly.request)
            seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
            self._worker_pool.footprint.note(size_of(made.content) // made.samples if made else 0, seconds)
            return self._worker_pool.after_trial([], seconds, cpu_seconds)
        parts = assembly.try_first_samples(_SAMPLES_TO_TRY)
        last = parts[-1].spent  # The first also opens and imports things.
        self._worker_pool.after_trial(parts, sum(each.seconds for each in last), sum(each.cpu_seconds for each in last))
        self._states = self._unguarded_states()

    def _unguarded_states(self) -> list[Any]:
        """Code may draw from a generator of its own for only a few samples, and none of those that were tried."""
        in_threads = [placement.step for placement in self._foreign if not placement.why_no_threads]
        return [*unguarded_states(), *(state for step in in_threads for state in step.generators.own_states())]

    def _take_request(self) -> bool:
        try:
            request = self._own_request() if self._has_more else None
        except Exception as error:  # The batches before it come first.
            request, self._stream_error = None, error
        if request:
            self._under_way.append(PendingBatch(request, self._worker_pool))
        self._has_more = request is not None
        return self._has_more

    def _own_request(self) -> BatchRequest | None:
        settings = self._worker_pool.settings
        while (request := self._requests.next()) and settings.data_shard:
            if not ((own := request.sharded(settings.data_shard)).is_stand_in and settings.is_evaluating):
                return own
        return request

    def _offload_and_prefetch(self, depth: int) -> None:
        worker_pool = self._worker_pool
        for at in range(depth):
            if at == len(self._under_way) and not (self._requests.is_ready() and self._take_request()):
                return
            if worker_pool.depth and not self._under_way[at].is_started:
                self._under_way[at].start(
                    worker_pool.footprint.part_size(worker_pool.processes.ready or worker_pool.threads.wanted)
                )

    def _threads_drew(self, assembly: PendingBatch) -> bool:
        """If `random` or NumPy has moved, it may as well have been the training. Nobody can tell, so it counts."""
        if not self._worker_pool.runs_foreign_code_in_threads():
            return False
        if not isinstance(assembly.error, DrawRefused) and self._states == self._unguarded_states():
            return False
        self._start_over()
        self._worker_pool.forbid(self._foreign, "it may draw random numbers")
        return True

    def _notice_assignments(self) -> None:
        """Batches that were made ahead would miss what the training does to the dataset."""
        assigned = [placement for placement in self._foreign if placement.was_assigned_to()]
        if assigned and self._worker_pool.settings.num_workers == "auto":
            self._start_over()
            self._worker_pool.forbid(assigned, "its attributes change in the middle of an epoch", processes_too=True)

    def _start_over(self) -> None:
        for assembly in self._under_way:
            assembly.cancel()
        self._worker_pool.threads.drain(self._worker_pool.settings.timeout)
        for at, assembly in enumerate(list(self._under_way)):
            for slot in assembly.request.slots or []:
                slot.content = []
            self._under_way[at] = PendingBatch(assembly.request, self._worker_pool)
