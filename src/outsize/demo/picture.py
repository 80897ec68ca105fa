"""The demo's picture: slices of the brain, over the course of the memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor

from outsize.memory.budget import Budget
from outsize.memory.sizes import GIB

Course = list[tuple[float, float]]  # Minutes and GiB.


@contextmanager
def watch_memory(scope: Budget) -> Iterator[Course]:
    """As the system or torch counts it, and not the budget."""
    samples, done, started, process = Course(), threading.Event(), time.monotonic(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.05):
            is_host = scope.device.type == "cpu"
            held = process.memory_info().rss if is_host else torch.cuda.memory_reserved(scope.device)
            samples.append(((time.monotonic() - started) / 60, held / GIB))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def middle_slices(volume: Tensor) -> list[Tensor]:
    return [volume.select(dim, index).T.clone() for dim, index in ((2, 90), (1, 116))]


def draw(columns: dict[str, list[Tensor]], memory: Course, scope: Budget, path: Path) -> None:
    figure = Figure(figsize=(11, 8.6), layout="constrained")
    figure.suptitle("A 3D U-Net on one whole brain: fitted and scored on the same scan")
    grid = figure.add_gridspec(3, len(columns), height_ratios=[233, 189, 150])
    tissue_colours: dict[str, Any] = {"cmap": ListedColormap(["black", "#3b82c4", "#f2c14e"]), "vmin": 0, "vmax": 2}
    for column, (title, slices) in enumerate(columns.items()):
        for row, picture in enumerate(slices):
            axes = figure.add_subplot(grid[row, column])
            style = tissue_colours if column else {"cmap": "gray"}
            axes.imshow(picture, origin="lower", interpolation="nearest", **style)
            axes.set_title(title if row == 0 else "", fontsize=9)
            axes.axis("off")
    axes, limit = figure.add_subplot(grid[2, :]), scope.limit_bytes / GIB
    label = "resident memory of the whole process" if scope.device.type == "cpu" else f"reserved on {scope.device}"
    axes.plot(*zip(*memory, strict=True), linewidth=0.6, label=label)
    axes.axhline(limit, color="firebrick", linestyle="--", label="limit")
    axes.set(xlabel="minutes", ylabel="GiB", xlim=(0, memory[-1][0]), ylim=(0, limit * 1.1))
    axes.legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=110)
