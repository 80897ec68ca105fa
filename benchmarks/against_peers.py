"""Time against peak memory: outsize, plain PyTorch, and the other ways to save memory or time.

Each run is a fresh process. Memory is counted above what the process held once its imports and inputs were
loaded, and the time is the median of the steps after the first. outsize runs at shares of plain PyTorch's
peak, and at the peak that checkpointing reaches. Run nothing else meanwhile.
"""

import argparse
import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measuring import MIB, Measurement, Setup, in_fresh_process, relative_error
from workloads import WORKLOADS

PEERS = {"tuned": "s", "checkpoint": "^", "compile": "D", "empty mode": "x"}
Row = tuple[str, str, Measurement | None]


def runs(setup: Setup, peers: list[str], shares: list[float], link: float) -> Iterator[Row]:
    """The contender, a remark, and what was measured."""
    plain = in_fresh_process(setup)
    yield "plain", "", plain
    rooms = {f"{share:g} of plain": int(share * plain.peak_bytes) for share in shares}
    for peer in peers:
        try:
            run = in_fresh_process(replace(setup, peer=peer))
        except Exception as error:
            yield peer, f"fails: {type(error).__name__}", None
            continue
        yield peer, "", run
        if peer == "checkpoint":
            rooms["as checkpoint"] = run.peak_bytes
    for remark, room in rooms.items():
        yield "outsize", f"{remark}, {room // MIB} MiB", in_fresh_process(replace(setup, room_bytes=room))
        if link and setup.device == "cpu" and room < plain.peak_bytes:
            slow = replace(setup, room_bytes=room, link=link * 1e6)
            yield "outsize, slow link", f"{remark}, {room // MIB} MiB", in_fresh_process(slow)


def draw(results: dict[str, list[Row]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    rows = -(-len(results) // columns)
    figure, legend = Figure(figsize=(max(7, 4 * columns), 3.2 * rows + 0.4), layout="constrained"), {}
    for position, (name, measured) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for colour, (who, marker) in enumerate(
            {"outsize": "o-", "outsize, slow link": "o:", "plain": "*", **PEERS}.items()
        ):
            points = sorted((run.peak_bytes / 2**30, run.seconds) for w, _, run in measured if w == who and run)
            if points:
                (legend[who],) = axes.plot(*zip(*points, strict=True), marker, color=f"C{colour}", markersize=8)
        axes.set(title=name, xlabel="Peak memory above the base (GiB)", ylabel="Seconds a step")
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, those that suit each workload")
    parser.add_argument("--shares", nargs="+", type=float, help="of plain PyTorch's peak; each workload has defaults")
    parser.add_argument("--link", type=float, default=150, help="also run with the spill file at so many MB/s, or 0")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--plot", type=Path, default=Path("runs/against_peers.png"))
    options = parser.parse_args()

    print("| Workload | Contender | Room | Peak, MiB | Seconds a step | Ratio to plain | First step |", end="")
    print(" Written, MiB | Read | Error of gradients |\n" + "|---" * 10 + "|")
    results: dict[str, list[Row]] = {}
    for name in options.workloads:
        workload, peers, shares = WORKLOADS[name]
        setup, rows = Setup(workload, options.steps, options.device), results.setdefault(name, [])
        for who, remark, run in runs(
            setup, peers if options.peers is None else options.peers, options.shares or shares, options.link
        ):
            rows.append((who, remark, run))
            cells = [""] * 7
            if run:
                ratio = run.seconds / rows[0][2].seconds
                cells = [f"{run.peak_bytes // MIB:,}", f"{run.seconds:.3g}", f"{ratio:.2f}", f"{run.first_seconds:.1f}"]
                cells += [f"{nbytes // MIB:,}" for nbytes in (run.written_bytes, run.read_bytes)]
                cells.append(f"{relative_error(run.gradients, rows[0][2].gradients):.1e}")
            print(f"| {' | '.join([name, who, remark, *cells])} |", flush=True)
        if importlib.util.find_spec("matplotlib"):
            draw(results, options.plot)


if __name__ == "__main__":
    main()
