"""Running code in a process of its own, where the kernel's peak means something."""

import json
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

_PRELUDE = """
import json, os, signal, sys, threading, time
from outsize.runtime.startup import import_torch_for_good; import_torch_for_good()
import numpy as np, torch, torch.nn.functional as F
from torch import nn
import outsize

MIB = 2**20

def status(field):
    lines = open("/proc/self/status").read().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))

def start_measuring():
    outsize.budget()  # Its imports are part of the base.
    open("/proc/self/clear_refs", "w").write("5")
    return status("VmRSS")

def answer(**values):
    print(json.dumps(values), flush=True)

torch.manual_seed(0)
"""


def command(code, folder):
    script = folder / "script.py"
    script.write_text(_PRELUDE + textwrap.dedent(code))
    return [sys.executable, str(script)]


def open_files(pid):
    """Each one's path and `stat`."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # The monitor opens and closes files all the time.
            yield link.readlink(), link.stat()


def run(code, folder):
    """What the code passed to `answer`."""
    done = subprocess.run(command(code, folder), capture_output=True, text=True, timeout=300, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
