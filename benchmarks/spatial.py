"""One sample on two one-core processes against one: the time of a step, the activations, and the gradients."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from splitting import kernel_count

import outsize

STEPS = 3


def unet():
    """MONAI's BasicUNet, 16 channels wide, on one scan of 128^3."""
    from monai.networks.nets import BasicUNet

    data = torch.randn(1, 1, 128, 128, 128), torch.randint(3, (1, 128, 128, 128))
    return lambda: BasicUNet(3, 1, 3, features=(16, 16, 32, 64, 128, 16)), data, {"loss": F.cross_entropy}


def llama():
    """Four layers of width 256, on one text of 4,096 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    configuration, tokens = LlamaConfig(vocab_size=4096, use_cache=False, **settings), torch.randint(4096, (1, 4096))
    return (
        lambda: LlamaForCausalLM(configuration),
        (tokens, tokens[:, 0]),
        {"step": lambda m, b: m(b[0], labels=b[0]).loss},
    )


WORKLOADS = {each.__name__: each for each in (unet, llama)}


def measure(name, folder):
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank : rank + 1])
    torch.manual_seed(0)
    (build, data, objective), ends, found = WORKLOADS[name](), [], {}

    def optimizer_for(parameters):
        def note(*_):
            ends.append(time.perf_counter())
            found.setdefault("gradient", torch.cat([each.grad.flatten() for each in parameters]))

        found["base"], optimizer = kernel_count("VmRSS"), torch.optim.SGD(parameters, 1e-3)
        optimizer.register_step_post_hook(note)
        return optimizer

    run = outsize.fit(outsize.Job(build, data, optimizer=optimizer_for, **objective), steps=STEPS, spatial=size)
    assert not run.report.spilled_bytes
    found["seconds"] = statistics.median(b - a for a, b in itertools.pairwise(ends))
    torch.save(found | {"bytes": kernel_count("VmHWM") - found["base"], "notes": run.notes}, folder / str(rank))


def in_fresh_processes(name, count):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={count}"] * (count > 1)
    with tempfile.TemporaryDirectory() as folder:
        command, variables = [sys.executable, *launcher, __file__, "--child", name, folder], {"OMP_NUM_THREADS": "1"}
        if (done := subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)).returncode:
            sys.exit(done.stderr)
        return [torch.load(Path(folder, str(rank))) for rank in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return measure(arguments.child[0], Path(arguments.child[1]))
    print("| Workload | Alone, s | MiB | Speed-up | Memory of each | Error |\n" + "|---" * 6 + "|")
    for name in arguments.workloads:
        (one,), two = in_fresh_processes(name, 1), in_fresh_processes(name, 2)
        speedup, memory = one["seconds"] / two[0]["seconds"], max(each["bytes"] for each in two) / one["bytes"]
        error = (two[0]["gradient"] - one["gradient"]).norm() / one["gradient"].norm()
        alone = f"{one['seconds']:.1f} | {one['bytes'] / 2**20:,.0f}"
        print(f"| {name} | {alone} | {speedup:.2f} | {memory:.2f} | {error:.0e} |")
        print(*two[0]["notes"], sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
