"""A model of a GPU, from its maker's figures. A kernel is bound by its arithmetic or by its memory traffic."""

import math
import re
from typing import Any, NamedTuple

import torch

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.sizes import GIB

# The shares of the peaks that good kernels reach. Lower ones would flatter every ratio to plain PyTorch.
_OF_THE_ARITHMETIC, _OF_THE_BANDWIDTH = 0.7, 0.85
# The host's time to launch a kernel or a copy, the device's to run the shortest kernel, and the bus's latency.
LAUNCH_SECONDS, _SHORTEST_KERNEL_SECONDS, _LATENCY_SECONDS = 5e-6, 2e-6, 5e-6


class Card(NamedTuple):
    """One kind of GPU.

    Attributes:
        tflops: The dense peaks in fp32, in TF32, which convolutions take by default, and in half precision.
        bandwidth: Of its memory, in GB/s.
        bus: What pinned copies reach in each direction, in GB/s.
    """

    name: str
    memory_bytes: int
    tflops: tuple[float, float, float]
    bandwidth: float
    bus: float

    def kernel_seconds(self, call: Call, results: Any) -> float:
        """For a kernel that reads each argument once and writes each result once."""
        if not call.op.fills_results:
            return 0.0
        written = call.written() or tensors_in(results)
        read = [] if call.op.name in ("copy_", "fill_", "zero_") else call.read()
        nbytes = sum(map(_distinct_bytes, [*read, *written])) + sum(map(_distinct_bytes, call.tensors[1:] * (not read)))
        is_half = bool(call.tensors) and call.tensors[0].itemsize < 4
        takes_tf32 = "conv" in call.op.name or "rnn" in call.op.name
        arithmetic = _flops(call, results) / (self.tflops[2 if is_half else takes_tf32] * 1e12 * _OF_THE_ARITHMETIC)
        return max(arithmetic, nbytes / (self.bandwidth * 1e9 * _OF_THE_BANDWIDTH), _SHORTEST_KERNEL_SECONDS)

    def copy_seconds(self, nbytes: int) -> float:
        return _LATENCY_SECONDS + nbytes / (self.bus * 1e9)


CARDS = {
    card.name: card
    for card in [
        Card("RTX3060", 12 * GIB, (12.7, 12.7, 25.5), 360, 24),
        Card("RTX4060", 8 * GIB, (15.1, 15.1, 30.2), 272, 12),
        Card("RTX4090", 24 * GIB, (82.6, 82.6, 165), 1008, 24),
        Card("T4", 15 * GIB, (8.1, 8.1, 65), 320, 12),
        Card("A100", 80 * GIB, (19.5, 156, 312), 2039, 24),
        Card("H100", 80 * GIB, (67, 495, 989), 3350, 50),
    ]
}


def card_named(name: object) -> Card | None:
    """Whatever the case and the spaces."""
    return CARDS.get(re.sub(r"[\s_-]", "", name).upper()) if isinstance(name, str) else None


def _distinct_bytes(tensor: torch.Tensor) -> int:
    return tensor.itemsize * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _flops(call: Call, results: Any) -> float:
    name, is_backward = call.op.name, call.op.name.endswith("_backward")
    if name.startswith("_scaled_dot_product"):
        return float(
            call["query"].numel() * call["key"].shape[2] * (10 if is_backward else 4) / (1 + call["is_causal"])
        )
    if name.startswith(("_cudnn_rnn", "mkldnn_rnn_layer")):
        weights = call.get("weight") or [each for key, each in call.named_tensors().items() if "weight" in key]
        return float(math.prod(call["input"].shape[:-1]) * sum(map(torch.numel, weights)) * (4 if is_backward else 2))
    if name == "convolution_backward":
        narrow = call["input" if call["transposed"] else "grad_output"]
        return 2.0 * narrow.numel() * math.prod(call["weight"].shape[1:]) * sum(call["output_mask"][:2])
    if name == "convolution":
        narrow = call["input"] if call["transposed"] else results
        return 2.0 * narrow.numel() * math.prod(call["weight"].shape[1:])
    if name.removesuffix("_") in ("mm", "addmm", "bmm", "baddbmm"):
        second = call["mat2" if "mat2" in call.op.positions else "batch2"]
        return 2.0 * second.shape[-2] * results.numel()
    return 0.0
