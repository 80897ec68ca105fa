"""Where the user's code may run: whether threads can share it, and whether it can be sent to a process."""

import functools
import io
import mmap
import pickle
import threading
import types
import zlib
from contextlib import suppress
from typing import IO, Any

import numpy as np

from outsize.data.loading.steps import Step
from outsize.data.loading.worker_main import PickledStep
from outsize.memory import room
from outsize.memory.sizes import MIB
from outsize.runtime import pickling, private
from outsize.runtime.reachable import is_array, is_closed_book, is_plain, objects_in, reachable

_LARGEST_CHECKSUM, _LARGEST_EARLY_PICKLE, _SHARED_FROM = 16 * MIB, 4 * MIB, MIB
_HARMLESS = (type, types.FunctionType, types.MethodType, type(threading.Lock()), type(threading.RLock()))


class Placement:
    """Whether one step may run in threads, and in processes.

    Attributes:
        no_threads: Why it must not run in one, or `None`.
        no_processes: Likewise.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.no_threads = "it has not been tried yet" if step.is_foreign else None
        self.no_processes: str | None = None
        self._trial: list[Any] = []
        self._early_pickle: bytes | None = None
        self._contents = contents_of(step.function) if step.is_foreign else []
        self._attributes = self._shallow()

    def before_trying(self) -> None:
        """Many a dataset opens its file on the first read, and cannot be pickled from then on."""
        if self.step.is_foreign:
            with suppress(Exception):
                self._early_pickle = self._pickled(None, _LARGEST_EARLY_PICKLE)[0]

    def after_trying(self, argument: Any) -> None:
        if not self.step.is_foreign:
            return
        has_changed = self.has_changed()
        if has_changed and self.step.stage == "reading":
            self._trial = [argument]
        self.no_threads = None
        if has_changed:
            self.no_threads = "it changes its own attributes"
        elif handle := next((value for _, value, *_ in objects_in(self.step.function) if _is_handle(value)), None):
            self.no_threads = f"it holds a {type(handle).__name__}"
        elif not room.other_threads_may_read_tensors():
            self.no_threads = "a budget moves tensors on this system"

    @property
    def why_no_threads(self) -> str | None:
        return "it draws random numbers" if self.step.draws else self.no_threads

    def has_changed(self) -> bool:
        """Since the last time that this was asked."""
        if not self.step.is_foreign:
            return False
        before, self._contents = self._contents, contents_of(self.step.function)
        return before != self._contents

    def was_assigned_to(self) -> bool:
        """A quick look at the object's own attributes, since the last one."""
        before, self._attributes = self._attributes, self._shallow()
        return len(before) != len(self._attributes) or any(
            a is not b for a, b in zip(before, self._attributes, strict=True)
        )

    def pickled_step(self, shared_file: IO[bytes] | None, most_bytes: int) -> PickledStep:
        try:
            body, shared = self._pickled(shared_file, most_bytes)
        except Exception:
            if self._early_pickle is None:
                raise
            body, shared = self._early_pickle, []
        return PickledStep(self.step.stage, self.step.is_foreign, body, shared, self._trial)

    def _pickled(self, shared_file: IO[bytes] | None, most_bytes: int) -> tuple[bytes, list[tuple[int, int]]]:
        body, shared = _Bounded(most_bytes), []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if shared_file is None or (nbytes := buffer.raw().nbytes) < _SHARED_FROM:
                return True
            body.spend(nbytes)
            shared.append((shared_file.seek(-shared_file.tell() % mmap.PAGESIZE, io.SEEK_CUR), nbytes))
            shared_file.write(buffer.raw())
            shared_file.flush()
            return False

        pickling.Pickler(body, stays_inside).dump(self.step.function)
        return body.getvalue(), shared

    def _shallow(self) -> list[Any]:
        function = self.step.function
        owner = function.args[0] if isinstance(function, functools.partial) and function.args else function
        return list(getattr(owner, "__dict__", {}).values()) if self.step.is_foreign else []


class _Bounded(io.BytesIO):
    """A buffer that refuses to grow past a size."""

    def __init__(self, most_bytes: int) -> None:
        self._left = most_bytes

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise MemoryError("a copy of it is too large for the limit")

    def write(self, data: Any, /) -> int:
        self.spend(memoryview(data).nbytes)
        return super().write(data)


def contents_of(code: Any) -> list[tuple[str, Any]]:
    return [(way, _summary(value)) for way, value in reachable(code)]


def _summary(value: Any) -> Any:
    if is_plain(value):
        return value if isinstance(value, bytes) else repr(value)
    if isinstance(value, np.ndarray):
        is_cheap = value.nbytes <= _LARGEST_CHECKSUM and not isinstance(value, np.memmap)
        return value.shape, zlib.crc32(value.tobytes()) if is_cheap else id(value)
    if is_array(value):
        return id(value), private.version(value)
    return type(value), len(value) if isinstance(value, dict | list | set) else None


def _is_handle(value: Any) -> bool:
    """An open file, a connection, a running generator: what cannot be copied has a position of its own."""
    if isinstance(value, io.IOBase):
        return True
    if is_closed_book(value) or isinstance(value, _HARMLESS) or hasattr(value, "__dict__"):
        return False
    try:
        value.__reduce_ex__(5)
    except Exception:
        return True
    return False
