"""What the GPU's tests state their limits with."""

import torch

from outsize.memory.tiers.gpu import MARGIN

MIB = 2**20


def peak(gpu):
    return torch.get_device_module(gpu).max_memory_reserved()


def room(gpu, nbytes):
    """A limit that leaves this much for tensors."""
    return torch.get_device_module(gpu).memory_reserved() + MARGIN + nbytes
