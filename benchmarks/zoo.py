"""Unedited architectures take two steps in a quarter or a tenth of plain PyTorch's memory, with the same results.

The gradients are those of the second step. An error passes up to 2e-3, or up to four times what plain
PyTorch's own results move when its weights change in their last bits. It exits with 1 if any row fails.
"""

import argparse
import sys
from dataclasses import replace

import torch
from architectures import ARCHITECTURES
from large_operations import LARGE_OPERATIONS
from measuring import MIB, Measurement, Setup, in_fresh_process, relative_error, start_measuring

import outsize

_ZOO = ARCHITECTURES | LARGE_OPERATIONS
_TOLERANCE = 2e-3
_COLUMNS = ["Architecture", "Plain, MiB", "Room", "Used", "Written", "Time", "Error of gradients", "Error of buffers"]
_PLAN_COLUMNS = ["Planned peak", "Planned time", "Least room, MiB"]


def errors(run: Measurement, plain: Measurement) -> dict[str, float]:
    return {kind: relative_error(getattr(run, kind), getattr(plain, kind)) for kind in ("gradients", "buffers")}


def plan(setup: Setup) -> tuple[outsize.Plan, int]:
    """The plan, and what the process held before it."""
    torch.manual_seed(0)
    workload = setup.workload()
    job = outsize.Job(
        workload.model,
        [workload.inputs],
        step=lambda model, inputs: workload.loss(model, *inputs),
        optimizer=workload.optimizer,
        collate_fn=lambda samples: samples[0],
    )
    base = start_measuring(setup.device)
    return outsize.plan(job, memory=base + setup.room_bytes, device=setup.device), base


def try_least(setup: Setup, room: int) -> str:
    def outcome(room_bytes: int) -> str:
        try:
            run = in_fresh_process(replace(setup, steps=1, room_bytes=room_bytes))
        except outsize.BudgetError:
            return "refused"
        return "runs" if run.peak_bytes <= room_bytes else "overshoots"

    return f" ({outcome(room)}; four fifths: {outcome(room * 4 // 5)})"


def row(setup: Setup, fraction: float, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The cells, and what failed."""
    plain = in_fresh_process(setup)
    room = int(plain.peak_bytes * fraction)
    cells = [str(plain.peak_bytes // MIB), str(room // MIB)]
    try:
        ours = in_fresh_process(replace(setup, room_bytes=room))
    except Exception as error:
        return [*cells, *[""] * (5 + 3 * options.plan)], [f"{type(error).__name__}: {str(error).splitlines()[0]}"]
    found = errors(ours, plain)
    noise = dict.fromkeys(found, 0.0)
    if not all(error <= _TOLERANCE for error in found.values()):
        noise = errors(in_fresh_process(replace(setup, nudged=True)), plain)
    failed = [kind for kind, error in found.items() if not error <= max(_TOLERANCE, 4 * noise[kind])]
    failed += ["memory"] * (ours.peak_bytes > room) + ["random state"] * (ours.random_state != plain.random_state)
    cells += [str(ours.peak_bytes // MIB), str(ours.written_bytes // MIB), f"{ours.seconds / plain.seconds:.2f}"]
    cells += [f"{found[kind]:.0e}" + (f" (nudged: {noise[kind]:.0e})" if noise[kind] else "") for kind in found]
    if options.plan:
        planned, base = in_fresh_process(replace(setup, room_bytes=room), plan)
        least = planned.least_bytes - base
        cells.append(f"{planned.plain_bytes / (plain.base_bytes + plain.peak_bytes):.2f}")
        cells.append(f"{planned.seconds_per_step / ours.seconds:.2f}")
        cells.append(f"{least // MIB}" + (try_least(setup, least) if options.least else ""))
    return cells, failed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(_ZOO)}")
    parser.add_argument("--fraction", type=float, help="0.1 for those in large_operations.py, and else 0.25")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--plan", action="store_true", help="add what `plan` predicts, as ratios to what is measured")
    parser.add_argument("--least", action="store_true", help="also take a step in the least limit, which is slow")
    options = parser.parse_args()
    options.plan |= options.least

    columns = [*_COLUMNS, *_PLAN_COLUMNS * options.plan, "Verdict"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    any_failed = False
    for name in options.names or _ZOO:
        fraction = options.fraction or (0.1 if name in LARGE_OPERATIONS else 0.25)
        cells, failed = row(Setup(_ZOO[name], device=options.device), fraction, options)
        print(f"| {' | '.join([name, *cells])} | {'FAILS: ' + ', '.join(failed) if failed else 'holds'} |", flush=True)
        any_failed |= bool(failed)
    return any_failed


if __name__ == "__main__":
    sys.exit(main())
