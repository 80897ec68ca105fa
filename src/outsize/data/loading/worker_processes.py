"""The worker processes, as the loader's threads see them: a call that blocks, and never for ever."""

import sys
import tempfile
import threading
from contextlib import suppress
from typing import IO, Any

import torch

from outsize.data.errors import WorkerError
from outsize.data.loading.steps import SeedKeys, Step, StepTime
from outsize.data.loading.worker_main import LoadMessage, PickledStep, RunMessage, main
from outsize.memory.sizes import MIB
from outsize.runtime import module_settings, pickling, processes

# A worker has its next task at hand while its last reply is being taken.
TASKS_EACH = 2


class _Process:
    """One worker process, and the pipes to it."""

    def __init__(self, timeout: float, shared_file: IO[bytes] | None) -> None:
        self.held_bytes, self.tasks = 0, 0
        self.loaded: list[memoryview] | None = None
        self._timeout = timeout
        self._sending, self._receiving, self._reading_crash = threading.Lock(), threading.Lock(), threading.Lock()
        self._crash_file = tempfile.TemporaryFile()  # noqa: SIM115
        files = [shared_file.fileno(), self._crash_file.fileno()] if shared_file else []
        self._popen = processes.start(main, timeout, *files or [-1, 2], threads=1, has_pipes=True, files=files)
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._popen.stdin, self._popen.stdout)):
                with suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)

    def call(self, message: list[memoryview], doing: str) -> Any:
        assert self._popen.stdin
        assert self._popen.stdout
        try:
            with self._sending:  # Held until it is this call's turn, so that replies find their callers.
                pickling.send(self._popen.stdin, message)
                self._receiving.acquire()
            try:
                parts = pickling.receive(self._popen.stdout)
            finally:
                self._receiving.release()
        except (EOFError, OSError, ValueError):
            raise self._death(doing) from None
        reply = pickling.decode(parts)
        self.held_bytes = reply.held_bytes
        if reply.error:
            raise reply.error
        return reply.result

    def wait(self) -> None:
        self._popen.wait()

    def stop(self) -> None:
        processes.end(self._popen)
        for file in filter(None, (self._popen.stdin, self._popen.stdout, self._crash_file)):
            with suppress(OSError):
                file.close()

    def _death(self, doing: str) -> WorkerError:
        processes.end(self._popen)
        code, stack = self._popen.returncode, ""
        with self._reading_crash, suppress(OSError, ValueError):  # Each call under way reads it.
            self._crash_file.seek(0)
            stack = self._crash_file.read(2**16).decode(errors="replace").strip()
        if stack.startswith("Timeout"):
            cause = f"hung for {self._timeout:g} s {doing}. If it is only slow, raise the loader's `timeout`"
        else:
            cause = processes.how_it_ended(code, doing)
        return WorkerError(
            f"A worker process {cause}. With num_workers=0 the same runs in this process.\n{stack}".strip()
        )


class WorkerProcesses:
    """A loader's worker processes. They only grow in number: to shrink, they are closed and others started.

    Attributes:
        wanted: How many have been started. Each serves once it has loaded the user's code.
        error: Why one could not.
        shared_file: For large arrays, which all workers map. `None` where a file cannot be handed down.
    """

    def __init__(self, timeout: float, shared_file: IO[bytes] | None) -> None:
        self.wanted, self.shared_file = 0, shared_file
        self.error: Exception | None = None
        self._timeout, self._is_closed = timeout, False
        self._all: list[_Process] = []
        self._ready: list[_Process] = []
        self._stages: set[str] = set()
        self._load: list[memoryview] = []
        self._changed = threading.Condition()

    def load(self, pickled_steps: list[PickledStep]) -> None:
        """Each worker takes this before its next task, unless it has the same already."""
        load = pickling.encode(
            LoadMessage(pickled_steps, str(torch.get_default_dtype()).removeprefix("torch."), module_settings.collect())
        )
        if list(map(bytes, load)) != list(map(bytes, self._load)) or any(
            pickled_step.shared for pickled_step in pickled_steps
        ):
            self._load = load
        self._stages = {pickled_step.stage for pickled_step in pickled_steps}

    def grow_to(self, count: int) -> None:
        for _ in range(count - self.wanted):
            threading.Thread(target=self._keep_one, name="outsize-worker", daemon=True).start()
        self.wanted = max(self.wanted, count)

    @property
    def ready(self) -> int:
        return len(self._ready)

    def held_bytes(self) -> list[int]:
        return [process.held_bytes for process in self._ready]

    def wait_until_ready(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self.error or self.ready == self.wanted, max(self._timeout, 120)):
                self.error = WorkerError("A worker process hangs while it imports the data's code.")

    def serves(self, step: Step) -> bool:
        return bool(self._ready) and step.stage in self._stages

    def run(self, steps: list[Step], values: list[Any], keys: SeedKeys) -> tuple[list[Any], list[StepTime]]:
        message = pickling.encode(RunMessage([step.stage for step in steps], values, keys))
        with self._changed:
            self._changed.wait_for(lambda: any(process.tasks < TASKS_EACH for process in self._ready))
            process = min(self._ready, key=lambda each: each.tasks)
            process.tasks += 1
        try:
            self._bring_up_to_date(process)
            return process.call(message, f"while on the samples {list(keys.indices)[:8]}")
        finally:
            with self._changed:
                process.tasks -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
        for process in self._all:
            process.stop()
        if self.shared_file:
            self.shared_file.close()

    def _bring_up_to_date(self, process: _Process) -> None:
        if process.loaded is not (load := self._load):
            process.call(load, "while it loaded the data's code")
            process.loaded = load

    def _keep_one(self) -> None:
        """Linux ends a worker with the thread that started it, so that thread stays."""
        try:
            with self._changed:
                if self._is_closed:
                    return
                self._all.append(process := _Process(self._timeout, self.shared_file))
            self._bring_up_to_date(process)
        except Exception as error:
            with self._changed:
                self.error = self.error or error
                self._changed.notify_all()
            return
        with self._changed:
            self._ready.append(process)
            self._changed.notify_all()
        process.wait()
