"""Averaging ten checkpoints of 1 GB: the peak above the imports, and the error against the mean in fp64."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import safetensors.torch
import torch

SHAPES = {"embedding": (50_000, 2048), **{f"block.{at}.weight": (2048, 4096) for at in range(18)}, "bias": (2048,)}
WRITERS = {"safetensors": safetensors.torch.save_file, "pt": torch.save}


def _tensor(name: str, copy: int) -> torch.Tensor:
    def noise(seed: int) -> torch.Tensor:
        return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(100 * seed + list(SHAPES).index(name)))

    return noise(0).add_(noise(copy + 1), alpha=0.1)


def _measured(paths: list[Path], out: Path) -> tuple[int, float]:
    from outsize import average

    Path("/proc/self/clear_refs").write_text("5")
    base, started = psutil.Process().memory_info().rss, time.perf_counter()
    average(paths, out)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024 - base, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10)
    count = parser.parse_args().files
    print("| format | files | peak above the imports | seconds | values off the rounded fp64 mean | by at most |")
    for suffix, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths, out = [Path(folder, f"{copy}.{suffix}") for copy in range(count)], Path(folder, "mean.safetensors")
            sums = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
            for copy, path in enumerate(paths):
                write(state := {name: _tensor(name, copy) for name in SHAPES}, path)
                for name, tensor in state.items():
                    sums[name] += tensor
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak, seconds = pool.submit(_measured, paths, out).result()
            found, truth = (
                safetensors.torch.load_file(out),
                {name: (each / count).float() for name, each in sums.items()},
            )
            ulps = [(found[name].view(torch.int32) - truth[name].view(torch.int32)).abs() for name in SHAPES]
            share = sum(int(each.count_nonzero()) for each in ulps) / sum(each.numel() for each in ulps)
            size, worst = f"{count} of {paths[0].stat().st_size / 1e9:.2f} GB", max(int(each.max()) for each in ulps)
            print(
                f"| {suffix} | {size} | {peak / 2**20:.0f} MiB | {seconds:.0f} | {share:.4%} | {worst} ulp |",
                flush=True,
            )


if __name__ == "__main__":
    main()
