"""Segmenting the tissues of a whole 1 mm brain with MONAI's BasicUNet, unedited, inside a limit.

The network sees all 197 x 233 x 189 voxels in one piece. It is fitted to this one scan and scored on
the same scan, so the demo shows what happens to memory, and nothing about generalisation.

The scan is the MNI152 template (ICBM 2009a, McConnell Brain Imaging Centre) that nilearn ships.
The labels are the most likely class in that template's grey and white matter maps.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from monai.networks.nets import BasicUNet
from nilearn import datasets
from torch import Tensor, nn

from outsize.demo.picture import draw, middle_slices, watch_memory
from outsize.memory.budget import Budget
from outsize.training.job import Job
from outsize.workflows.fit import fit

_TISSUES = {1: "grey", 2: "white"}


def load_brain() -> tuple[Tensor, Tensor]:
    def volume(load: Callable[..., Any]) -> Tensor:
        return torch.from_numpy(load(resolution=1).get_fdata(dtype="float32")).contiguous()

    grey, white = volume(datasets.load_mni152_gm_template), volume(datasets.load_mni152_wm_template)
    labels = torch.stack([1 - grey - white, grey, white]).argmax(0)
    scan = volume(datasets.load_mni152_template)
    brain = scan[scan > 0]
    return torch.where(scan > 0, (scan - brain.mean()) / brain.std(), 0)[None], labels


def job_for(scan: Tensor, labels: Tensor) -> Job:
    class_weights = 1 / labels.flatten().bincount()  # Four voxels in five are background.
    torch.manual_seed(0)
    return Job(
        BasicUNet(spatial_dims=3, in_channels=1, out_channels=3, features=(8, 8, 16, 32, 64, 8)),
        [(scan, labels)],
        loss=lambda output, target: F.cross_entropy(output, target, class_weights.to(output.device)),
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.04, betas=(0.7, 0.9)),
    )


def run(scope: Budget, steps: int, picture: Path) -> None:
    with watch_memory(scope) as memory, scope:
        scan, labels = load_brain()
        job = job_for(scan, labels)
        assert isinstance(job.model, nn.Module)
        model = job.model.to(scope.device)
        columns = {"scan": middle_slices(scan[0]), "labels": middle_slices(labels)}

        def evaluate(when: str) -> None:
            with torch.no_grad():
                prediction = model.eval()(scan[None].to(scope.device))[0].max(0).indices.cpu()
            print(f"Dice {when + ':':<7} {(scores := _dice(prediction, labels))}", flush=True)
            columns[f"prediction {when} training\nDice: {scores}"] = middle_slices(prediction)

        evaluate("before")
        fit(job, memory=scope, steps=steps)
        evaluate("after")

    print(scope.report())
    draw(columns, memory, scope, picture)
    print(f"picture      {picture}")
    print("The model was fitted to one scan and scored on it. That shows memory, not generalisation.")


def _dice(prediction: Tensor, labels: Tensor) -> str:
    def score(tissue: int) -> float:
        found, true = prediction == tissue, labels == tissue
        return 2 * int((found & true).count_nonzero()) / int(found.count_nonzero() + true.count_nonzero())

    return ", ".join(f"{name} {score(tissue):.2f}" for tissue, name in _TISSUES.items())
