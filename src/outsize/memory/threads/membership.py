"""Which threads belong to a budget: those that enter it, and those that start while it is active."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# These carry out the engine's own transfers, so it must never pause them.
TRANSFER_PREFIX = "outsize-transfer"

_members: Counter[int] = Counter()
_own: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_joining: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextmanager
def as_member() -> Iterator[None]:
    """Note that this thread's operations pass through the engine."""
    _members[ident := threading.get_ident()] += 1
    try:
        yield
    finally:
        _members[ident] -= 1
        if not _members[ident]:
            del _members[ident]


def forget_other_threads() -> None:
    """In a forked child, whose new threads may get their idents."""
    for ident in _members.keys() - {threading.get_ident()}:
        del _members[ident]


def is_member() -> bool:
    return threading.get_ident() in _members


def is_only_member() -> bool:
    return _members.keys() == {threading.get_ident()}


@contextmanager
def on_leave() -> Iterator[None]:
    """This member's operations pass the engine for a while, so it is paused like any thread outside the budget."""
    count = _members.pop(ident := threading.get_ident())
    try:
        yield
    finally:
        _members[ident] = count


def by_ident() -> dict[int, threading.Thread]:
    """The running threads. `threading.enumerate` takes a lock, which a paused thread may hold."""
    starting = vars(threading)["_limbo"].copy()  # `start` returns before a thread has moved to the other list.
    return {thread.ident: thread for thread in starting if thread.ident} | vars(threading)["_active"]


def exempt_from_pausing(*, members_too: bool) -> set[int]:
    """The idents of the threads that a safepoint lets run."""
    running = by_ident().items()
    transferring = {ident for ident, thread in running if thread.name.startswith(TRANSFER_PREFIX)}
    if members_too:
        return transferring
    return transferring | {ident for ident, thread in running if thread in _own} | set(_members)


def joined() -> set[int]:
    """The idents of those that belong to a budget or to outsize, also while they start and end."""
    return exempt_from_pausing(members_too=False) | {ident for ident, each in by_ident().items() if each in _joining}


def watch_starts(is_active: Callable[[], bool], join: Callable[[], AbstractContextManager[Any]]) -> None:
    """From now on, a thread that starts while `is_active()` runs inside `join()`. outsize's own do not."""
    start = threading.Thread.start
    _own.update(filter(_is_own, by_ident().values()))

    @functools.wraps(start)
    def starting(thread: threading.Thread) -> None:
        if _is_own(thread) or threading.current_thread() in _own:
            _own.add(thread)
        elif is_active() and thread.ident is None:
            _joining.add(thread)
            thread.run = functools.partial(run_as_member, thread, thread.run)  # type: ignore[method-assign]
        start(thread)

    def run_as_member(thread: threading.Thread, run: Callable[[], None]) -> None:
        del vars(thread)["run"]  # Or the thread and its arguments would be a cycle.
        with as_member(), join():
            run()

    threading.Thread.start = starting  # type: ignore[method-assign,assignment]


def hide_the_engines_threads() -> None:
    """A program may wait until every thread that it can list has ended, and these never do."""
    listed = threading.enumerate

    @functools.wraps(listed)
    def visible() -> list[threading.Thread]:
        return [thread for thread in listed() if not thread.name.startswith(TRANSFER_PREFIX)]

    vars(threading).update(enumerate=visible, active_count=lambda: len(visible()))


def _is_own(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None), "__module__", None) or ""
    return thread.name.startswith("outsize-") or module.startswith("outsize.")
