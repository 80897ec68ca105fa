"""The workloads that are timed."""

import torch
import torch.nn.functional as F
from measuring import Workload
from torch import nn


def brain() -> Workload:
    """MONAI's BasicUNet, 16 channels wide, on the whole 1 mm MNI152 brain."""
    from monai.networks.nets import BasicUNet
    from nilearn import datasets

    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (torch.tensor(load(resolution=1).get_fdata(dtype="float32")).contiguous() for load in loaders)
    labels = torch.stack([1 - grey - white, grey, white]).argmax(0)
    return Workload(
        lambda: BasicUNet(3, 1, 3, features=(16, 16, 32, 64, 128, 16)),
        [scan[None, None], labels[None]],
        lambda model, scan, labels: F.cross_entropy(model(scan), labels),
    )


def image() -> Workload:
    """A small fully convolutional network on one image of 4000 x 4000 pixels."""

    def model() -> nn.Module:
        layers = [nn.Conv2d(3, 16, 3, padding=1)]
        for _ in range(2):
            layers += [nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)]
        return nn.Sequential(*layers, nn.Conv2d(16, 3, 1))

    return Workload(model, [torch.randn(1, 3, 4000, 4000)], lambda model, picture: F.mse_loss(model(picture), picture))


def gpt2_xl() -> Workload:
    """GPT-2 XL from its configuration, with AdamW: 25 GB of weights, gradients and moments."""
    from transformers import GPT2Config, GPT2LMHeadModel

    configuration = GPT2Config(n_embd=1600, n_layer=48, n_head=25)
    return Workload(
        lambda: GPT2LMHeadModel(configuration),
        [torch.randint(configuration.vocab_size, (1, 256))],
        lambda model, tokens: model(tokens, labels=tokens).loss,
        lambda parameters: torch.optim.AdamW(parameters, lr=1e-5),
    )


WORKLOADS = {workload.__name__: workload for workload in (brain, image)}
