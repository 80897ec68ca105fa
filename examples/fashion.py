"""Zalando Research's Fashion-MNIST, as several examples use it: apt install dataset-fashion-mnist"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

DOWNLOAD = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["top", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def arrays(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and the labels of "train" or "t10k"."""
    if not DOWNLOAD.exists():
        sys.exit("the data is missing: apt install dataset-fashion-mnist")
    images, labels = (
        np.frombuffer(gzip.decompress((DOWNLOAD / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for name, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


def tensors(split: str) -> tuple[Tensor, Tensor]:
    images, labels = arrays(split)
    return torch.tensor(images)[:, None] / 255, torch.tensor(labels).long()


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(1) == target).float().mean()


def test_accuracy(model: nn.Module) -> float:
    images, labels = tensors("t10k")
    with torch.no_grad():
        return float(accuracy(torch.cat([model.eval()(part) for part in images.split(500)]), labels))
