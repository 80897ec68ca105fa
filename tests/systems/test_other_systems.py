"""Windows, as far as it can be pretended; gVisor, if it is installed; and what NFS does otherwise."""

import ctypes
import errno
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
import torch
from forcing import mapped_only, spill

import outsize
from outsize.memory.tiers import disk, linux

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="each is set up on Linux")


def found_by(command, folder, **variables):
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["over"] <= 0, found["same"], found["saved"]) == (True, True, True), found
    return found


def test_with_only_the_calls_that_windows_has(tmp_path):
    found = found_by([sys.executable, HERE / "program.py", "all"], tmp_path, PYTHONPATH=str(HERE / "windows"))
    assert found["losses"][0] == pytest.approx(found["losses"][1], rel=1e-5)


def test_outsize_run_with_only_those_calls_tells_the_allocator(tmp_path):
    (tmp_path / "script.py").write_text("import os, torch; print(os.environ['MIMALLOC_PURGE_DELAY'], torch.ones(1))")
    command = [sys.executable, "-m", "outsize", "run", "--memory", "1GiB", "script.py"]
    variables = os.environ | {"PYTHONPATH": str(HERE / "windows")}
    assert subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=100) == "0 tensor([1.])\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("runsc"), reason="it needs gVisor: apt install runsc")
def test_under_gvisor(tmp_path):
    sandbox = ["runsc", "--ignore-cgroups", "--network=none", "--rootless", "do"]
    found_by([*sandbox, sys.executable, HERE / "program.py"], tmp_path)


@mapped_only
def test_where_space_cannot_be_reserved_it_is_written_in_large_pieces(tmp_path, monkeypatch):
    def as_nfs_3(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    writes, write = [], os.pwritev
    monkeypatch.setattr(linux.libc(), "fallocate", as_nfs_3)
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: pytest.fail("glibc would write each block by itself"))
    monkeypatch.setattr(os, "pwritev", lambda *args: writes.append(args[2]) or write(*args))
    with outsize.budget("+1GiB", spill_dir=tmp_path):
        assert spill(torch.ones(2**22)).sum() == 2**22
    assert 0 < len(writes) < 20


def test_a_local_disk_goes_before_a_home_folder_on_nfs(tmp_path, monkeypatch):
    kinds = {"/": "tmpfs", str(tmp_path / "home"): "nfs4", str(tmp_path / "work"): "ext4"}
    mounts = [types.SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    assert disk.choose_folder(None) == tmp_path / "work"
    monkeypatch.chdir(tmp_path / "home")
    assert disk.choose_folder(None) == tmp_path / "home"
