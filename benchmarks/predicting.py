"""Predicting the whole 1 mm brain: plain PyTorch, `predict` in a tenth of its memory, and MONAI's sliding window."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import measuring
import numpy as np
import torch
import workloads
from monai.inferers import sliding_window_inference

import outsize

MIB = 2**20


def _train_briefly(path: Path) -> None:
    """On patches, as a model for a sliding window is. Random weights would give labels that mean nothing."""
    torch.manual_seed(0)
    workload = workloads.brain()
    model, (scan, labels) = workload.model(), workload.inputs
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(60):
        box = tuple(slice(start := int(torch.randint(size - 64, ())), start + 64) for size in labels.shape[1:])
        optimizer.zero_grad()
        workload.loss(model, scan[..., *box], labels[..., *box]).backward()
        optimizer.step()
    torch.save(model.state_dict(), path)


def _measure(way: str, size: int, folder: Path) -> tuple[float, int]:
    workload = workloads.brain()
    model, scan = workload.model().eval(), workload.inputs[0]
    outsize.load_weights(model, folder / "weights.pt")
    outsize.predict(model, scan[..., :32, :32, :32])  # Its imports belong to the base, in every process.
    base, started = measuring.start_measuring("cpu"), time.perf_counter()
    with torch.no_grad():
        if way == "outsize":
            scores = outsize.predict(model, scan, memory=f"+{size}")
        else:
            scores = model(scan) if way == "plain" else sliding_window_inference(scan, size, 1, model)
    seconds, peak = time.perf_counter() - started, measuring.high_water("cpu") - base
    np.save(folder / f"{way}.npy", scores[0].numpy())
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, spawn = parser.parse_args().repeats, multiprocessing.get_context("spawn")
    print("| way | seconds | peak, MiB | voxels with another label | largest difference of a score |")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        pool.submit(_train_briefly, (folder := Path(name)) / "weights.pt").result()

        def show(label: str, way: str, size: int) -> int:
            seconds, peaks = zip(
                *(pool.submit(_measure, way, size, folder).result() for _ in range(repeats)), strict=True
            )
            found, truth = np.load(folder / f"{way}.npy"), np.load(folder / "plain.npy")
            others, gap = (found.argmax(0) != truth.argmax(0)).sum(), np.abs(found - truth).max()
            cells = f"{others:,} of {truth[0].size:,} | {gap:.1e}"
            print(f"| {label} | {statistics.median(seconds):.1f} | {max(peaks) / MIB:,.0f} | {cells} |", flush=True)
            return min(peaks)

        show("predict, in a tenth", "outsize", show("plain PyTorch", "plain", 0) // 10)
        for side in (64, 96, 128):
            show(f"sliding window of {side}³", "window", side)


if __name__ == "__main__":
    main()
