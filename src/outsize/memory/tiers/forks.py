"""Which forked children still read the spill files as they were at the fork."""

import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


class Forks:
    """The forks of this process, numbered from 1.

    Each child inherits a lock, which the system lets go once it and its own children have ended or run another
    program. A mapping holds that lock, so it outlasts a child that closes all its files.
    """

    def __init__(self) -> None:
        self.count = 0
        self._watchers: dict[int, int | None] = {}

    @contextmanager
    def forking(self, *, is_shared: bool) -> Iterator[None]:
        """Around a fork. A child that shares nothing is not watched."""
        self.count, parent, lock = self.count + 1, os.getpid(), None
        if is_shared:
            self._watchers[self.count] = None  # If the lock cannot be made, the child counts as alive for good.
            lock = self._lock_for(self.count)
        yield
        if os.getpid() != parent:
            _inherited.append(lock)
        elif lock:
            lock.close()

    def any_alive(self, after: int, up_to: int) -> bool:
        """Whether a child of one of those forks is."""
        return any(after < number <= up_to and self._is_alive(number) for number in list(self._watchers))

    def _lock_for(self, number: int) -> mmap.mmap | None:
        assert sys.platform != "win32"
        import fcntl

        self.any_alive(0, number)  # Closes the watchers of those that have ended.
        try:
            with tempfile.NamedTemporaryFile(prefix="outsize-fork-") as file:
                file.truncate(1)
                fcntl.flock(file, fcntl.LOCK_SH)
                lock = mmap.mmap(file.fileno(), 1)
                self._watchers[number] = os.open(file.name, os.O_RDWR)
        except OSError:
            return None
        return lock

    def _is_alive(self, number: int) -> bool:
        assert sys.platform != "win32"
        import fcntl

        if (watcher := self._watchers[number]) is None:
            return True
        try:
            fcntl.flock(watcher, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        del self._watchers[number]
        os.close(watcher)
        return False


_inherited: list[mmap.mmap | None] = []
forks = Forks()
