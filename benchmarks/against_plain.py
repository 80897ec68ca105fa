"""Peak memory and time per step under a budget, as ratios to plain PyTorch in the same run.

Each run is a fresh process. Memory is counted above what the process held once its imports and inputs were
loaded. The limit is that base plus a fraction of plain PyTorch's peak. The time is the median of the steps
after the first. Run nothing else meanwhile.
"""

import argparse
from dataclasses import replace

from measuring import MIB, Setup, in_fresh_process
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--fractions", nargs="+", type=float, default=[0.1, 0.033], help="of plain PyTorch's peak")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    print("| Workload | Room | Base | Peak above base | Seconds a step | Ratio to plain | Last loss |")
    print("|---" * 7 + "|")
    for name in options.workloads:
        setup = Setup(WORKLOADS[name], options.steps, options.device)
        plain = in_fresh_process(setup)
        for room in [None, *(int(fraction * plain.peak_bytes) for fraction in options.fractions)]:
            run = in_fresh_process(replace(setup, room_bytes=room)) if room else plain
            print(
                f"| {name} | {f'{room // MIB} MiB' if room else 'plain'} | {run.base_bytes // MIB} MiB "
                f"| {run.peak_bytes // MIB} MiB | {run.seconds:.2f} | {run.seconds / plain.seconds:.2f} "
                f"| {run.losses[-1]:.6f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
