"""`diloco` against exchanging gradients at every step: the bytes that the kernel has carried, and the accuracy.

The data is Zalando Research's Fashion-MNIST: apt install dataset-fashion-mnist
"""

import argparse
import gzip
import statistics
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import nn

import outsize

DOWNLOAD = Path("/usr/share/datasets/fashion-mnist")


def fashion(split):
    images, labels = (
        np.frombuffer(gzip.decompress((DOWNLOAD / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for name, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images.reshape(-1, 1, 28, 28)) / 255, torch.tensor(labels).long()


def make_model():
    features = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))


def measure(parallel, steps, seed):
    """Nothing else should use the loopback interface meanwhile."""
    job = outsize.Job(
        make_model, fashion("train"), loss=F.cross_entropy, optimizer=torch.optim.AdamW, batch_size=64, seed=seed
    )
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    run = outsize.fit(job, processes=2, parallel=parallel, steps=steps)
    sent, (images, labels) = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before, fashion("t10k")
    return sent, float((outsize.predict(run.model, images, batch_size=500).argmax(1) == labels).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3840)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    ways = {
        "every step": None,
        "diloco(128)": outsize.diloco(128),
        "diloco(128, lr=1, momentum=0)": outsize.diloco(128, lr=1, momentum=0),
    }
    print("| Exchange | MiB sent | Times fewer | Test accuracy, for each seed |\n|---|---|---|---|")
    usual = None
    for name, parallel in ways.items():
        sent, accuracies = zip(
            *(measure(parallel, arguments.steps, seed) for seed in range(arguments.seeds)), strict=True
        )
        usual, own = usual or statistics.mean(sent), statistics.mean(sent)
        print(
            f"| {name} | {own / 2**20:,.0f} | {usual / own:.0f} | {', '.join(f'{each:.1%}' for each in accuracies)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
