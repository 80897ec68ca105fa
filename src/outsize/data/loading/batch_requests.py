"""The requests for an epoch's batches: by index, by a source's own choice, or from a stream through a shuffle."""

import itertools
import queue
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from outsize.data.errors import WorkerError
from outsize.data.loading.batch_builder import BatchRequest
from outsize.data.loading.sample_cache import EchoedSamples
from outsize.data.loading.settings import Settings
from outsize.data.loading.worker_threads import one_torch_thread, stack_of
from outsize.data.order import Order
from outsize.data.samples import copied, size_of
from outsize.data.sources import Chooser
from outsize.memory import room
from outsize.memory.sizes import MIB
from outsize.runtime.reachable import is_users_code, names_in, objects_in
from outsize.runtime.rng import Generators, seed_of

_BUFFER_BYTES, _MOST_IN_BUFFER = 64 * MIB, 10_000
_BATCHES_AHEAD = 2
_RANDOM = re.compile(r"^[Rr]and|^(bernoulli|choices?|dropout|multinomial|normal|poisson|shuffle|uniform)_?$")


class BatchRequests(Protocol):
    """The source of an epoch's requests."""

    def is_ready(self) -> bool:
        """Whether `next` would answer at once."""

    def next(self) -> BatchRequest | None:
        """`None` at the end."""

    def close(self) -> None: ...


class IndexedRequests:
    """The requests of one epoch of a source that can be indexed."""

    def __init__(self, order: Order, epoch: int, start: int) -> None:
        self._order, self._epoch_key = order, f"{order.seed},{epoch}"
        self._batches, self._echoes = enumerate(order.batches(epoch, start), start), EchoedSamples(order.echo)

    def is_ready(self) -> bool:
        return True

    def next(self) -> BatchRequest | None:
        for number, indices in self._batches:
            slots = list(map(self._echoes.slot, indices.tolist())) if self._order.echo > 1 else None
            first = number * self._order.places_in_a_batch
            return BatchRequest(self._epoch_key, number, indices, range(first, first + len(indices)), slots=slots)
        return None

    def close(self) -> None:
        self._batches = enumerate([])


class ChosenRequests(IndexedRequests):
    """Requests whose samples the source chooses at the last moment.

    Args:
        due: Gives the number of the batch that the loader's caller takes next.
    """

    def __init__(self, order: Order, epoch: int, start: int, chooser: Chooser, due: Callable[[], int]) -> None:
        super().__init__(order, epoch, start)
        self._chooser, self._due = chooser, due

    def next(self) -> BatchRequest | None:
        if request := super().next():
            request.indices = self._chooser.choose(len(request.indices), request.number - self._due())
        return request


