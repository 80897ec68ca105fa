"""The memory of each stage or rank of branches, against that of one process. Nothing is spilled."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import outsize


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    data = torch.randn(24, 3, 224, 224), torch.randint(1000, (24,))
    return (
        lambda: ResNetForImageClassification(ResNetConfig(num_labels=1000)),
        data,
        lambda m, b: m(b[0], labels=b[1]).loss,
    )


def unet():
    from monai.networks.nets import BasicUNet

    data = torch.randn(1, 1, 96, 96, 96), torch.randint(3, (1, 96, 96, 96))
    return lambda: BasicUNet(3, 1, 3), data, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.randint(50257, (1, 512))
    return (
        lambda: GPT2LMHeadModel(GPT2Config(use_cache=False)),
        (tokens, tokens[:, 0]),
        lambda m, b: m(b[0], labels=b[0]).loss,
    )


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(1024, 8)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), shared) for _ in range(24)
        )

    def forward(self, x):
        return torch.stack([tower(x) for tower in self.towers]).logsumexp(0)


def wide():
    return (
        Wide,
        (torch.randn(4096, 64), torch.randn(4096, 8, 1)),
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1][..., 0]),
    )


WORKLOADS = {each.__name__: each for each in (resnet50, unet, gpt2, wide)}


def kernel_count(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(name, count):
    """For each process, the kernel's high-water mark above what it held before it built the model."""
    torch.manual_seed(0)
    build, data, step = WORKLOADS[name]()

    def noting_the_base():
        if not (path := folder / os.environ.get("RANK", "alone")).exists():
            path.write_text(str(kernel_count("VmRSS")))
        return build()

    with tempfile.TemporaryDirectory() as where:
        folder, job = (
            Path(where),
            outsize.Job(noting_the_base, data, step=step, optimizer=torch.optim.AdamW, batch_size=len(data[0])),
        )
        split = {"processes": count, "parallel": outsize.branches("towers")} if name == "wide" else {"stages": count}
        run = outsize.fit(job, steps=2, **split)
        assert not run.report.spilled_bytes
        if count == 1:
            return [kernel_count("VmHWM") - int((folder / "alone").read_text())]
        return [each.peak_bytes - int((folder / str(each.rank)).read_text()) for each in run.ranks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--counts", type=int, nargs="+", default=[2, 3])
    arguments = parser.parse_args()
    print("| Workload | One process, MiB | N | Each of N, MiB | The largest, times N |\n|---|---|---|---|---|")
    for name in arguments.workloads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            (alone,) = pool.submit(measure, name, 1).result()
            for count in arguments.counts:
                peaks = pool.submit(measure, name, count).result()
                each = ", ".join(f"{peak / 2**20:,.0f}" for peak in peaks)
                print(
                    f"| {name} | {alone / 2**20:,.0f} | {count} | {each} | {max(peaks) * count / alone:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
