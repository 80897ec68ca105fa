"""`outsize run` as a way to start a command. None of these imports torch."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import textwrap
import time
from contextlib import suppress

import psutil
import pytest
from from_outside import MIB, watched

RUN = [sys.executable, "-m", "outsize", "run"]
SEES = """
import atexit, os, signal, sys
atexit.register(print, "at exit")
os.chdir("/")
print(__name__, __file__, sys.argv, sys.path, sys.stdin.read(), "torch" in sys.modules)
print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(0, []))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, mode=0o644):
    with open(name, "w") as file:  # noqa: PTH123
        file.write(textwrap.dedent(text))
    os.chmod(name, mode)  # noqa: PTH101
    return name


def call(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=60, **options)


def test_a_script_sees_what_python_gives_it():
    arguments = [write("a script.py", SEES), "-m", "--help", "é"]
    plain, ours = call(sys.executable, *arguments, input="in"), call(*RUN, *arguments, input="in")
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert "at exit" in ours.stdout


def test_the_installations_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write("site/sitecustomize.py", "MARK = 5")
    code = "import sitecustomize; print(sitecustomize.MARK)"
    assert call(*RUN, sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": "site"}).stdout == "5\n"


@pytest.mark.parametrize(
    ("name", "text", "mode"),
    [("a.sh", 'echo "$1"', 0o644), ("b", '#!/bin/sh\necho "$1"', 0o755), ("c", '#!/bin/sh\necho "$1"', 0o644)],
)
def test_a_shell_script_gets_its_arguments_as_they_are(name, text, mode):
    done = call(*RUN, write(name, text, mode), "$(false) *")
    assert (done.stdout, "only counted" in done.stderr) == ("$(false) *\n", True)


def test_the_supervisor_does_not_import_torch():
    code = "import os; print('libtorch' in open(f'/proc/{os.getppid()}/maps').read())"
    assert call(*RUN, sys.executable, "-c", code).stdout == "False\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("no-such-command", 2, "does not exist"),
        ("--memory 900TiB --device cpu true", 2, "more than the"),
        ("--spill-dir /proc true", 1, "--spill-dir"),
        ("true --memory 1GiB", 0, "outsize run --memory LIMIT true"),
    ],
)
def test_wrong_calls(arguments, code, message):
    done = call(*RUN, *arguments.split())
    assert (done.returncode, message in " ".join(done.stderr.split()), "Traceback" in done.stderr) == (
        code,
        True,
        False,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a signal is not held")
def test_a_signal_in_the_commands_first_moment_is_passed_on():
    script = "trap 'exit 7' USR1; kill -USR1 $PPID; for _ in $(seq 200); do sleep 0.05; done"
    assert [call(*RUN, "sh", "-c", script).returncode for _ in range(3)] == [7] * 3


def test_a_signal_reaches_the_command_once_and_its_death_by_one_is_passed_on():
    code = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: print('heard')); print(); time.sleep(60)"
    with subprocess.Popen(
        [*RUN, sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True, process_group=0
    ) as running:
        running.stdout.readline()
        for send in (os.kill, os.killpg, os.kill):
            send(running.pid, signal.SIGUSR1)
            assert running.stdout.readline() == "heard\n"
            time.sleep(0.5)
        running.terminate()
        assert running.stdout.read() == ""
    assert running.returncode == -signal.SIGTERM


@pytest.mark.parametrize("victim", ["supervisor", "shell", "python"])
def test_a_kill_leaves_no_process_and_no_file(tmp_path_factory, victim):
    temporary = tmp_path_factory.mktemp("t")
    write(
        "parent.py",
        """
        import multiprocessing.connection, os, subprocess, time
        listener = multiprocessing.connection.Listener()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        time.sleep(0.7)
        print(os.getppid(), os.getpid(), os.path.dirname(listener.address), flush=True)
        time.sleep(600)
        """,
    )
    script, environment = (
        write("job.sh", f"{sys.executable} parent.py; exit $?"),
        os.environ | {"TMPDIR": str(temporary)},
    )
    with subprocess.Popen([*RUN, script], stdout=subprocess.PIPE, text=True, env=environment) as running:
        shell, python, folder = running.stdout.readline().split()
        family = psutil.Process(running.pid).children(recursive=True)
        os.kill({"supervisor": running.pid, "shell": int(shell), "python": int(python)}[victim], signal.SIGKILL)

    def is_alive(process):
        with suppress(psutil.Error):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (len(family), list(filter(is_alive, family))) == (5, [])
    assert (list(temporary.iterdir()), os.path.exists(folder)) == ([], False)  # noqa: PTH110


def test_a_job_that_outgrows_the_limit_is_stopped_and_told_why():
    write("leak.py", "import time\nkept = []\nwhile len(kept) < 2000: kept.append(b'x' * 2**20); time.sleep(0.003)")
    done = watched(*RUN, "--memory", "200MiB", "leak.py")
    assert (done.code, done.peak_bytes < 500 * MIB) == (1, True)
    assert re.search(r"process \d+, python\S* leak.py: \d+ MiB in its heap", done.err)


def test_a_terminal_gets_a_line_of_its_own_and_gets_it_back():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = ["setsid", "--ctty", "--wait", *RUN, "--memory", "1GiB", "sleep", "1.3"]
    subprocess.run(command, stdin=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    assert re.search(rb"\[1;23r.*\[24;1H.*outsize +\d+ MiB of 1.00 GiB.*\x1b\[r.*peak memory", shown, re.DOTALL)
