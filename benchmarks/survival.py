"""Kill a run at random moments, resume it each time, and compare it with a run that was left alone.

It has dropout, batch norm, augmentation and a scheduler, under a limit that makes it tile.
Every third kill waits for a save.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import nn

import outsize

ROOM_BYTES = 130 * 2**20


def make_model() -> nn.Module:
    layers = [nn.Conv3d(1, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.Dropout(0.1), nn.Conv3d(16, 2, 1)]
    return nn.Sequential(*layers)


def with_scheduler(parameters: Any) -> Any:
    optimizer = torch.optim.AdamW(parameters, 0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)


class Scans:
    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> Any:
        scan = torch.randn(1, 64, 64, 64, generator=torch.Generator().manual_seed(index))
        return scan + np.random.rand() / 10, (scan[0] > 0).long()


def train(folder: Path, steps: int, limit: Any, started: Any) -> None:
    os.dup2(os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    job = outsize.Job(
        make_model,
        Scans(),
        batch_size=2,
        validation=0.15,
        batch_transform=outsize.Augment(rotate=10, flip=True),
        loss=F.cross_entropy,
        optimizer=with_scheduler,
    )
    fit, _ = outsize.fit, outsize.budget()  # Their imports are part of the base.
    limit.value = limit.value or psutil.Process().memory_info().rss + ROOM_BYTES
    started.set()
    run = fit(job, memory=limit.value, steps=steps, run_dir=folder, save_every=1)
    weights = b"".join(each.numpy().tobytes() for each in run.model.state_dict().values())
    folder.with_suffix(".result").write_bytes(run.losses.tobytes() + repr(run.validations).encode() + weights)
    folder.with_suffix(".tiled").write_text(str(run.report.tiled_ops))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=200)
    options, generator = parser.parse_args(), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "outsize.workflows.fit", "torch._dynamo"])
    limit = context.Value("q", 0, lock=False)

    def start(folder: Path) -> Any:
        (
            process := context.Process(target=train, args=(folder, options.steps, limit, started := context.Event()))
        ).start()
        started.wait(120)
        return process

    with tempfile.TemporaryDirectory() as name:
        whole, broken = Path(name, "whole"), Path(name, "broken")
        process, began = start(whole), time.monotonic()
        process.join()
        pace, kills, in_saves = (time.monotonic() - began) / options.steps, 0, 0
        while kills < options.kills:
            process, partial = start(broken), broken / "checkpoints/.partial"
            process.join(generator.uniform(0, pace * options.steps / options.kills))
            while kills % 3 == 2 and process.is_alive() and partial.exists():  # It is left from an earlier kill.
                time.sleep(0.0005)
            while kills % 3 == 2 and process.is_alive() and not partial.exists():
                time.sleep(0.0005)
            process.kill()
            process.join()
            if process.exitcode >= 0:
                break
            kills, in_saves = kills + 1, in_saves + (kills % 3 == 2 and partial.exists())
        resumed_from = {line for line in broken.with_suffix(".log").read_text().splitlines() if "Going on" in line}
        start(broken).join()
        if not all(each.with_suffix(".result").exists() for each in (whole, broken)):
            sys.exit(whole.with_suffix(".log").read_text() + broken.with_suffix(".log").read_text())
        is_same = whole.with_suffix(".result").read_bytes() == broken.with_suffix(".result").read_bytes()
        tiled = int(whole.with_suffix(".tiled").read_text())
    print(f"{kills} kills, {in_saves} of them in a save; {len(resumed_from)} checkpoints; {tiled:,} tiled operations")
    print(f"Losses, validations and weights are {'identical' if is_same else 'DIFFERENT'}.")
    return is_same and tiled > 0 and kills == options.kills


if __name__ == "__main__":
    sys.exit(not main())
