"""`shard="weights"` against FSDP2 by hand, on two one-core processes: the time of a step, and a process's memory."""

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
from splitting import kernel_count
from torch import nn
from torch.distributed.fsdp import fully_shard

import outsize

STEPS, WARM_UP, WIDTH, TOKENS = 8, 3, 768, 64


def transformer():
    """57 million weights."""
    layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True) for _ in range(8)]
    return nn.Sequential(nn.Embedding(1000, WIDTH), *layers, nn.Flatten(), nn.Linear(TOKENS * WIDTH, 10))


def timed_optimizer(parameters, result, base):
    optimizer, ends = torch.optim.AdamW(parameters), []

    def note(*_):
        ends.append(time.perf_counter())
        if len(ends) == STEPS and os.environ["RANK"] == "0":
            seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP - 1 :]))
            result.write_text(json.dumps([seconds, kernel_count("VmHWM") - base]))

    optimizer.register_step_post_hook(note)
    return optimizer


def measure(way, result):
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank : rank + 1])
    torch.manual_seed(0)
    inputs, targets, base = torch.randint(1000, (8, TOKENS)), torch.randint(10, (8,)), kernel_count("VmRSS")
    if way == "outsize":
        options = {"loss": F.cross_entropy, "batch_size": len(inputs)}
        job = outsize.Job(
            transformer, (inputs, targets), optimizer=lambda p: timed_optimizer(p, result, base), **options
        )
        outsize.fit(job, steps=STEPS, shard="weights")
        return
    dist.init_process_group("gloo")
    mesh, model = dist.init_device_mesh("cpu", (2,)), transformer()
    for module in [*model[1:-2], model]:
        fully_shard(module, mesh=mesh)
    optimizer = timed_optimizer(model.parameters(), result, base)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.chunk(2)[rank]), targets.chunk(2)[rank]).backward()
        optimizer.step()
    dist.destroy_process_group()


def in_fresh_processes(way):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    with tempfile.NamedTemporaryFile() as result:
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*launcher, __file__, "--child", way, result.name]
        if (done := subprocess.run(command, env=variables, capture_output=True, text=True)).returncode:
            sys.exit(done.stderr)
        return json.loads(Path(result.name).read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return measure(arguments.child[0], Path(arguments.child[1]))
    rounds = [[*in_fresh_processes("fsdp"), *in_fresh_processes("outsize")] for _ in range(arguments.rounds)]
    seconds, nbytes, own_seconds, own_bytes = map(statistics.median, zip(*rounds, strict=True))
    print(f"FSDP2: {seconds:.2f} s a step, {nbytes / 2**20:,.0f} MiB")
    print(f"outsize: {own_seconds / seconds:.2f} times the time, {own_bytes / nbytes:.2f} times the memory")


if __name__ == "__main__":
    main()
