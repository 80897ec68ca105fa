"""A feeder on one core against one local worker process on that core. The loader's caller has the other core."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import made_up_data
import psutil

import outsize
from outsize.cli.job_file import load_job
from outsize.data.loading.loader import loader_with

JOB = """
import numpy as np, torch, outsize

def photo(sample):
    image = sample["input"].flip(-1) if np.random.rand() < 0.5 else sample["input"]
    return image * np.random.uniform(0.8, 1.2), sample["target"]

def scan(sample):
    grid = torch.nn.functional.affine_grid(torch.eye(3, 4)[None] + 0.1 * torch.randn(3, 4), [1, 1, 64, 64, 64], False)
    return torch.nn.functional.grid_sample(sample[None], grid, align_corners=False)[0], 0

def small(sample):
    return sample.roll(tuple(np.random.randint(-4, 5, 2)), (1, 2)) + 0.1 * torch.randn_like(sample), 0

torch.manual_seed(0)
source, size, transform = {data}
job = outsize.Job(torch.nn.Identity, outsize.Loader(source, size, True, transform=transform, keep=False),
                  loss=print, optimizer=torch.optim.SGD)
"""
WORKLOADS = {
    "photos, 224 x 224 floats": "outsize.data.open({photos!r}, size=224, random_crop=True), 32, photo",
    "scans of 64³, warped": "list(torch.rand(1, 1, 64, 64, 64)) * 1200, 4, scan",
    "32 x 32 images": "list(torch.rand(100, 3, 32, 32)) * 600, 128, small",
}


def _samples_a_second(loader: outsize.Loader, core: int) -> float:
    """Once it has settled."""
    batches = iter(loader)
    for _ in range(8):
        next(batches)
    for child in psutil.Process().children(recursive=True):
        for thread in child.threads():
            os.sched_setaffinity(thread.id, [core])
    before, started = loader.report().samples, time.perf_counter()
    for _ in batches:
        pass
    return (loader.report().samples - before) / (time.perf_counter() - started)


def _compare(file: Path, core: int, repeats: int) -> list[tuple[float, float]]:
    command = ["taskset", "-c", str(core), sys.executable, "-m", "outsize", "feed", file, "--port", "0"]
    settings, rates = load_job(file).loading[0], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as feeder:
        try:
            with (
                loader_with(settings, feeders=(feeder.stdout.readline().strip(),)) as fed,
                loader_with(settings, num_workers=1, worker_kind="processes") as local,
            ):
                rates = [(_samples_a_second(local, core), _samples_a_second(fed, core)) for _ in range(repeats)]
                assert fed.report().fed == fed.report().batches - repeats, fed.report()
        finally:
            feeder.kill()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, (own_core, core, *_) = parser.parse_args().repeats, sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own_core])
    print("| data | local worker, samples a second | feeder | ratio |")
    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder, "photos", "class")).mkdir(parents=True)
        made_up_data.write_photos(photos, 3200, (500, 375))
        for name, data in WORKLOADS.items():
            (file := Path(folder, "job.py")).write_text(JOB.format(data=data.format(photos=str(photos.parent))))
            local, fed = zip(*(rates := _compare(file, core, repeats)), strict=True)
            ratio = statistics.median(b / a for a, b in rates)
            print(
                f"| {name} | {statistics.median(local):,.0f} | {statistics.median(fed):,.0f} | {ratio:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
