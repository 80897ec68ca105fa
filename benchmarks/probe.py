"""What the probe at the start of a run takes, beside one step of the same job."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import outsize
from outsize.training import resuming
from outsize.training.run_log import read_log


def small_cnn() -> outsize.Job:
    layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 26 * 26, 10)]
    data = torch.rand(60_000, 1, 28, 28), torch.arange(60_000) % 10
    return outsize.Job(nn.Sequential(*layers), data, batch_size=64, loss=F.cross_entropy, optimizer=torch.optim.Adam)


def wide_layers() -> outsize.Job:
    def model() -> nn.Module:
        return nn.Sequential(*(nn.Linear(4000, 4000) for _ in range(8)))

    return outsize.Job(model, (torch.ones(64, 4000),) * 2, batch_size=32, loss=F.mse_loss, optimizer=torch.optim.Adam)


def whole_brain() -> outsize.Job:
    from outsize.demo import brain

    return brain.job_for(*brain.load_brain())


JOBS = {
    "A small CNN on 60,000 images in memory": (small_cnn, "1GiB"),
    "128 million weights": (wide_layers, "+250MiB"),
    "The demo's U-Net on a whole brain": (whole_brain, "2GiB"),
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    take_probe, seconds = resuming.take_probe, []

    def timed(*arguments):
        started = time.perf_counter()
        probe = take_probe(*arguments)
        seconds.append(time.perf_counter() - started)
        return probe

    resuming.take_probe = timed
    print("| Job | Limit | Probe | First step |\n|---|---|---|---|")
    for name, (make_job, limit) in JOBS.items():
        with tempfile.TemporaryDirectory(dir=".") as folder:
            outsize.fit(make_job(), steps=1, run_dir=folder, memory=limit)
            step = next(line["seconds"] for line in read_log(Path(folder)) if line["event"] == "steps")
        print(f"| {name} | {limit} | {seconds[-1]:.1f} s | {step:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
