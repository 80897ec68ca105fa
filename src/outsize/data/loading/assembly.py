"""One batch on its way: its samples are spread over the workers, and so are the copies into its buffer."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from outsize.data.loading.recipe import Made, Part, Recipe, Runner, Ticket
from outsize.data.loading.steps import Keys, Spent, Step
from outsize.data.loading.threads import Task, one_torch_thread
from outsize.memory import private


class Helpers(Protocol):
    recipe: Recipe

    def run_here(self, steps: list[Step], values: list[Any], keys: Keys) -> tuple[list[Any], list[Spent]]: ...

    def submit(self, priority: int, tasks: list[Task]) -> None: ...

    def in_background(self, steps: list[Step]) -> tuple[int, Runner]:
        """How many of the first steps can run there in one go, and how."""

    def measure(self, part: Part) -> None: ...


class Assembly:
    """Whatever cannot be done in the background is left for `finish`, in the loader's caller."""

    def __init__(self, ticket: Ticket, helpers: Helpers) -> None:
        self.ticket, self.is_started = ticket, False
        self.has_stopped = threading.Event()
        self.error: BaseException | None = None
        self._helpers, self._recipe = helpers, helpers.recipe
        self._parts: list[Part] = []
        self._made: Made | None = None
        self._lock, self._tasks_left, self._is_cancelled = threading.Lock(), 0, False

    def try_first_samples(self, count: int) -> list[Part]:
        """One at a time and right here, to see what they cost."""
        self._parts = self._recipe.split(self.ticket, 0, 1, stop=count)
        with one_torch_thread():
            for part in self._parts:
                self._advance_here(part)
        return self._parts

    def start(self, part_size: int) -> None:
        self.is_started = True
        if self._recipe.take:
            return self._submit([self._take], then=self.has_stopped.set)
        parts = self._recipe.split(self.ticket, len(self._parts), part_size)
        self._parts += parts
        if self._recipe.settings.samples.is_in_memory or self.ticket.given is not None:
            with private.bare_kernels():  # The engine must not move the copies while a thread has them.
                for part in parts:
                    self._recipe.advance(part, 1, self._helpers.run_here)
        self._submit([functools.partial(self._advance, part) for part in parts], then=self._put_together)

    def cancel(self) -> None:
        self._is_cancelled = True

    def finish(self) -> Made:
        if self.error:
            raise self.error
        recipe = self._recipe
        if recipe.take and not self.is_started and not self._parts:
            self._made = recipe.take_whole(self.ticket)
        if self._made is None:
            self._parts += recipe.split(self.ticket, sum(len(p.values) for p in self._parts), len(self.ticket.indices))
            with one_torch_thread():
                for part in self._parts:
                    self._advance_here(part)
                self._made = recipe.put_together(self.ticket, self._parts, self._helpers.run_here)
            for copy in self._made.copies:
                self._copy(copy)
            self._made.copies = []
        return self._made

    def _advance_here(self, part: Part) -> None:
        if part.done < len(self._recipe.steps):
            while part.done < len(self._recipe.steps):
                self._recipe.advance(part, 1, self._helpers.run_here)
            self._helpers.measure(part)

    # In the background

    def _take(self) -> None:
        self._made = self._recipe.take_whole(self.ticket)

    def _advance(self, part: Part) -> None:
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
        self._made = self._recipe.put_together(self.ticket, self._parts, run)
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
        self._helpers.submit(self.ticket.number, [functools.partial(self._run, task, then) for task in tasks])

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
