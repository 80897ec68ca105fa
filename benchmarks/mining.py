"""The accuracy after training on `mine` and on random batches, with batch norm in the model and some labels wrong."""

import argparse
import itertools
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import outsize

STEPS, BATCH, CANDIDATES = 600, 32, 4000
# Points within this distance of the middle are one class: a seventh of all, or half.
RADII = {"rare": 2.0, "even": 2.71}


def difficulty(model: nn.Module, batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def wait_for_scores(source: Any, before: int) -> None:
    """These steps take less than a millisecond, so the run would be over before the miner had started."""
    while source.report().scored < before + CANDIDATES:
        time.sleep(0.01)


def accuracy(task: str, noise: float, seed: int, mining: dict[str, Any] | None) -> tuple[float, int]:
    """On unseen points with true labels, and how many hard samples were trained on."""
    torch.manual_seed(seed)
    points, unseen = torch.randn(2, CANDIDATES, 8)
    labels = ((points.norm(dim=1) < RADII[task]) ^ (torch.rand(CANDIDATES) < noise)).long()
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, source, scored = torch.optim.Adam(model.parameters(), 3e-3), (points, labels), 0
    if mining is not None:
        source = outsize.mine(model, source, difficulty, seed=seed, **mining)
    with outsize.Loader(source, BATCH, shuffle=True, seed=seed, num_workers=0) as loader:
        for step, batch in zip(range(STEPS), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False):
            if mining is not None and step % 50 == 0:  # The weights have just been handed over.
                wait_for_scores(source, scored)
            scored = 0 if mining is None else source.report().scored
            optimizer.zero_grad()
            difficulty(model, batch).mean().backward()
            optimizer.step()
    is_right = model.eval()(unseen).argmax(1) == (unseen.norm(dim=1) < RADII[task])
    return is_right.float().mean().item(), 0 if mining is None else source.report().hard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--random-share", type=float)
    arguments = parser.parse_args()
    options = {} if arguments.random_share is None else {"random_share": arguments.random_share}
    torch.set_num_threads(1)
    for task, noise in [("rare", 0), ("even", 0), ("even", 0.2)]:
        plain, mined = (
            torch.tensor([accuracy(task, noise, seed, mining)[0] for seed in range(arguments.seeds)])
            for mining in (None, options)
        )
        print(
            f"{task}, {noise:.0%} wrong: random {plain.mean():.1%} (least {plain.min():.1%}), mined {mined.mean():.1%} "
            f"(least {mined.min():.1%}), over 5 points worse in {(mined < plain - 0.05).sum()} of {len(mined)} seeds",
            flush=True,
        )


if __name__ == "__main__":
    main()
