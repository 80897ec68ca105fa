"""The modelled time of a step on a GPU, against plain PyTorch with unlimited memory. No GPU is needed, or used.

The real engine runs on the stand-in device, whose large tensors have no values here. Kernels and copies take the time
that the card's figures give them, on their streams. The host's time is what Python takes on this machine.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from workloads import WORKLOADS

import outsize
from outsize.memory.cards import CARDS

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))

MIB = 2**20
SHARES = {"brain": 0.1, "resnet50": 1 / 3, "vocabulary": 0.1}


class Step(NamedTuple):
    seconds: float
    kernel_seconds: float
    host_seconds: float
    host_waits: int
    launches: int
    written_bytes: int
    read_bytes: int


def model(name: str, card: str, limit: int | None, steps: int) -> tuple[int, Step]:
    """The peak, and the median of the steps after the second."""
    import stand_in

    device, clock, found = stand_in.install(), stand_in.clock, []
    clock.card, clock.lags, stand_in.libraries.generator.threads = CARDS[card], False, 2**16
    stand_in.state.computes, stand_in.state.workspace_share, stand_in.allocator.capacity = False, 0.5, 2**40
    module, workload = torch.get_device_module(device), WORKLOADS[name][0]()
    budget = limit and outsize.budget(limit, device=device)

    def reading() -> Step:
        module.synchronize()
        moved = (budget.report().spilled_bytes, budget.report().read_bytes) if budget else (0, 0)
        busy, host = module.current_stream().busy_seconds, clock.now - clock.waited_seconds
        return Step(clock.now, busy, host, clock.waits, stand_in.state.launches, *moved)

    with budget or contextlib.nullcontext():
        network, inputs = workload.model().to(device), [each.to(device) for each in workload.inputs]
        optimizer = workload.optimizer(list(network.parameters()))
        optimizer.param_groups[0]["foreach"] = True  # As on CUDA.
        for _ in range(steps):
            before = reading()
            optimizer.zero_grad()
            workload.loss(network, *inputs).backward()
            optimizer.step()
            step = Step(*(now - then for now, then in zip(reading(), before, strict=True)))
            found.append(step._replace(host_waits=step.host_waits - 1))
        del network, inputs, optimizer
    return module.max_memory_reserved(), Step(*map(statistics.median_low, zip(*found[2:], strict=True)))


def in_fresh_process(*arguments: object) -> tuple[int, Step]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(model, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(SHARES))
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=["RTX3060", "H100"])
    parser.add_argument("--share", type=float, help="of plain PyTorch's peak; each workload has a default")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    print("| Workload | Modelled card | Plain, MiB | Limit | Peak | Plain, s | outsize, s | Ratio |", end="")
    print(" Kernels, s | Host, s | Host's waits | Launches | Out, MiB | In |\n" + "|---" * 14 + "|")
    for name in options.workloads:
        for card in options.cards:
            plain_peak, plain = in_fresh_process(name, card, None, 3)
            limit = int(plain_peak * (options.share or SHARES.get(name, 0.25)))
            peak, ours = in_fresh_process(name, card, limit, options.steps)
            cells = [f"{nbytes // MIB:,}" for nbytes in (plain_peak, limit, peak)]
            cells += [f"{each:.3g}" for each in (plain.seconds, ours.seconds, ours.seconds / plain.seconds, *ours[1:3])]
            cells += [f"{each:,}" for each in (*ours[3:5], ours.written_bytes // MIB, ours.read_bytes // MIB)]
            print(f"| {' | '.join([name, card, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
