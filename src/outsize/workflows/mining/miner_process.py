"""The trainer's end of a miner: its process, the weights that go down, and the queue of what comes up."""

import os
import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace

from outsize.data.errors import WorkerError
from outsize.memory import room
from outsize.memory.errors import BudgetError
from outsize.memory.offload.reservations import Reservation, reservations
from outsize.memory.sizes import MIB
from outsize.runtime import pickling, processes, shipping
from outsize.weights.exchange import owners
from outsize.weights.exchange.exchange import Exchange
from outsize.workflows.mining.miner import HardSamples, Miner, main

# Until the miner has told: Python with torch and a library of models.
_BASE_BYTES, _LEAST_WORKING_BYTES = 400 * MIB, 32 * MIB
_SHARE_OF_THE_ROOM = 4
_SMOOTHING = 0.1


class MinerProcess:
    """A miner's process, from its start to its end.

    Attributes:
        queue: Pairs of the weights' step and a candidate's index. When it is full, the oldest fall out.
        concentration: A running mean of that of the finds.
        error: What ended the miner.
        has_left: It was ended to make room for an operation of the training.
    """

    def __init__(self, miner: Miner, threads: int) -> None:
        self.queue: deque[tuple[int, int]] = deque(maxlen=miner.queue)
        self._lock, self.concentration = threading.Lock(), 0.0
        self.error: BaseException | None = None
        self.scored, self.found, self.has_left = 0, 0, False
        self._process: processes.Process | None = None
        self._reservation, self._pid = Reservation(lambda: None, self._leave), os.getpid()
        with ExitStack() as stack:
            self._folder = stack.enter_context(owners.own_folder())
            self.exchange = Exchange(self._folder / "weights", keep=1)
            shipping.write_task(self._within_the_limit(miner, stack), self._folder)
            started = threading.Event()
            self._listener = threading.Thread(target=self._listen, args=[miner, threads, started], daemon=True)
            self._listener.start()
            stack.callback(self._end)
            started.wait()
            self._stack = stack.pop_all()

    def take(self, place: float) -> tuple[int, int]:
        """Remove the pair at that place in the queue, from 0 to below 1."""
        with self._lock:
            pair = self.queue[at := int(place * len(self.queue))]
            del self.queue[at]
        return pair

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._stack.close()

    def _within_the_limit(self, miner: Miner, stack: ExitStack) -> Miner:
        """In a budget, the miner has a quarter of the room to work in, and the training gets that much less."""
        self._working_bytes, self._limit = 0, room.enclosing_limit()
        if not self._limit:
            return miner
        base = _BASE_BYTES + sum(each.nbytes for each in miner.model.parameters())
        room.require_room(base + _LEAST_WORKING_BYTES, "The miner's process", "")
        self._working_bytes = max(_LEAST_WORKING_BYTES, (room.room_bytes() - base) // _SHARE_OF_THE_ROOM)
        self._reserve(base, 0)
        reservations.append(self._reservation)
        stack.callback(reservations.remove, self._reservation)
        room.make_room()
        return replace(miner, budget_options=miner.budget_options._replace(host_limit=f"+{self._working_bytes}"))

    def _listen(self, miner: Miner, threads: int, started: threading.Event) -> None:
        """Linux ends the miner with the thread that started it, so this one does that."""
        try:
            process = processes.start(main, str(self._folder), threads=threads, device=miner.device, has_pipes=True)
            self._process = process
        except OSError as error:
            self.error = error
            return
        finally:
            started.set()
        assert process.stdout
        with process, suppress(EOFError):
            while isinstance(message := pickling.decode(pickling.receive(process.stdout)), HardSamples):
                self._take(message)
            self.error = self._for_the_whole(message) if isinstance(message, BudgetError) else message
            process.kill()
        if not self.error and not self.has_left:
            self.error = WorkerError(f"The miner {processes.how_it_ended(process.returncode)}.")

    def _for_the_whole(self, error: BudgetError) -> BudgetError:
        """The user states the limit of both processes, and the miner gets a share of any rise."""
        if not self._limit or error.needed_bytes <= self._working_bytes:
            return error
        needed = self._limit + _SHARE_OF_THE_ROOM * (error.needed_bytes - self._working_bytes)
        context = "The miner has a share of the limit. In the miner: "
        return error.amended(needed, context, ", lower `batch_size` in `mine`")

    def _take(self, find: HardSamples) -> None:
        with self._lock:
            self.queue.extend([(find.step, index) for index in find.indices])
        self.concentration += (find.concentration - self.concentration) * (_SMOOTHING if self.scored else 1)
        self.scored, self.found = self.scored + find.scored, self.found + len(find.indices)
        if self._reservation.child_bytes:
            self._reserve(find.base_bytes, find.grown_bytes)

    def _reserve(self, base_bytes: int, grown_bytes: int) -> None:
        """All its room stays free, but only what it has taken counts towards the peak."""
        taken = min(grown_bytes, self._working_bytes)
        self._reservation.promised_bytes, self._reservation.child_bytes = (
            self._working_bytes - taken,
            base_bytes + taken,
        )

    def _leave(self) -> None:
        self.has_left = True
        self._end()

    def _end(self) -> None:
        if self._process:
            self._process.kill()
        if self._listener is not threading.current_thread():
            self._listener.join()
        self._reservation.child_bytes = self._reservation.promised_bytes = 0
