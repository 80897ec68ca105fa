"""Unedited scripts under `outsize run`. Their memory is the summed PSS, read from outside."""

import re
import sys
import textwrap
from pathlib import Path

import from_outside
import pytest
from from_outside import MIB, watched

slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(limit_mib, code, *launcher, **others):
        for name, text in {"script": code, **others}.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        command = [sys.executable, "-m", "outsize", "run", "--memory", f"{limit_mib}MiB", *launcher, "script.py"]
        done = watched(*command, cwd=tmp_path)
        assert done.code == 0, done.err
        assert done.peak_bytes <= limit_mib * MIB, done.peak_bytes // MIB
        return done

    return run


def test_forked_workers_read_a_cache_of_arrays_and_tensors_without_writing_it_again(run):
    code = """
        import numpy as np, torch
        arrays = [np.full(2**22, n, "float32") for n in range(20)]
        tensors = [torch.full([2**22], float(n)) for n in range(20)]

        class Scans(torch.utils.data.Dataset):
            def __len__(self): return 20
            def __getitem__(self, index): return torch.from_numpy(arrays[index] * 2) + tensors[index]

        for epoch in range(2):
            print([int((batch + 1).mean()) for batch in torch.utils.data.DataLoader(Scans(), num_workers=2)])
            arrays[3][:] = 4
        """
    done, sums = run(750, code), [3 * n + 1 for n in range(20)]
    assert done.out == f"{sums}\n{[*sums[:3], 12, *sums[4:]]}\n"
    amount, unit = re.search(r"spilled +(\S+) (\S+)", done.err).groups()
    assert float(amount) * {"MiB": 1, "GiB": 1024}[unit] < 1.7 * 640


def test_a_waiting_parent_gives_its_room_to_its_children_and_ends_as_under_python(run, tmp_path):
    code = """
        import subprocess, sys, threading, torch
        log, keeps_the_globals_in_a_cycle = open("log", "w"), lambda: 0
        kept = [torch.full([2**23], float(n)) for n in range(14)]
        subprocess.run([sys.executable, "hog.py"], check=True)
        subprocess.run([sys.executable, "child.py"], check=True)
        print(sum(int(each.mean()) for each in kept))
        log.write(f"{threading.active_count()} thread")
        """
    # A process that is only counted can outrun a supervisor that is not scheduled, so this one keeps below 1 GB/s.
    hog = "import time\nkept = [time.sleep(0.01) or bytes([n]) * 2**23 for n in range(40)]\ntime.sleep(0.2)"
    child = (
        "import torch\nkept = [torch.full([2**23], 2.0) for n in range(12)]\nprint(sum(int(t.mean()) for t in kept))"
    )
    assert run(800, code, hog=hog, child=child).out == "24\n91\n"
    assert (tmp_path / "log").read_text() == "1 thread"


@slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_started_afresh(run, method):
    code = f"""
        import torch

        class Scans(torch.utils.data.Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): return torch.full([2**23], float(index))

        if __name__ == "__main__":
            kept = [torch.ones(2**23) for _ in range(30)]
            for batch in torch.utils.data.DataLoader(Scans(), num_workers=2, multiprocessing_context="{method}"):
                print(int(sum(batch + each for each in kept).mean()))
        """
    assert run(1400, code).out.split() == [str(30 * (n + 1)) for n in range(6)]


@slow
def test_fsdp_under_spawn_gives_its_losses_in_less_than_it_takes():
    script = [Path(from_outside.__file__).parent / "programs/ddp_and_fsdp.py", "6", "768", "64"]
    plain = watched(sys.executable, *script)
    limit = plain.peak_bytes // MIB // 2
    done = watched(sys.executable, "-m", "outsize", "run", "--memory", f"{limit}MiB", *script)
    assert (done.code, done.out, done.peak_bytes <= limit * MIB) == (0, plain.out, True), done.err


@slow
def test_ranks_of_torchrun_share_the_limit(run):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.zeros(())
        for step in range(3):
            kept = [torch.full([2**23], float(dist.get_rank() + 1)) for _ in range(20)]
            dist.all_reduce(part := sum(each.mean() for each in kept))
            total += part
        dist.get_rank() or print(int(total))
        """
    assert run(1200, code, "torchrun", "--standalone", "--nproc-per-node=2").out == "180\n"


@slow
def test_a_script_that_uses_outsize_itself(run):
    code = """
        import outsize
        with outsize.budget("+100MiB") as budget:
            import torch
            print(int(torch.ones(2**26).mean()), budget.report().tiled_ops > 0)
        """
    assert run(2000, code).out == "1 True\n"


@slow
def test_a_limit_below_torchs_own_size_is_one_plain_error(tmp_path):
    done = watched(sys.executable, "-m", "outsize", "run", "--memory=150MiB", sys.executable, "-c", "import torch")
    assert (done.code, "Traceback" in done.err, done.err.count("Error: The limit of 150 MiB is too low")) == (
        1,
        False,
        1,
    )
