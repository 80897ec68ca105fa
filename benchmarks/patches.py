"""Whole scans against patches, in the same memory and time, on the data of `examples/hemispheres.py`.

Each trains on one brain and is judged on the other. Patches are judged whole and by sliding windows.
"""

import argparse
import functools
import itertools
import sys
import tempfile
from pathlib import Path

import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks.nets import DynUNet
from monai.transforms import NormalizeIntensityd

import outsize

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from hemispheres import write_lobes

PATCH = 32
SHAPE = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3, "filters": [8, 16, 32, 64]}


@torch.no_grad()
def dice(model, scans, classes):
    found = []
    for batch in outsize.Loader(scans, 1):
        mask = batch["target"][:, None]
        labels = model(batch["input"]).argmax(1, keepdim=True) * (mask >= 0)
        found.append(compute_dice(labels, mask.clamp(min=0), include_background=False, num_classes=classes).mean())
    return float(sum(found) / len(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--memory", default="+300MiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_lobes(Path(folder))
        scans, prepare = outsize.data.open(folder, spacing=2, pad=8), NormalizeIntensityd("input", nonzero=True)
        classes = len(scans.classes)
        # Read beforehand, so that the time goes to training.
        training, validation = (
            outsize.data.pack(part, Path(folder, name), transform=prepare)
            for name, part in zip("ab", outsize.data.folds(scans, 2, by=r"[a-z]+(?=-)")[0], strict=True)
        )
        print("| Trained on | Seed | Steps | Dice, predicted whole | By sliding windows |\n" + "|---" * 5 + "|")
        ways = {"Whole scans": {}, f"Patches of {PATCH}³": {"crop": PATCH, "foreground": 1 / 3}}
        for seed, (name, crop) in itertools.product(range(arguments.seeds), ways.items()):
            job = outsize.Job(
                lambda: DynUNet(3, 1, classes, **SHAPE, deep_supervision=True),
                training,
                augment=outsize.Augment(rotate=10, scale=0.1, **crop),
                loss=DiceCELoss(to_onehot_y=True, softmax=True),
                optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01),
                batch_size=2 if crop else 1,
                seed=seed,
            )
            run = outsize.fit(job, memory=arguments.memory, max_time=arguments.seconds)
            windows = functools.partial(sliding_window_inference, roi_size=PATCH, sw_batch_size=4, predictor=run.model)
            scores = [dice(each, validation, classes) for each in [run.model.eval(), *[windows] * bool(crop)]]
            print(
                f"| {name} | {seed} | {run.step} |",
                " | ".join(f"{each:.2f}" for each in scores),
                "|" if crop else "| |",
            )


if __name__ == "__main__":
    main()
