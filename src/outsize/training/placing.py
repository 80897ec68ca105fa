"""Putting the model on a GPU."""

import torch
from torch import nn


def place_on_gpu(model: nn.Module, named: torch.device | None, bounded: torch.device) -> torch.device | None:
    """The GPU to train on, with the model moved there. `None` leaves the model and the batches where they are.

    Args:
        named: The device that `fit` was given.
        bounded: The budget's device, which is a GPU if it was told so or if the process has used one.
    """
    if named is not None and named.type != "cpu":
        model.to(named)
        return named
    home = next((parameter.device for parameter in model.parameters()), bounded)
    return home if named is None and home.type == bounded.type != "cpu" else None
