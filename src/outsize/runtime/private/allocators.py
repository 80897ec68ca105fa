"""The allocators of a GPU's memory and of pinned memory."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def allocator_settings() -> str:
    if hasattr(_C, "_accelerator_getAllocatorSettings"):
        return _C._accelerator_getAllocatorSettings()
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")  # Torch 2.11.


def set_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)


def launch_copies(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Between two devices it is a loop in C++."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def observe_refusals(observer: Callable[..., None]) -> None:
    """It is called with the device's index and the size, before the allocator raises. What it raises goes first."""
    _C._cuda_attach_out_of_memory_observer(observer)


def empty_host_cache() -> None:
    """Give back the pinned memory that nothing uses. Torch 2.11 has no public name for it."""
    (getattr(torch.accelerator, "empty_host_cache", None) or _C._host_emptyCache)()
