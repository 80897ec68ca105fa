"""By the kernel's count, in processes of their own."""

import subprocess
import time

import numpy as np
import psutil
import pytest
from fresh_process import command, run
from PIL import Image


@pytest.mark.slow
def test_large_samples_and_their_queues_stay_inside_a_budget(tmp_path):
    for number in range(24):
        np.save(tmp_path / f"{number:02}.npy", np.full((4, 1024, 1024), number, np.float32))
    result = run(
        """
        samples = outsize.data.open("*.npy")
        loader = outsize.Loader(samples, 2, shuffle=True)
        base, total = start_measuring(), 0
        with outsize.budget(base + 300 * MIB):
            ballast = [torch.ones(16 * MIB) for _ in range(6)]
            for _ in range(2):
                for batch in loader:
                    total += (batch["input"] * ballast[int(total) % 6][0]).mean((1, 2, 3)).sum().item()
        answer(used=status("VmHWM") - base, total=total)
        """,
        tmp_path,
    )
    assert result["total"] == 2 * sum(range(24))
    assert result["used"] <= 300 * 2**20


@pytest.mark.slow
def test_worker_processes_count_against_the_limit(tmp_path):
    result = run(
        """
        import psutil
        def attempt(room, **options):
            with outsize.budget(f"+{room}MiB") as budget:
                with outsize.Loader(range(40), 4, transform=lambda n: torch.rand(()) + n, **options) as loader:
                    values = torch.cat(list(loader)).tolist()
                    family = [psutil.Process(), *psutil.Process().children()]
                    return values, sum(p.memory_full_info().pss for p in family) / budget.limit_bytes, len(family)
        roomy, tight = attempt(1200, num_workers=2), attempt(100)
        try:
            attempt(100, num_workers=2)
        except outsize.BudgetError as error:
            answer(roomy=roomy, tight=tight, error=str(error))
        """,
        tmp_path,
    )
    assert result["roomy"][0] == result["tight"][0]
    assert (result["roomy"][2], result["tight"][2]) == (3, 1)
    assert max(result["roomy"][1], result["tight"][1]) <= 1
    assert "num_workers" in result["error"]


def test_data_is_kept_in_ram_only_if_the_budget_has_room(tmp_path):
    for number in range(60):
        Image.new("RGB", (300, 300), number).save(tmp_path / f"{number}.png")
    result = run(
        """
        def kept(room):
            with outsize.budget(f"+{room}MiB"), outsize.Loader(outsize.data.open("*.png"), 4) as loader:
                for epoch in range(2):
                    sum(1 for batch in loader)
                return loader.report().kept_bytes
        answer(tight=kept(120), roomy=kept(600))
        """,
        tmp_path,
    )
    assert result["tight"] == 0
    assert result["roomy"] >= 60 * 300 * 300 * 3 * 4


def test_no_worker_outlives_a_parent_that_is_killed(tmp_path):
    code = """
        def stuck(n):
            while n == 9:
                pass
            return os.getpid()
        for batch in outsize.Loader(range(20), 4, transform=stuck, num_workers=2):
            print("working", flush=True)
    """
    with subprocess.Popen(command(code, tmp_path), stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(workers) == 2

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, workers))
