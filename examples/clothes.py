"""Classify photos of clothes that lie on the disk, a folder for each class, inside 600 MiB.

The data is Zalando Research's Fashion-MNIST: apt install dataset-fashion-mnist
"""

import argparse
from pathlib import Path

import fashion
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import outsize


def write_folders(split: str, folder: Path, count: int) -> Path:
    """Lay the data out as your own photos would be."""
    images, labels = fashion.arrays(split)
    for number, (pixels, label) in enumerate(zip(images[:count], labels, strict=False)):
        if not (path := folder / fashion.CLASSES[label] / f"{number:05}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return folder


def make_model() -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, len(fashion.CLASSES)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60_000)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    root = Path(f"runs/clothes-{arguments.images}")
    train, test = (write_folders(split, root / split, arguments.images) for split in ("train", "t10k"))

    job = outsize.Job(
        make_model,
        outsize.data.open(train, channels=1),
        batch_size=64,
        validation=0.1,
        batch_transform=outsize.Augment(rotate=5, shift=0.04, flip=True),
        loss=F.cross_entropy,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
    )
    run = outsize.fit(job, memory="600MiB", epochs=arguments.epochs)

    model, unseen = run.model.eval(), outsize.data.open(test, channels=1)
    with torch.no_grad():
        right = sum(int((model(b["input"]).argmax(1) == b["target"]).sum()) for b in outsize.Loader(unseen, 256))
    print(f"accuracy     {right / len(unseen):.1%} on {len(unseen):,} test images", run.report, run.loading, sep="\n")


if __name__ == "__main__":
    main()
