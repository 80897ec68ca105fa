"""Segment the tissues of a whole 1 mm brain with MONAI's BasicUNet, unedited, inside 2 GiB.

    python examples/brain_mri.py

The network sees all 197 x 233 x 189 voxels in one piece. It is fitted to this one scan and scored on
the same scan, so the example shows what happens to memory, and nothing about generalisation.

The scan is the MNI152 template (ICBM 2009a, McConnell Brain Imaging Centre) that nilearn ships.
The labels are the most likely class in that template's grey and white matter maps.
"""

import argparse
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from monai.networks.nets import BasicUNet
from nilearn import datasets

import outsize

GIB = 2**30
TISSUES = {1: "grey", 2: "white"}


def load_brain() -> tuple[torch.Tensor, torch.Tensor]:
    def volume(load) -> torch.Tensor:
        return torch.from_numpy(load(resolution=1).get_fdata(dtype="float32")).contiguous()

    grey, white = volume(datasets.load_mni152_gm_template), volume(datasets.load_mni152_wm_template)
    labels = torch.stack([1 - grey - white, grey, white]).argmax(0)
    scan = volume(datasets.load_mni152_template)
    brain = scan[scan > 0]
    return torch.where(scan > 0, (scan - brain.mean()) / brain.std(), 0)[None], labels


scan, labels = load_brain()
class_weights = 1 / labels.flatten().bincount()  # Four voxels in five are background.
torch.manual_seed(0)
model = BasicUNet(spatial_dims=3, in_channels=1, out_channels=3, features=(8, 8, 16, 32, 64, 8))

# `outsize train examples/brain_mri.py --memory 2GiB --steps 12` trains this job too.
job = outsize.Job(
    model,
    [(scan, labels)],
    loss=lambda output, target: F.cross_entropy(output, target, class_weights),
    optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.04, betas=(0.7, 0.9)),
)


@torch.no_grad()
def predict() -> torch.Tensor:
    return model.eval()(scan[None])[0].max(0).indices


def dice(prediction: torch.Tensor) -> str:
    def score(tissue: int) -> float:
        found, true = prediction == tissue, labels == tissue
        return 2 * int((found & true).count_nonzero()) / int(found.count_nonzero() + true.count_nonzero())

    return ", ".join(f"{name} {score(tissue):.2f}" for tissue, name in TISSUES.items())


@contextmanager
def watch_memory():
    """Sample the process's resident memory from outside the budget, as (minutes, GiB)."""
    samples, done, started, process = [], threading.Event(), time.monotonic(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(((time.monotonic() - started) / 60, process.memory_info().rss / GIB))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def middle_slices(volume: torch.Tensor) -> list[torch.Tensor]:
    return [volume.select(dim, index).T.clone() for dim, index in ((2, 90), (1, 116))]


def draw(columns: dict[str, list[torch.Tensor]], memory: list[tuple[float, float]], limit: float, path: Path) -> None:
    figure = Figure(figsize=(11, 8.6), layout="constrained")
    figure.suptitle("A 3D U-Net on one whole brain: fitted and scored on the same scan")
    grid = figure.add_gridspec(3, len(columns), height_ratios=[233, 189, 150])
    tissue_colours = {"cmap": ListedColormap(["black", "#3b82c4", "#f2c14e"]), "vmin": 0, "vmax": 2}
    for column, (title, slices) in enumerate(columns.items()):
        for row, picture in enumerate(slices):
            axes = figure.add_subplot(grid[row, column])
            style = tissue_colours if column else {"cmap": "gray"}
            axes.imshow(picture, origin="lower", interpolation="nearest", **style)
            axes.set_title(title if row == 0 else "", fontsize=9)
            axes.axis("off")
    axes = figure.add_subplot(grid[2, :])
    axes.plot(*zip(*memory, strict=True), linewidth=0.6, label="resident memory of the whole process")
    axes.axhline(limit, color="firebrick", linestyle="--", label="limit")
    axes.set(xlabel="minutes", ylabel="GiB", xlim=(0, memory[-1][0]), ylim=(0, limit * 1.1))
    axes.legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="2GiB", help="the limit (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=12, help="training steps (default: %(default)s)")
    parser.add_argument("--picture", type=Path, default=Path("runs/brain_mri.png"), help="default: %(default)s")
    options = parser.parse_args()
    options.picture.parent.mkdir(parents=True, exist_ok=True)

    columns = {"scan": middle_slices(scan[0]), "labels": middle_slices(labels)}

    def evaluate(when: str) -> None:
        prediction = predict()
        print(f"Dice {when + ':':<7} {(scores := dice(prediction))}", flush=True)
        columns[f"prediction {when} training\nDice: {scores}"] = middle_slices(prediction)

    with watch_memory() as memory, outsize.budget(options.memory) as budget:
        evaluate("before")
        outsize.fit(job, memory=budget, steps=options.steps)
        evaluate("after")

    print(budget.report())
    draw(columns, memory, budget.report().limit_bytes / GIB, options.picture)
    print(f"picture      {options.picture}")
    print("The model was fitted to one scan and scored on it. That shows memory, not generalisation.")


if __name__ == "__main__":
    main()
