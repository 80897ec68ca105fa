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
    is_keras = hasattr(model, "trainable_weights")
    if peer == "tuned":
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(max(p.dim() for p in model.parameters()))
        return model.to(memory_format=layout) if layout and not is_keras else model  # Keras has it already.
    if peer == "checkpoint" and is_keras:
        return _CheckpointedKeras(model, blocks)
    if peer == "checkpoint":
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if peer == "compile":
        torch._functorch.config.activation_memory_budget = 0.3
        model.compile()
    return model


class _CheckpointedKeras(nn.Module):
    """A Keras layer has to be run again through its `__call__`, which sets up the context of the call."""

    def __init__(self, sequential: nn.Module, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.sequential, self.blocks = sequential, blocks

    def forward(self, x: torch.Tensor, training: bool) -> torch.Tensor:
        for layer in self.sequential.layers:
            x = checkpoint(layer, x, training=training, use_reentrant=False) if layer in self.blocks else layer(x)
        return x


class _EmptyMode(TorchDispatchMode):
    """The least that anything costs which sees each operation from Python."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def scope(peer: str | None) -> contextlib.AbstractContextManager:
    return _EmptyMode() if peer == "empty mode" else contextlib.nullcontext()
