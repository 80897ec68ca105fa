"""Workloads. Each makes its inputs, and returns a function that builds the model and one that gives a step's loss."""

import torch
import torch.nn.functional as F
from torch import nn


def brain():
    """MONAI's BasicUNet, 16 channels wide, on the whole 1 mm MNI152 brain."""
    from monai.networks.nets import BasicUNet
    from nilearn import datasets

    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (torch.tensor(load(resolution=1).get_fdata(dtype="float32")).contiguous() for load in loaders)
    labels = torch.stack([1 - grey - white, grey, white]).argmax(0)
    return (
        lambda: BasicUNet(3, 1, 3, features=(16, 16, 32, 64, 128, 16)),
        lambda model: F.cross_entropy(model(scan[None, None]), labels[None]),
    )


def image():
    """A small fully convolutional network on one image of 4000 x 4000 pixels."""
    picture = torch.randn(1, 3, 4000, 4000)

    def make_model():
        layers = [nn.Conv2d(3, 16, 3, padding=1)]
        for _ in range(2):
            layers += [nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)]
        return nn.Sequential(*layers, nn.Conv2d(16, 3, 1))

    return make_model, lambda model: F.mse_loss(model(picture), picture)


WORKLOADS = {"brain": brain, "image": image}
