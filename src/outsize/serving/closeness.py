"""How far two tensors are apart."""

import math

import torch
from torch import Tensor


def gaps(own: Tensor, other: Tensor) -> Tensor:
    """Equal infinities, and NaN on both sides, are no gap."""
    own, other = own.detach().cpu().double(), other.detach().cpu().double()
    return (own - other).abs().masked_fill((own == other) | (own.isnan() & other.isnan()), 0).nan_to_num(math.inf)


def scale_of(tensor: Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def relative_gap(own: Tensor, other: Tensor) -> float:
    """The largest, as a share of the largest value. Whole numbers have to be equal."""
    if own.shape != other.shape:
        return math.inf
    if not (largest := float(gaps(own, other).max()) if own.numel() else 0.0):
        return 0.0
    return largest / max(scale_of(own), scale_of(other), 1e-30) if own.is_floating_point() else max(1.0, largest)


def usual_tolerance(tensors: list[Tensor]) -> float:
    """Other kernels sum in another order."""
    return max([1e-4, *(8 * torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point())])
