"""The one thread that runs the model. It joins the requests that are waiting, and swaps weights between batches."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from outsize.serving import batch_trees
from outsize.serving.inference.metrics import Metrics
from outsize.serving.inference.protocol import Arrays, Refusal
from outsize.serving.inference.signature import Signature
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.predicting.grids import as_array
from outsize.serving.predicting.sizing import Sizer

# Clients that were answered together come back together, and are worth a short wait.
_LONGEST_WAIT_SECONDS = 0.002
# A signal may wake another thread, and its handler then waits until this one runs.
_SECONDS_BETWEEN_SIGNALS = 0.2


@dataclass(eq=False)
class Task:
    """One request's samples.

    Attributes:
        result: The version and the outputs, or what went wrong.
    """

    arrays: Arrays
    waiter: Any
    result: tuple[str, Arrays] | Exception | None = None

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def sample_bytes(self) -> int:
        return sum(each.nbytes for each in self.arrays.values()) // len(self)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [each.shape[1:] for each in self.arrays.values()]


class Batcher:
    """Takes tasks from any thread, and answers them in the one that calls `run`.

    Attributes:
        on_done: Gets each batch's tasks at once, since waking another thread costs as much as a small request.
    """

    def __init__(self, predictor: LoadedModel, signature: Signature, sizer: Sizer, metrics: Metrics) -> None:
        self.predictor, self.signature, self._sizer, self._metrics = predictor, signature, sizer, metrics
        self.on_done: Callable[[list[Task]], None] = lambda tasks: None
        self._changed, self._tasks, self._expected = threading.Condition(), deque[Task](), 1
        self._actions: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wanted, self._is_running = 1, True

    def submit(self, task: Task) -> None:
        with self._changed:
            self._tasks.append(task)
            if len(self._tasks) >= self._wanted:
                self._changed.notify()

    def between_batches(self, action: Callable[[], Any]) -> Any:
        """From another thread, which waits for the result."""
        with self._changed:
            self._actions.append((action, future := Future[Any]()))
            self._changed.notify()
        return future.result()

    def stop(self) -> None:
        self.between_batches(lambda: setattr(self, "_is_running", False))

    def run(self) -> None:
        with self.predictor.evaluating():
            while self._is_running:
                tasks = self._next_tasks()
                while self._actions:
                    action, future = self._actions.popleft()
                    try:
                        future.set_result(action())
                    except Exception as error:
                        future.set_exception(error)
                if tasks:
                    self._answer(tasks)
                    self.on_done(tasks)
                del tasks

    def _next_tasks(self) -> list[Task]:
        with self._changed:
            self._wanted = 1
            self._changed.wait_for(lambda: self._tasks or self._actions, _SECONDS_BETWEEN_SIGNALS)
            if not self._tasks:
                return []
            self._wanted = self._expected
            self._changed.wait_for(lambda: len(self._tasks) >= self._wanted, _LONGEST_WAIT_SECONDS)
            waiting, self._tasks, self._wanted = self._tasks, deque(), 2**30
            first, taken, samples = waiting[0], list[Task](), 0
            most, shapes = self._sizer.size_for_bytes(first.sample_bytes), first.shapes
            for task in waiting:
                if task is first or (task.shapes == shapes and samples + len(task) <= most):
                    taken.append(task)
                    samples += len(task)
                else:
                    self._tasks.append(task)
            self._expected = len(taken)
            return taken

    def _answer(self, tasks: list[Task]) -> None:
        try:
            arrays = {name: np.concatenate([task.arrays[name] for task in tasks]) for name in tasks[0].arrays}
            outputs, start = self._predict(arrays, sum(map(len, tasks))), 0
            for task in tasks:
                span = slice(start, start := start + len(task))
                task.result = self.predictor.version, {name: each[span] for name, each in outputs.items()}
        except Exception as error:
            if len(tasks) > 1:  # One bad request must not fail the others.
                for task in tasks:
                    self._answer([task])
            else:
                status = 413 if isinstance(error, MemoryError) else 400
                tasks[0].result = Refusal(
                    f"The model refuses the input. {type(error).__name__}: {error!s:.400}", status
                )

    def _predict(self, arrays: Arrays, count: int) -> Arrays:
        inputs, parts = self.signature.inputs_from(arrays), list[list[Any]]()
        for start in range(0, count, size := self._sizer.size_for(inputs)):
            batch = batch_trees.rows(inputs, slice(start, start + size)) if count > size else inputs
            samples = min(size, count - start)
            self._metrics.batches.observe(samples)
            for outputs in batch_trees.with_rows(self.predictor.forward(batch), samples, self.signature.ranks):
                parts.append(list(map(as_array, batch_trees.tensors_of(outputs))))
        columns = [each[0] if len(each) == 1 else np.concatenate(each) for each in zip(*parts, strict=True)]
        return {spec.name: column for spec, column in zip(self.signature.outputs, columns, strict=True)}
