"""The engine's cost for each operation must not grow with the depth of the model, under a limit that spills."""

import functools

import torch
from measuring import Setup, Workload, in_fresh_process
from torch import nn


def chain(depth: int) -> Workload:
    def model() -> nn.Module:
        return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.GELU())))

    return Workload(model, [torch.randn(4096, 32)], lambda model, x: model(x).square().mean())


if __name__ == "__main__":
    print("| Layers | Plain, ms a layer | In a quarter of its memory | Ratio |\n|---|---|---|---|")
    for depth in (500, 5000):
        workload = functools.partial(chain, depth)
        plain = in_fresh_process(Setup(workload, 3))
        ours = in_fresh_process(Setup(workload, 3, room_bytes=plain.peak_bytes // 4))
        each = " | ".join(f"{found.seconds / depth * 1000:.2f}" for found in (plain, ours))
        print(f"| {depth} | {each} | {ours.seconds / plain.seconds:.2f} |", flush=True)
