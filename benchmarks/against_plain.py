"""Peak memory and time per step under a budget, as ratios to plain PyTorch in the same run.

Each run is a fresh process. Memory is the kernel's high-water mark, above what the process held once its
imports and inputs were loaded. The limit is that base plus a fraction of plain PyTorch's peak. The time is
the median of the steps after the first. Run nothing else meanwhile.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from workloads import WORKLOADS

import outsize

MIB = 2**20


class Measurement(NamedTuple):
    base_bytes: int
    peak_bytes: int
    seconds: float
    last_loss: float


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def measure(workload: str, steps: int, room_bytes: int | None) -> Measurement:
    torch.manual_seed(0)
    make_model, loss_of = WORKLOADS[workload]()
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # An optimizer's imports belong to the base.
    base = status_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    seconds = []
    with outsize.budget(base + room_bytes) if room_bytes else contextlib.nullcontext():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        for _ in range(steps):
            started = time.perf_counter()
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            optimizer.step()
            seconds.append(time.perf_counter() - started)
    return Measurement(base, status_bytes("VmHWM") - base, statistics.median(seconds[1:] or seconds), loss.item())


def in_fresh_process(*arguments) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--fractions", nargs="+", type=float, default=[0.1, 0.033], help="of plain PyTorch's peak")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    print("| Workload | Room | Base | Peak above base | Seconds a step | Ratio to plain | Last loss |")
    print("|---" * 7 + "|")
    for workload in options.workloads:
        plain = in_fresh_process(workload, options.steps, None)
        for room in [None, *(int(fraction * plain.peak_bytes) for fraction in options.fractions)]:
            run = in_fresh_process(workload, options.steps, room) if room else plain
            print(
                f"| {workload} | {f'{room // MIB} MiB' if room else 'plain'} | {run.base_bytes // MIB} MiB "
                f"| {run.peak_bytes // MIB} MiB | {run.seconds:.1f} | {run.seconds / plain.seconds:.2f} "
                f"| {run.last_loss:.6f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
