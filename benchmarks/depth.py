"""The engine's cost for each operation must not grow with the depth of the model, under a limit that spills."""

import functools

import torch
from measuring import MIB, Setup, Workload, in_fresh_process
from torch import nn


def chain(depth: int) -> Workload:
    def model() -> nn.Module:
        return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.GELU())))

    return Workload(model, [torch.randn(4096, 32)], lambda model, x: model(x).square().mean())


if __name__ == "__main__":
    print("| Layers | Plain, ms a layer | In 200 MiB | Ratio |\n|---|---|---|---|")
    for depth in (300, 3000):
        workload = functools.partial(chain, depth)
        plain, ours = (in_fresh_process(Setup(workload, 3, room_bytes=room)).seconds for room in (None, 200 * MIB))
        print(f"| {depth} | {plain / depth * 1000:.2f} | {ours / depth * 1000:.2f} | {ours / plain:.2f} |", flush=True)
