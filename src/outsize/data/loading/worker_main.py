"""The inside of a loader's worker process."""

import faulthandler
import mmap
import os
import pickle
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from outsize.data.loading.steps import Failure, SeedKeys, Step, StepTime
from outsize.data.samples import copied
from outsize.memory.tiers import system
from outsize.runtime import child, module_settings, pickling

_SECONDS_BETWEEN_READINGS = 0.5


class PickledStep(NamedTuple):
    """The user's code for one step.

    Attributes:
        shared: The offset and length of each large array, in the file that all workers map.
        trial: An argument for which it has to give the same result twice.
    """

    stage: str
    is_foreign: bool
    body: bytes
    shared: list[tuple[int, int]]
    trial: list[Any]


class LoadMessage(NamedTuple):
    """Gives a worker the user's code."""

    pickled_steps: list[PickledStep]
    default_dtype: str
    settings: module_settings.ModuleSettings


class RunMessage(NamedTuple):
    """Asks a worker to take some samples through some steps."""

    stages: list[str]
    values: list[Any]
    keys: SeedKeys


class Reply(NamedTuple):
    """A worker's answer."""

    result: Any
    error: BaseException | None
    held_bytes: int


class _StepRunner:
    """A worker's steps, and its answers to messages."""

    def __init__(self, timeout: float, shared_file: int, crash_file: int) -> None:
        self._timeout, self._shared_file, self._crash_file = timeout, shared_file, crash_file
        self._has_torch, self._default_dtype = False, "float32"
        self._steps: dict[str, Step] = {}
        self._held_bytes, self._next_reading = 0, 0.0

    def answer(self, parts: list[Any]) -> Any:
        message = pickling.decode(parts)
        if isinstance(message, LoadMessage):
            return self._load(message)
        faulthandler.dump_traceback_later(self._timeout, exit=True, file=self._crash_file)
        try:
            self._notice_torch()
            if not self._has_torch:
                # The code may import torch as it runs, and draw from it unseeded. Then it has to run again.
                result = self._run(message._replace(values=copied(message.values)))
                if not self._notice_torch():
                    return result
            return self._run(message)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _load(self, message: LoadMessage) -> None:
        self._default_dtype, self._steps = message.default_dtype, {}
        for pickled_step in message.pickled_steps:
            memory = memoryview(
                mmap.mmap(self._shared_file, 0, access=mmap.ACCESS_COPY) if pickled_step.shared else b""
            )
            function = pickle.loads(
                pickled_step.body, buffers=[memory[at : at + size] for at, size in pickled_step.shared]
            )
            self._steps[pickled_step.stage] = Step(pickled_step.stage, function, is_foreign=pickled_step.is_foreign)
        module_settings.apply(message.settings)
        self._notice_torch()
        for pickled_step in message.pickled_steps:
            trial = RunMessage([pickled_step.stage], pickled_step.trial, SeedKeys("", [0], [0]))
            if pickled_step.trial and pickling.encode(self._run(trial)[0]) != pickling.encode(self._run(trial)[0]):
                raise ValueError("it keeps a state of its own, and gave two results for one sample")

    def _run(self, message: RunMessage) -> tuple[list[Any], list[StepTime]]:
        values, spent = message.values, []
        for stage in message.stages:
            values, cost = self._steps[stage].run(values, message.keys, owns_generators=True)
            spent.append(cost)
        return [
            Failure(child.sendable(v.error, "a worker process"), v.stage) if type(v) is Failure else v for v in values
        ], spent

    def _notice_torch(self) -> bool:
        """Whether it has been imported since the last time."""
        if self._has_torch or not (torch := sys.modules.get("torch")):
            return False
        self._has_torch = True
        torch.set_default_dtype(getattr(torch, self._default_dtype))
        for step in self._steps.values():
            step.look_again()
        return True

    def held_bytes(self, *, is_due: bool) -> int:
        """Its share of the memory, and the most that its work has taken on top of that."""
        if is_due or time.monotonic() > self._next_reading:
            usage = psutil.Process().memory_full_info()
            self._held_bytes = getattr(usage, "pss", usage.uss) + max(0, system.high_water_bytes() - usage.rss)
            self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        return self._held_bytes


def main(timeout: float, shared_file: int, crash_file: int) -> None:
    inbox, outbox = os.fdopen(os.dup(0), "rb"), child.become_helper()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable(crash_file)
    worker = _StepRunner(timeout, shared_file, crash_file)
    with suppress(EOFError, BrokenPipeError):
        for served in range(sys.maxsize):
            parts = pickling.receive(inbox)
            try:
                reply = pickling.encode(Reply(worker.answer(parts), None, worker.held_bytes(is_due=served < 3)))
            except Exception as error:
                reply = pickling.encode(
                    Reply(None, child.sendable(error, "a worker process"), worker.held_bytes(is_due=False))
                )
            pickling.send(outbox, reply)
            del parts, reply
