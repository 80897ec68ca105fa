"""GPT-2 XL takes AdamW steps in full precision, with a limit on the whole process far below its state."""

import argparse

from measuring import MIB, Setup, in_fresh_process
from workloads import gpt2_xl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--room", type=int, default=2560, help="MiB above the imports (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    run = in_fresh_process(Setup(gpt2_xl, options.steps, room_bytes=options.room * MIB))
    print(
        f"limit {run.base_bytes // MIB + options.room} MiB, peak {(run.base_bytes + run.peak_bytes) // MIB} MiB, "
        f"{run.seconds:.0f} s a step, losses {', '.join(f'{loss:.4f}' for loss in run.losses)}"
    )


if __name__ == "__main__":
    main()
