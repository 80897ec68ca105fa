"""Two one-core processes against one, against DistributedDataParallel by hand, and against what `plan` expects."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS, WARM_UP = 11, 3
# About what gloo gets from the loopback interface.
NETWORK = "10Gbit"


def convolutions(norm):
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), norm(after), nn.ReLU())

    pool = nn.MaxPool2d(2)
    blocks = [block(3, 32), block(32, 64), pool, block(64, 128), pool, block(128, 128), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128, 10))


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Flatten(), nn.Linear(64 * 256, 10))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(convolutions(lambda channels: nn.GroupNorm(8, channels)) for _ in range(4))

    def forward(self, images):
        return torch.stack([tower(images) for tower in self.towers]).softmax(0).mul(10).prod(0)


# The model, a batch's inputs, and the ways to run it besides one process.
WORKLOADS = {
    "transformer": (transformer, lambda: torch.randint(1000, (64, 64)), ["ddp", "processes", "stages"]),
    "group-norm CNN": (
        lambda: convolutions(lambda channels: nn.GroupNorm(8, channels)),
        lambda: torch.randn(128, 3, 32, 32),
        ["ddp", "processes", "stages"],
    ),
    "batch-norm CNN": (lambda: convolutions(nn.BatchNorm2d), lambda: torch.randn(128, 3, 32, 32), ["ddp", "processes"]),
    "four towers": (Towers, lambda: torch.randn(32, 3, 32, 32), ["branches"]),
}


def timed_optimizer(parameters, result):
    optimizer, ends = torch.optim.AdamW(parameters), []

    def note(*_):
        ends.append(time.perf_counter())
        if len(ends) == STEPS and os.environ.get("RANK", "0") == "0":
            result.write_text(str(statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP - 1 :]))))

    optimizer.register_step_post_hook(note)
    return optimizer


def by_hand(make_model, inputs, targets, result):
    """Its batch norms see only their own half, which is less work and another result."""
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank : rank + 1])
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(make_model(), gradient_as_bucket_view=True)
    optimizer = timed_optimizer(model.parameters(), result)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.chunk(2)[rank]), targets.chunk(2)[rank]).backward()
        optimizer.step()
    dist.barrier()
    os._exit(0)  # Gloo's threads may abort a process that ends in the usual way.


def measure(name, way, result):
    make_model, make_inputs, _ = WORKLOADS[name]
    targets = torch.randint(10, (len(inputs := make_inputs()),))
    if way == "ddp":
        return by_hand(make_model, inputs, targets, result)
    import outsize

    options = {"loss": F.cross_entropy, "batch_size": len(inputs)}
    job = outsize.Job(make_model, (inputs, targets), optimizer=lambda each: timed_optimizer(each, result), **options)
    if way == "plan":
        return result.write_text(json.dumps(outsize.plan(job, workers=2, network=NETWORK).scaling.speedup))
    ways = {
        "one": {},
        "processes": {"processes": 2},
        "stages": {"stages": 2, "micro_batches": 8},
        "branches": {"processes": 2, "parallel": outsize.branches("towers")},
    }
    outsize.fit(job, steps=STEPS, **ways[way])


def in_fresh_processes(name, way):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"] * (way == "ddp")
    cores = sorted(os.sched_getaffinity(0))[: 1 if way in ("one", "plan") else 2]
    with tempfile.NamedTemporaryFile() as result:
        done = subprocess.run(
            [sys.executable, *launcher, __file__, "--child", name, way, result.name],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return float(Path(result.name).read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--only", help="Leave out the other ways, such as stages.")
    arguments = parser.parse_args()
    if arguments.child:
        return measure(*arguments.child[:2], Path(arguments.child[2]))
    print("| Workload | One process, s a step | Way | Speed-up | Over DDP | Planned |\n|---|---|---|---|---|---|")
    for name in arguments.workloads:
        ways = ["one", *(way for way in WORKLOADS[name][2] if arguments.only in (None, way) or way == "ddp")]
        rounds = [{way: in_fresh_processes(name, way) for way in ways} for _ in range(arguments.rounds)]
        seconds = {way: statistics.median(each[way] for each in rounds) for way in ways}
        for way in [each for each in ways if each not in ("one", "ddp")]:
            peers = ["", ""]
            if way == "processes":
                peers = [f"{seconds['ddp'] / seconds[way]:.2f}", f"{in_fresh_processes(name, 'plan'):.2f}"]
            figures = [f"{seconds['one']:.2f}", way, f"{seconds['one'] / seconds[way]:.2f}", *peers]
            print("|", " | ".join([name, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
