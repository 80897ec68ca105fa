"""Makes outsize's own modules see Windows: its name, none of the calls that it lacks, and an allocator that keeps all.

Other libraries go on seeing this system. It takes effect in each Python that has this folder in `PYTHONPATH`.
"""

import builtins
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
import types

_MISSING = {
    os: "pread preadv pwrite pwritev killpg fork register_at_fork getpgid getpgrp getuid geteuid posix_fallocate "
    "posix_fadvise sched_getaffinity sched_setaffinity sysconf nice statvfs tcgetpgrp WNOHANG O_DIRECT O_NONBLOCK",
    signal: "SIGKILL SIGHUP SIGALRM SIGUSR1 SIGUSR2 SIGQUIT SIGTSTP SIGSTOP SIGCONT SIGRTMAX pthread_kill sigwait "
    "pthread_sigmask setitimer",
    mmap: "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE MADV_DONTNEED",
    time: "clock_gettime pthread_getcpuclockid",
}
_libc = ctypes.CDLL(None)


class View(types.ModuleType):
    def __init__(self, module, **changes):
        vars(self).update(changes, _module=module, _missing=_MISSING.get(module, "").split())

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"On Windows, {self._module.__name__} has no {name}")
        return getattr(self._module, name)


class Popen(subprocess.Popen):
    def __init__(self, *args, pass_fds=(), creationflags=0, start_new_session=False, **kwargs):
        assert not pass_fds, "pass_fds not supported on Windows."
        super().__init__(*args, start_new_session=bool(creationflags), **kwargs)

    def send_signal(self, number):
        if number not in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR2):
            raise ValueError(f"Unsupported signal: {number}")
        super().send_signal(signal.SIGKILL if number == signal.SIGTERM else number)


def drop_pages(address, length):
    _libc.madvise(address, length, mmap.MADV_DONTNEED)


def no_library(name, **options):
    raise TypeError("On Windows, the C library has no handle")


_KERNEL = types.SimpleNamespace(VirtualUnlock=drop_pages, DiscardVirtualMemory=drop_pages)
_VIEWS = {
    "sys": View(sys, platform="win32"),
    "signal": View(signal, SIGBREAK=signal.SIGUSR2, CTRL_BREAK_EVENT=signal.SIGUSR2),
    "subprocess": View(subprocess, Popen=Popen, CREATE_NEW_PROCESS_GROUP=512),
    "ctypes": View(ctypes, CDLL=no_library, windll=types.SimpleNamespace(kernel32=_KERNEL)),
    **{module.__name__: View(module) for module in (os, mmap, time)},
}


def _import(name, globals=None, locals=None, fromlist=(), level=0, usual=builtins.__import__):
    if not (globals or {}).get("__name__", "").startswith("outsize"):
        return usual(name, globals, locals, fromlist, level)
    if name in ("fcntl", "resource", "termios"):
        raise ModuleNotFoundError(f"Windows has no {name}")
    module = _VIEWS.get(name) or usual(name, globals, locals, fromlist, level)
    if name == "psutil":
        type(module.Process().memory_info()).peak_wset = property(lambda usage: usage.rss)
    return module


builtins.__import__ = _import
_libc.mallopt(-4, 0)  # No large block is mapped by itself,
_libc.mallopt(-1, 2**31 - 1)  # and none is given back.
