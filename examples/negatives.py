"""Find sneakers in a mosaic of clothes, training on mined negatives and on random ones for the same processor time.

A window is a positive if it frames a sneaker. Nearly all others are easy, and the few hard ones are boots and sandals
that happen to be framed well. The miner's time counts, with its start.
"""

import argparse
import itertools
import time

import fashion
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import outsize

SIDE, COLUMNS, STRIDE, BATCH = 28, 100, 4, 32
SNEAKER = fashion.CLASSES.index("sneaker")


class Windows:
    """All that are not within half a picture of a sneaker. They overlap, so there are 49 for each picture."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.mosaic = images.view(-1, COLUMNS, SIDE, SIDE).transpose(1, 2).reshape(-1, COLUMNS * SIDE)
        corners = torch.cartesian_prod(*(torch.arange(0, size - SIDE + 1, STRIDE) for size in self.mosaic.shape))
        rows, columns = ((corners + SIDE // 2) // SIDE).T
        self.corners = corners[labels[rows * COLUMNS + columns] != SNEAKER].numpy()

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> Tensor:
        top, left = self.corners[index]
        return self.mosaic[None, top : top + SIDE, left : left + SIDE]


def make_model() -> nn.Module:
    convolutions = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(32 * 5 * 5, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0)
    )


def processor_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def train(model: nn.Module, positives: Tensor, negatives: object, seconds: float, seed: int) -> int:
    optimizer, started = torch.optim.AdamW(model.parameters()), processor_seconds()
    targets, spent = torch.tensor([1.0, 0.0]).repeat_interleave(BATCH), 0.0
    with outsize.Loader(negatives, BATCH, shuffle=True, seed=seed, drop_last=True, num_workers=0) as loader:
        for step, others in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
            if step % 50 == 0 and (spent := processor_seconds() - started) > seconds:
                break
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - spent / seconds)
            optimizer.zero_grad()
            batch = torch.cat([positives[torch.randint(len(positives), (BATCH,))], others])
            F.binary_cross_entropy_with_logits(model(batch), targets).backward()
            optimizer.step()
    return step


def average_precision(model: nn.Module, positives: Tensor, negatives: Windows) -> float:
    with torch.no_grad():
        scores = torch.cat([model(batch) for batch in itertools.chain([positives], outsize.Loader(negatives, 1024))])
    ranks = (scores.argsort(descending=True) < len(positives)).nonzero()[:, 0] + 1
    return float((torch.arange(1, len(ranks) + 1) / ranks).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    (positives, windows), unseen = (
        (images[labels == SNEAKER], Windows(images, labels))
        for images, labels in map(fashion.tensors, ["train", "t10k"])
    )
    for seed, name in itertools.product(range(arguments.seeds), ["random", "mined"]):
        torch.manual_seed(seed)
        model, negatives = make_model(), windows
        if name == "mined":
            negatives = outsize.mine(
                model, windows, lambda model, batch: model(batch), hardest=0.05, random_share=0, seed=seed
            )
        steps = train(model, positives, negatives, arguments.seconds, seed)
        print(
            f"seed {seed}  {name:<6}  {steps:,} steps  average precision {average_precision(model, *unseen):.2%}",
            flush=True,
        )
    print(negatives.report())


if __name__ == "__main__":
    main()
