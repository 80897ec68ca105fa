"""Tune four settings while training, with a population, and compare with as many fixed random settings.

Both get the same members, steps and validations, and both keep their best validation. Start it again, here or on a
machine that shares the folder, and it joins in.
"""

import argparse
import functools
from typing import Any

import fashion
import torch
import torch.nn.functional as F
from torch import nn

import outsize

SPACE = {"lr": (1e-3, 1.0), "momentum": (0.0, 0.95), "weight_decay": (1e-6, 1e-2), "dropout": (0.0, 0.7)}


def make_job(data: tuple[torch.Tensor, torch.Tensor], seed: int, settings: dict[str, Any]) -> outsize.Job:
    def make_model() -> nn.Module:
        hidden = [nn.Linear(28 * 28, 256), nn.ReLU(), nn.Dropout(settings["dropout"]), nn.Linear(256, 128), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))

    return outsize.Job(
        make_model,
        data,
        batch_size=128,
        validation=0.1,
        loss=F.cross_entropy,
        metrics=[fashion.accuracy],
        optimizer=lambda p: torch.optim.SGD(
            p, settings["lr"], settings["momentum"], weight_decay=settings["weight_decay"]
        ),
        seed=seed,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--processes", type=int, default=2)
    arguments, data = parser.parse_args(), fashion.tensors("train")
    for seed in range(arguments.seeds):
        for name, replace in {"random search": 0, "population": 0.25}.items():
            found = outsize.population(
                functools.partial(make_job, data, seed),
                SPACE,
                exchange=f"runs/search/{name}-{arguments.members}-{arguments.steps}-{seed}",
                members=arguments.members,
                steps=arguments.steps,
                interval=min(250, arguments.steps // 2),
                maximize="accuracy",
                replace=replace,
                processes=arguments.processes,
                seed=seed,
            )
            print(f"seed {seed}  {name:<13}  test accuracy {fashion.test_accuracy(found.model):.2%}", flush=True)
    found.plot("runs/search/population.png")
    print(found, "The picture is runs/search/population.png.", sep="\n")


if __name__ == "__main__":
    main()
