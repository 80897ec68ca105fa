"""A model under `torch.compile` inside a budget that it fits, against the same compiled model with no budget."""

import statistics
import time

import torch
from torch import nn

import outsize


def seconds_of_a_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> float:
    started = time.perf_counter()
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    return time.perf_counter() - started


def main() -> None:
    layers = [m for _ in range(4) for m in (nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU(), nn.Dropout(0.1))]
    model, x = torch.compile(nn.Sequential(*layers)), torch.randn(4096, 256)
    optimizer, budget, plain, ours = torch.optim.AdamW(model.parameters()), outsize.budget("4GiB"), [], []
    for _ in range(5):  # In turns, since the machine's speed drifts.
        with budget:
            ours += [seconds_of_a_step(model, optimizer, x) for _ in range(8)][2:]
        plain += [seconds_of_a_step(model, optimizer, x) for _ in range(8)][2:]
    plain_seconds, seconds = statistics.median(plain), statistics.median(ours)
    print(f"compiled: {plain_seconds:.3f} s; in a budget: {seconds:.3f} s, {seconds / plain_seconds:.2f} times that")


if __name__ == "__main__":
    main()
