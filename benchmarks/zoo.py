"""Unedited architectures take two steps in a quarter of plain PyTorch's memory, with the same results.

The gradients are those of the second step. An error passes up to 2e-3, or up to four times what plain
PyTorch's own results move when its weights change in their last bits. It exits with 1 if any row fails.
"""

import argparse
import sys
from dataclasses import replace

from architectures import ARCHITECTURES
from measuring import MIB, Measurement, Setup, in_fresh_process, relative_error

_TOLERANCE = 2e-3


def errors(run: Measurement, plain: Measurement) -> dict[str, float]:
    return {kind: relative_error(getattr(run, kind), getattr(plain, kind)) for kind in ("gradients", "buffers")}


def row(setup: Setup, fraction: float) -> tuple[list[str], list[str]]:
    """The cells, and what failed."""
    plain = in_fresh_process(setup)
    room = int(plain.peak_bytes * fraction)
    cells = [str(plain.peak_bytes // MIB), str(room // MIB)]
    try:
        ours = in_fresh_process(replace(setup, room_bytes=room))
    except Exception as error:
        return [*cells, "", "", ""], [f"{type(error).__name__}: {str(error).splitlines()[0]}"]
    found = errors(ours, plain)
    noise = dict.fromkeys(found, 0.0)
    if not all(error <= _TOLERANCE for error in found.values()):
        noise = errors(in_fresh_process(replace(setup, nudged=True)), plain)
    failed = [kind for kind, error in found.items() if not error <= max(_TOLERANCE, 4 * noise[kind])]
    failed += ["memory"] * (ours.peak_bytes > room) + ["random state"] * (ours.random_state != plain.random_state)
    shown = [f"{found[kind]:.0e}" + (f" (nudged: {noise[kind]:.0e})" if noise[kind] else "") for kind in found]
    return [*cells, str(ours.peak_bytes // MIB), *shown], failed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--fraction", type=float, default=0.25)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    print("| Architecture | Plain, MiB | Room | Used | Error of gradients | Error of buffers | Verdict |")
    print("|---" * 7 + "|")
    any_failed = False
    for name in options.names or ARCHITECTURES:
        cells, failed = row(Setup(ARCHITECTURES[name], device=options.device), options.fraction)
        print(f"| {' | '.join([name, *cells])} | {'FAILS: ' + ', '.join(failed) if failed else 'holds'} |", flush=True)
        any_failed |= bool(failed)
    return any_failed


if __name__ == "__main__":
    sys.exit(main())
