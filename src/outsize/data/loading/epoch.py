"""One pass over the data: keeping batches under way, and handing them over in order."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from outsize.data.loading.assembly import Assembly
from outsize.data.loading.crew import Crew
from outsize.data.loading.entropy import Drew
from outsize.data.loading.generators import unguarded_states
from outsize.data.loading.recipe import Made, Ticket
from outsize.data.loading.tickets import Tickets
from outsize.data.trees import size_of

_SAMPLES_TO_TRY = 2
_SECONDS_BETWEEN_CHECKS = 0.2


class Epoch:
    """A batch is a pure function of its ticket, so one that is under way can always be dropped and made again."""

    def __init__(self, crew: Crew, tickets: Tickets) -> None:
        self._crew, self._tickets = crew, tickets
        self._under_way: deque[Assembly] = deque()
        self._has_more = True
        self._foreign = [placement for step, placement in crew.placements.items() if step.is_foreign]
        self._states = self._unguarded_states()
        self._stream_error: Exception | None = None
        crew.on_leaving = self._start_over

    def __iter__(self) -> Iterator[Made]:
        crew, delivered = self._crew, time.perf_counter()
        while True:
            asked, is_first = time.perf_counter(), not crew.is_tried
            if crew.depth:
                self._notice_assignments()
            if (made := self._next()) is None:
                return
            if is_first:
                crew.after_first_batch()
            now = time.perf_counter()
            crew.after_batch(made.samples, now - delivered, now - asked)
            delivered = now
            if crew.depth:
                self._work_ahead(crew.depth)
                for placement in self._foreign:
                    placement.was_assigned_to()
            yield made
            del made

    def close(self) -> None:
        for assembly in self._under_way:
            assembly.cancel()
        self._under_way.clear()
        self._tickets.close()
        self._crew.on_leaving = lambda: None
        self._crew.end_epoch()

    def _next(self) -> Made | None:
        crew = self._crew
        if not self._under_way and not self._take_ticket():
            if self._stream_error:
                raise self._stream_error
            return None
        if not crew.is_tried and crew.wants_a_trial():
            self._try(self._under_way[0])
        while crew.depth:
            self._work_ahead(crew.depth)
            assembly = self._under_way[0]
            while not assembly.has_stopped.wait(_SECONDS_BETWEEN_CHECKS):
                crew.check_for_hangs()
            if not self._threads_drew(assembly):
                break
        else:
            crew.make_room_for_a_batch()
        assembly = self._under_way.popleft()
        made = assembly.finish()
        made.number, made.is_stand_in = assembly.ticket.number, assembly.ticket.is_stand_in
        return made

    def _try(self, assembly: Assembly) -> None:
        if self._crew.recipe.take:
            started, cpu_started = time.perf_counter(), time.thread_time()
            made = self._crew.recipe.take_whole(assembly.ticket)
            seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
            self._crew.footprint.note(size_of(made.content) // made.samples if made else 0, seconds)
            return self._crew.after_trial([], seconds, cpu_seconds)
        parts = assembly.try_first_samples(_SAMPLES_TO_TRY)
        last = parts[-1].spent  # The first also opens and imports things.
        self._crew.after_trial(parts, sum(each.seconds for each in last), sum(each.cpu_seconds for each in last))
        self._states = self._unguarded_states()

    def _unguarded_states(self) -> list[Any]:
        """Code may draw from a generator of its own for only a few samples, and none of those that were tried."""
        in_threads = [placement.step for placement in self._foreign if not placement.why_no_threads]
        return [*unguarded_states(), *(state for step in in_threads for state in step.generators.own_states())]

    def _take_ticket(self) -> bool:
        try:
            ticket = self._own_ticket() if self._has_more else None
        except Exception as error:  # The batches before it come first.
            ticket, self._stream_error = None, error
        if ticket:
            self._under_way.append(Assembly(ticket, self._crew))
        self._has_more = ticket is not None
        return self._has_more

    def _own_ticket(self) -> Ticket | None:
        settings = self._crew.settings
        while (ticket := self._tickets.next()) and settings.hand:
            if not ((own := ticket.dealt(settings.hand)).is_stand_in and settings.is_evaluating):
                return own
        return ticket

    def _work_ahead(self, depth: int) -> None:
        crew = self._crew
        for at in range(depth):
            if at == len(self._under_way) and not (self._tickets.is_ready() and self._take_ticket()):
                return
            if crew.depth and not self._under_way[at].is_started:
                self._under_way[at].start(crew.footprint.part_size(crew.processes.ready or crew.threads.wanted))

    def _threads_drew(self, assembly: Assembly) -> bool:
        """If `random` or NumPy has moved, it may as well have been the training. Nobody can tell, so it counts."""
        if not self._crew.runs_foreign_code_in_threads():
            return False
        if not isinstance(assembly.error, Drew) and self._states == self._unguarded_states():
            return False
        self._start_over()
        self._crew.forbid(self._foreign, "it may draw random numbers")
        return True

    def _notice_assignments(self) -> None:
        """Batches that were made ahead would miss what the training does to the dataset."""
        assigned = [placement for placement in self._foreign if placement.was_assigned_to()]
        if assigned and self._crew.settings.num_workers == "auto":
            self._start_over()
            self._crew.forbid(assigned, "its attributes change in the middle of an epoch", processes_too=True)

    def _start_over(self) -> None:
        for assembly in self._under_way:
            assembly.cancel()
        self._crew.threads.drain(self._crew.settings.timeout)
        for at, assembly in enumerate(list(self._under_way)):
            for slot in assembly.ticket.slots or []:
                slot.content = []
            self._under_way[at] = Assembly(assembly.ticket, self._crew)
