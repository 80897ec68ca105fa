"""Train copies of a model on separate data, average them, and repeat. Only files of weights pass between them."""

import argparse
import dataclasses
import shutil
from pathlib import Path

import fashion
import torch
import torch.nn.functional as F
from torch import nn

import outsize

ROOT = Path("runs/copies")


def make_model(start: Path | None = None) -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    if start:
        outsize.load_weights(model, start)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--images", type=int, default=60_000)
    arguments = parser.parse_args()
    images, labels = (each[: arguments.images] for each in fashion.tensors("train"))
    shares = list(zip(images.chunk(arguments.copies), labels.chunk(arguments.copies), strict=True))
    job = outsize.Job(
        make_model, shares[0], batch_size=64, loss=F.cross_entropy, optimizer=lambda p: torch.optim.SGD(p, 0.02, 0.9)
    )
    shutil.rmtree(ROOT, ignore_errors=True)

    mean = None  # In the first round, the seed gives all copies the same start.
    for round_ in range(arguments.rounds):
        runs = [
            outsize.fit(
                dataclasses.replace(job, model=lambda start=mean: make_model(start), data=share, seed=round_),
                epochs=1,
                run_dir=ROOT / f"round-{round_}-copy-{number}",
            )
            for number, share in enumerate(shares)
        ]
        sizes = [len(targets) for _, targets in shares]
        mean = outsize.average(
            [run.weights_path for run in runs], ROOT / "mean.safetensors", weights=sizes, refresh=job
        ).path
        alone, together = max(fashion.test_accuracy(run.model) for run in runs), fashion.test_accuracy(make_model(mean))
        print(f"round {round_ + 1}  best copy {alone:.1%}  mean's accuracy {together:.1%}", flush=True)


if __name__ == "__main__":
    main()
