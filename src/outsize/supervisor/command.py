"""The job's processes: starting the command as a shell would, and leaving nothing behind."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from outsize.runtime import process_tree
from outsize.supervisor.messages import VARIABLE, Settings
from outsize.supervisor.relay import SignalRelay, hold_signals

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_PR_SET_CHILD_SUBREAPER = 36
# These remove the semaphores and the shared memory of processes that have died, and then end by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
# It reads the job's processes, and a word if all is well. Its input ends when the supervisor does, by `kill -9` too.
_GUARD = """
trap '' HUP INT TERM USR1 USR2
while read -r line; do [ "$line" = done ] && exit; pids=$line; done
kill -9 $pids 2>/dev/null; printf "$2" >&2; sleep 0.2; rm -rf -- "$1"
"""


def resolve(target: str, arguments: list[str], *, is_module: bool) -> list[str]:
    """A Python file runs in this Python. Anything else runs as in a shell."""
    path = Path(target)
    if is_module:
        return [sys.executable, "-m", target, *arguments]
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline(256)
        if path.suffix.lower() not in (".py", ".pyw", ".pyc", ".pyz", ".zip"):
            if os.access(path, os.X_OK) and (first.startswith(b"#!") or b"\0" in first):
                return [target if os.sep in target else os.path.join(os.curdir, target), *arguments]  # noqa: PTH118
            if first.startswith(b"#!") and b"python" not in first:
                return [*shlex.split(os.fsdecode(first[2:])), target, *arguments]
            if path.suffix == ".sh":
                return ["sh", target, *arguments]
    if path.is_file() or (path / "__main__.py").is_file() or (path.exists() and not path.is_dir()):
        return [sys.executable, target, *arguments]
    if found := shutil.which(target) or shutil.which(target, path=Path(sys.executable).parent):
        return [found, *arguments]
    raise FileNotFoundError(f"{target} does not exist, as a file or as a command. For a module, put -m before it.")


class Command:
    """The running command. It shares this process's terminal, files and process group.

    Args:
        restore_terminal: What the guard is to write, should this process be killed.
        before_suspending: Called on Ctrl-Z.
    """

    def __init__(
        self, words: list[str], settings: Settings, restore_terminal: str, before_suspending: Callable[[], None]
    ) -> None:
        self._guard, self._guarded = None, list[int]()
        if sys.platform != "win32":
            guard = ["/bin/sh", "-c", _GUARD, "outsize-guard", settings.folder, restore_terminal]
            self._guard = subprocess.Popen(
                guard, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        self._helpers = {self._guard.pid} if self._guard else set()
        if sys.platform == "linux":  # Orphans stay below this process, and so are counted.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        paths = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, VARIABLE: json.dumps(settings), "KERAS_BACKEND": "torch"}
        self.process = subprocess.Popen(words, env=os.environ | variables, close_fds=False, preexec_fn=hold_signals())
        self._tree = process_tree.Descendants(os.getpid(), but=self._helpers)
        self._tell_guard([self.process.pid])
        self._relay = SignalRelay(self.process, before_suspending, self._helpers)

    def pids(self) -> list[int]:
        self._tell_guard(pids := self._tree.now())
        return pids

    def exit_code(self) -> int | None:
        """Negative for a signal. Orphans that have ended are reaped on the way."""
        with suppress(ChildProcessError):
            while sys.platform != "win32" and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.process.pid:
                    self.process.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.process.returncode if sys.platform != "win32" else self.process.poll()

    def survivors(self) -> list[psutil.Process]:
        found = []
        for pid in process_tree.descendants(os.getpid(), but=self._helpers):
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def signal_all(self, how: Callable[[psutil.Process], None]) -> None:
        for process in self.survivors():
            with suppress(psutil.Error):
                if not self._cleans_up(process.pid):
                    how(process)

    def dismiss_guard(self) -> None:
        if self._guard:
            with suppress(OSError):
                self._guard.communicate(b"done\n")

    def _cleans_up(self, pid: int) -> bool:
        command = " ".join(process_tree.command_of(pid))
        return any(name in command for name in _CLEANERS)

    def _tell_guard(self, pids: Iterable[int]) -> None:
        alive = [pid for pid in pids if psutil.pid_exists(pid)]
        if alive != self._guarded and self._guard and self._guard.stdin:
            self._guarded = alive
            with suppress(OSError):
                line = " ".join(str(pid) for pid in alive if not self._cleans_up(pid))
                os.write(self._guard.stdin.fileno(), f"{line}\n".encode())
