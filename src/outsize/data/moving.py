"""Putting a batch on a device."""

from typing import Any

import torch
from torch import Tensor

from outsize.runtime import private


def moved(batch: Any, device: torch.device | None) -> Any:
    """Whatever has a `to` is moved by it: tensors, packed sequences, a tokenizer's output, a batch of graphs."""
    if device is None:
        return batch

    def can_move(value: Any) -> bool:
        return callable(getattr(value, "to", None))

    def move(leaf: Any) -> Any:
        if type(leaf) is Tensor and leaf.is_cpu and leaf.is_pinned():
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if can_move(leaf) else leaf

    return private.map_leaves(move, batch, is_leaf=can_move)
