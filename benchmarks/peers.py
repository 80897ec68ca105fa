"""What a user could do by hand in place of a budget."""

import contextlib
import functools

import torch
import torch._functorch.config
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

# Torch reads this as it loads.
ENVIRONMENTS = {"tuned": {"THP_MEM_ALLOC_ENABLE": "1"}}


def prepare(peer: str | None, model: nn.Module, blocks: list[nn.Module]) -> nn.Module:
    if peer == "tuned":
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(max(p.dim() for p in model.parameters()))
        is_keras = hasattr(model, "trainable_weights")  # It is channels-last already.
        return model.to(memory_format=layout) if layout and not is_keras else model
    if peer == "checkpoint":
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if peer == "compile":
        torch._functorch.config.activation_memory_budget = 0.3
        model.compile()
    return model


class _EmptyMode(TorchDispatchMode):
    """The least that anything costs which sees each operation from Python."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def scope(peer: str | None) -> contextlib.AbstractContextManager:
    return _EmptyMode() if peer == "empty mode" else contextlib.nullcontext()
