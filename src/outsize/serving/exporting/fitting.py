"""Keeping an export's checks inside the limit. The model runs in a budget, but no budget binds ONNX Runtime."""

from typing import Any

from torch import nn

from outsize.memory.budget import Budget
from outsize.memory.errors import BudgetError
from outsize.memory.sizes import format_size
from outsize.serving import batch_trees
from outsize.serving.calling import call
from outsize.serving.exporting import shapes

# ONNX Runtime's arena grows by doubling, and it keeps copies of activations in layouts of its own.
_RUNTIME_OVER_TORCH = 4
_SMALLEST_SIDE = 8


def runtime_peak_bytes(model: nn.Module, inputs: Any, scope: Budget) -> int:
    """A high guess at what the process would hold if ONNX Runtime ran the model on these inputs."""
    probe = scope.options._replace(limit=scope.limit_bytes).budget()
    held = probe.held_bytes()
    with probe:
        call(model, inputs)
    report = probe.report()
    return held + _RUNTIME_OVER_TORCH * (max(0, report.peak_bytes - held) + report.spilled_bytes)


def shrunk(model: nn.Module, example: Any, dims: list[int], scope: Budget) -> Any:
    """With its free sizes halved until there is room to check it at twice those sizes, or the model takes no less."""
    inner = [dim for dim in dims if dim]
    while True:
        shape, peak = batch_trees.tensors_of(example)[0].shape, runtime_peak_bytes(model, example, scope)
        held = scope.held_bytes()
        sizes = {dim: shape[dim] // 2 for dim in inner if shape[dim] >= 2 * _SMALLEST_SIDE}
        sizes |= {0: 2} if 0 in dims and shape[0] > 2 else {}
        if not sizes or held + 2 ** len(inner) * (peak - held) <= scope.limit_bytes:
            return example
        try:
            with scope:
                call(model, smaller := shapes.resized(example, sizes))
        except Exception:
            return example
        example = smaller


def require_room_for_the_runtime(model: nn.Module, example: Any, scope: Budget) -> None:
    if (peak := runtime_peak_bytes(model, example, scope)) > scope.limit_bytes:
        shape = list(batch_trees.tensors_of(example)[0].shape)
        raise BudgetError(
            f"Checking an input of {shape} in ONNX Runtime may take {format_size(peak)}, which no budget can lower.",
            peak + 1,
            alternatives=", give a smaller example, or export to .pt2",
        )
