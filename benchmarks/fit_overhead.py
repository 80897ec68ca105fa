"""`fit` against a loop written by hand, on small CNNs with memory to spare, and what saving takes by default."""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

# The channels of each layer, the side of an image, and the batch size.
MODELS = {
    "16-32 on 28 x 28, batch 64": ([1, 16, 32], 28, 64),
    "32-64-128 on 32 x 32, batch 128": ([3, 32, 64, 128], 32, 128),
}


def make_model(channels: list[int], side: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(channels):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        side //= 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * side**2, 10))


def measure(name: str, way: str, steps: int) -> tuple[float, float]:
    """The seconds of a whole run, after one that does the imports, and those of them that went to saving."""
    channels, side, batch_size = MODELS[name]
    inputs, targets = torch.randn(40 * batch_size, channels[0], side, side), torch.randint(10, (40 * batch_size,))

    def by_hand(steps: int) -> float:
        model, losses = make_model(channels, side), []
        optimizer = torch.optim.AdamW(model.parameters())
        while len(losses) < steps:
            for rows in torch.randperm(len(inputs)).split(batch_size)[: steps - len(losses)]:
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(inputs[rows]), targets[rows])).backward()
                optimizer.step()
                losses.append(loss.item())
        return 0.0

    def with_fit(steps: int) -> float:
        import outsize

        options = {"loss": F.cross_entropy, "optimizer": torch.optim.AdamW, "batch_size": batch_size}
        job = outsize.Job(make_model(channels, side), (inputs, targets), **options)
        with tempfile.TemporaryDirectory() as folder:
            return outsize.fit(job, steps=steps, run_dir=folder).saving_seconds

    train = with_fit if way == "fit" else by_hand
    train(3)
    started = time.perf_counter()
    saving = train(steps)
    return time.perf_counter() - started, saving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| Model | By hand, ms a step | fit | Ratio | Saving |\n|---|---|---|---|---|")
    for name, steps in zip(MODELS, (300, 60), strict=True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            taken = [
                [pool.submit(measure, name, way, steps).result() for way in ("hand", "fit")] for _ in range(rounds)
            ]
        hand, ours = (statistics.median(seconds for seconds, _ in each) for each in zip(*taken, strict=True))
        saving = statistics.median(saving / seconds for _, (seconds, saving) in taken)
        print(
            f"| {name} | {hand / steps * 1e3:.1f} | {ours / steps * 1e3:.1f} | {ours / hand:.2f} | {saving:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