class StreamRequests:
    """The requests of one epoch. To start in the middle, it runs the stream up to there.

    It has random numbers of its own, seeded for the epoch. It moves to a thread if it shows no sign of drawing
    any: not in its first batch, in the objects that it holds, or in the names that its code uses.
    """

    def __init__(self, settings: Settings, epoch_key: str, start: int) -> None:
        self._settings, self._epoch_key = settings, epoch_key
        self._generators = Generators.of_data(settings.samples.stream)
        self._ahead: queue.Queue[BatchRequest | BaseException | None] = queue.Queue(_BATCHES_AHEAD)
        self._thread: threading.Thread | None = None
        self._is_closed, self._draws, self._sample_bytes = False, False, 0
        self._may_move = settings.num_workers != 0 and room.other_threads_may_read_tensors()
        self._begin(start)

    def is_ready(self) -> bool:
        return self._thread is None or not self._ahead.empty()

    def next(self) -> BatchRequest | None:
        if self._thread is None:
            request = self._next_here()
            fits = (_BATCHES_AHEAD + 1) * self._settings.samples_per_batch * self._sample_bytes * 8 <= self._room_bytes
            if request and self._may_move and fits and not self._draws and not self._may_draw_later():
                self._moved_at, self._thread = (
                    self._number,
                    threading.Thread(target=self._offload_and_prefetch, daemon=True),
                )
                self._thread.start()
            self._may_move = False
            return request
        try:
            outcome = self._ahead.get(timeout=self._settings.timeout)
        except queue.Empty:
            raise WorkerError(
                f"The stream gave no batch for {self._settings.timeout:g} s. If it is only slow, raise the loader's "
                f"`timeout`. It is at:\n{stack_of(self._thread.ident)}"
            ) from None
        if isinstance(outcome, Exception) and self._number == self._moved_at:
            self._thread = None  # It may be bound to its thread, as SQLite's connections are.
            self._begin(self._number)
            return self._next_here()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if self._thread and self._thread is not threading.current_thread():
            while not self._ahead.empty():
                self._ahead.get()
            self._thread.join(1)

    def _may_draw_later(self) -> bool:
        functions = [each.value for each in objects_in(self._settings.samples.stream) if is_users_code(each.value)]
        is_named = any(_RANDOM.search(name) for function in functions for name in names_in(function))
        return is_named or bool(self._generators.own_states())

    def _begin(self, start: int) -> None:
        self._samples, self._number, self._room_bytes = self._mixed(), 0, room.room_bytes()
        with self._generators.seeded(f"{self._epoch_key},stream"):
            self._random = self._generators.states()
        while self._number < start and self._next_here():
            pass

    def _next_here(self) -> BatchRequest | None:
        room.make_room(2 * self._settings.samples_per_batch * self._sample_bytes)
        callers, before = self._generators.states(), self._random
        try:
            self._generators.restore(before)
            with one_torch_thread():
                request = self._take()
            self._random = self._generators.states()
        finally:
            self._generators.restore(callers)
        self._draws |= self._may_move and self._random != before
        return request

    def _offload_and_prefetch(self) -> None:
        outcome: BatchRequest | BaseException | None
        with one_torch_thread():
            while not self._is_closed:
                try:
                    outcome = self._take()
                except BaseException as error:
                    outcome = error
                self._ahead.put(outcome)
                if not isinstance(outcome, BatchRequest):
                    return

    def _take(self) -> BatchRequest | None:
        size, started = self._settings.samples_per_batch, time.perf_counter()
        taken = list(itertools.islice(self._samples, size))
        if len(taken) < (size if self._settings.drop_last else 1):
            return None
        indices, samples = zip(*taken, strict=True)
        number, self._number, seconds = self._number, self._number + 1, time.perf_counter() - started
        positions = range(number * size, number * size + len(taken))
        return BatchRequest(self._epoch_key, number, np.array(indices), positions, list(samples), seconds=seconds)

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        assert self._settings.samples.stream
        index = -1
        try:
            for index, sample in enumerate(self._settings.samples.stream()):
                self._sample_bytes = self._sample_bytes or size_of(sample)
                yield index, copied(sample)  # Many a generator fills the same array again.
        except Exception as error:
            error.add_note(f"This happened while reading sample {index + 1} of the stream.")
            raise

    def _mixed(self) -> Iterator[tuple[int, Any]]:
        samples = self._numbered()
        if not self._settings.shuffle:
            yield from samples
            return
        buffer, length = list(itertools.islice(samples, 1)), self._settings.shuffle_buffer
        if length == "auto":
            length = max(2, min(_BUFFER_BYTES // max(1, self._sample_bytes), _MOST_IN_BUFFER))
        room.require_room(length * self._sample_bytes, "The shuffle buffer", ", or lower `shuffle_buffer`")
        room.make_room(length * self._sample_bytes)
        buffer += itertools.islice(samples, length - 1)
        generator = random.Random(seed_of(self._epoch_key, "shuffle"))
        for sample in samples:
            at = int(generator.random() * len(buffer))
            yield buffer[at]
            buffer[at] = sample
        yield from sorted(buffer, key=lambda _: generator.random())
