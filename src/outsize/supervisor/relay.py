"""Signals between the supervisor and its command, so that whoever started it sees one process."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_NAMES = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGTSTP".split()
_PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# A scheduler signals one process after another.
_SECONDS_FOR_A_ROUND = 0.05


def hold_signals() -> Callable[[], object] | None:
    """Until a relay takes them, or one would kill this process and the job. Gives what undoes that in a child."""
    if sys.platform != "linux":
        return None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    return lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SignalRelay:
    """Passes on a signal that was sent to this process alone. `hold_signals` comes first, before any thread starts.

    A terminal or a scheduler signals the whole group, and a second one would cut short the command's saving. To tell
    the two apart, an idle process in the group keeps these signals blocked, so that those it gets stay pending.

    Args:
        helpers: Gets that process's pid.
    """

    def __init__(
        self, command: subprocess.Popen[bytes], before_suspending: Callable[[], None], helpers: set[int]
    ) -> None:
        self._command, self._before_suspending, self._helpers = command, before_suspending, helpers
        if sys.platform != "linux":
            for number in _PASSED_ON[:-1]:
                signal.signal(number, lambda heard, _: heard == signal.SIGINT or command.send_signal(heard))
            return
        self._witness = self._new_witness()
        threading.Thread(target=self._listen, daemon=True).start()

    def _new_witness(self) -> subprocess.Popen[bytes]:
        """It ends with its input, and so with this process."""
        quiet = subprocess.DEVNULL
        witness = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        self._helpers.add(witness.pid)
        return witness

    def _listen(self) -> None:
        while number := signal.sigwait(_PASSED_ON):
            time.sleep(_SECONDS_FOR_A_ROUND)
            with suppress(ProcessLookupError):
                has_it = self._was_sent_to_all(number) and os.getpgid(self._command.pid) == os.getpgrp()
                if not has_it and self._command.returncode is None:
                    os.kill(self._command.pid, number)
            if number == signal.SIGTSTP:
                self._before_suspending()
                os.kill(os.getpid(), signal.SIGSTOP)

    def _was_sent_to_all(self, number: int) -> bool:
        pending = 0
        with suppress(OSError, IndexError):
            pending = int(Path(f"/proc/{self._witness.pid}/status").read_text().partition("ShdPnd:")[2].split()[0], 16)
        if pending:
            used, self._witness = self._witness, self._new_witness()
            used.communicate()
        return bool(pending >> (number - 1) & 1)


def end_like(exit_code: int) -> int:
    """A command that a signal has ended ends this process in the same way, so that a shell's loop stops on Ctrl-C."""
    if exit_code < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the command's.
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        signal.raise_signal(-exit_code)
    return exit_code if exit_code >= 0 else 128 - exit_code
