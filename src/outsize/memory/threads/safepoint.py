"""Safepoints: pausing Python's other threads while a storage moves, since the engine does not see what they do to it.

A thread stops before its next bytecode instruction, where it cannot be in the middle of a kernel. One that is inside
a native call is waited for, unless that call is itself a wait.
"""

import gc
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from outsize.memory.threads import membership, states
from outsize.memory.threads.hooks import before_next_instruction, is_in_a_hook
from outsize.runtime.frames import of_other_threads

_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 2e-4, 300


class _Pause:
    """The threads that are held, from the outermost `paused` block's start to its end."""

    def __init__(self, undo: ExitStack) -> None:
        self.receivers: set[int] = set()
        self._undo, self._gate = undo, threading.Lock()
        self.hooked: set[int] = set()
        self._stopped: set[int] = set()
        self._gate.acquire()
        undo.callback(self._gate.release)

    def hold(self, *, members_too: bool) -> None:
        started = time.monotonic()
        while running := self._running(_others(members_too=members_too)):
            if time.monotonic() - started > _LONGEST_WAIT_SECONDS:
                raise TimeoutError(_stuck(*next(iter(running.items()))))
            for chore in _chores:
                chore()
            time.sleep(_POLL_SECONDS)

    def _running(self, frames: dict[int, FrameType]) -> dict[int, FrameType]:
        if new := frames.keys() - self.hooked:
            self.hooked |= new
            self._undo.enter_context(before_next_instruction(new, _stop))
            return frames  # They may have gone on meanwhile.
        calls = {ident: states.called_name(frames[ident]) for ident in frames.keys() - self._stopped}
        self.receivers |= {ident for ident, name in calls.items() if states.fills_a_buffer(name)}
        in_doubt = [ident for ident, name in calls.items() if not states.is_a_wait(name, ident)]
        # One that is still leaving the last pause runs an instruction before it can be stopped again.
        leaving = [ident for ident in calls if is_in_a_hook(frames[ident]) or frames[ident].f_code is _stop.__code__]
        return {ident: frames[ident] for ident in [*leaving, *itertools.filterfalse(states.is_idle, in_doubt)]}

    def wait_for_the_end(self) -> None:
        self._stopped.add(threading.get_ident())
        try:
            with self._gate:
                pass
        except BaseException:  # Ctrl-C, in the main thread. Its handlers must not run any sooner.
            self.wait_for_the_end()
            raise


_current: list[_Pause] = []
_chores: list[Callable[[], None]] = []


def _stop() -> None:
    """The next pause may have begun by the time that this thread wakes."""
    while (latest := _current[:1]) and threading.get_ident() in latest[0].hooked:
        latest[0].wait_for_the_end()


@contextmanager
def from_the_background(meanwhile: Callable[[], None]) -> Iterator[None]:
    """For a thread of the engine's own, which may find the program anywhere. So every pause holds all threads.

    `meanwhile` is called again and again while one of them is in a long native call.
    """
    _chores.append(meanwhile)
    try:
        yield
    finally:
        _chores.remove(meanwhile)


@contextmanager
def paused(*, members_too: bool = True) -> Iterator[None]:
    """Hold the other threads for the block, which must take no lock that one of them could have.

    The caller has the engine's lock.

    Args:
        members_too: Also those that belong to the budget. Their operations wait for that lock anyway, so it takes a
            storage that they can reach in another way.
    """
    members_too = members_too or bool(_chores)
    with ExitStack() as undo:
        if not _current and not is_alone(members_too=members_too):
            if gc.isenabled():  # A finalizer may take any lock.
                gc.disable()
                undo.callback(gc.enable)
            _current.append(_Pause(undo))
            undo.callback(_current.clear)
        if _current:
            _current[0].hold(members_too=members_too)
        yield


def is_paused() -> bool:
    return bool(_current)


def is_alone(*, members_too: bool = True) -> bool:
    """Whether there is no thread to pause."""
    return not _others(members_too=members_too)


def copy_undisturbed(copy: Callable[[], None]) -> None:
    """Copy until no paused thread has woken meanwhile in a call such as `recv_into`, which writes before it returns."""
    receivers = list(_current[0].receivers) if _current else []
    while True:
        before = list(map(states.cpu_seconds, receivers))
        copy()
        if before == list(map(states.cpu_seconds, receivers)):
            return


def _others(*, members_too: bool) -> dict[int, FrameType]:
    frames = of_other_threads()
    exempt = membership.exempt_from_pausing(members_too=members_too) if frames else ()
    return {ident: frame for ident, frame in frames.items() if ident not in exempt}


def _stuck(ident: int, frame: FrameType) -> str:
    name = getattr(membership.by_ident().get(ident), "name", ident)
    return (
        f"The thread {name!r} has been computing for {_LONGEST_WAIT_SECONDS} s in one call, at "
        f"{frame.f_code.co_filename}:{frame.f_lineno}, and may be using a tensor that has to be moved. "
        "Start that thread inside the budget, or give its work to a process."
    )
