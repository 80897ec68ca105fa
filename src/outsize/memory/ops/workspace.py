"""The memory that kernels take besides their results, which meta kernels do not show."""

import math
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.runtime import private

# These read any strides as they are, and keep nothing on the side.
_LEAN = {
    *("copy_", "clone", "_to_copy", "cat", "stack", "fill_", "zero_", "constant_pad_nd", "flip"),
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "std", "linalg_vector_norm"),
    *("index", "index_select", "embedding", "gather", "scatter_", "uniform_", "normal_", "_local_scalar_dense"),
}
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# The bytes that an operator takes for each element of its first argument, beyond a contiguous copy of it.
_PER_ELEMENT = {"bernoulli_": 4, "sort": 16, "_unique2": 32, "unique_dim": 32, "median": 8, "kthvalue": 16}
_ONEDNN_CHANNEL_BLOCK = 16
RNN_VALUES_PER_UNIT = 20


def estimate(call: Call, results: Any) -> tuple[int, int]:
    """The bytes that the kernel is known to take, and those that it may take besides."""
    name, inputs, outputs = call.op.name, call.tensors, tensors_in(results)
    if name in ("convolution", "convolution_backward") and results is not None:
        known = _convolution(call, outputs)
        return known, known // 4
    if _is_lean(call):
        return 0 if name in ("copy_", "_to_copy") else _casts(call, outputs), 0
    if name.startswith("mkldnn_rnn_layer"):  # Its meta kernel leaves out the gates and states of every time step.
        return inputs[0].nbytes // inputs[0].shape[-1] * call["hidden_size"] * RNN_VALUES_PER_UNIT, 0
    if name in _MATRIX_PRODUCTS:
        matrices = inputs[-2:]
        return sum(m.nbytes for m in matrices if 1 not in m.stride()[-2:]), sum(t.nbytes for t in outputs) // 4
    if _takes_only_a_shape(name):
        return 0, 0
    copies, largest = _contiguous_copies(call), max(tensor.nbytes for tensor in inputs + outputs)
    return copies + _PER_ELEMENT.get(name, 0) * inputs[0].numel(), largest * (1 if results is not None else 4)


def estimate_on_gpu(call: Call, results: Any) -> tuple[int, int]:
    """A GPU converts types as it reads, and its allocator refuses in time what is not foreseen here."""
    name, tensors = call.op.name, call.tensors + tensors_in(results)
    if _is_lean(call) or name in _MATRIX_PRODUCTS or _takes_only_a_shape(name):
        return 0, 0
    # With less room, cuDNN falls back to a slower algorithm.
    return _contiguous_copies(call), sum(tensor.nbytes for tensor in tensors) if name.startswith("convolution") else 0


def _is_lean(call: Call) -> bool:
    op = call.op
    return op.name in _LEAN or op.takes_all_parameters or torch.Tag.pointwise in op.func.tags or not call.tensors


def _takes_only_a_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def _contiguous_copies(call: Call) -> int:
    return sum(tensor.nbytes for tensor in call.tensors if not _is_contiguous_in_some_format(tensor))


def _casts(call: Call, outputs: list[Tensor]) -> int:
    """On a CPU, operands of another type than the computation's are converted whole beforehand."""
    if not outputs:
        return 0
    if call.op.name in ("sum", "mean", "linalg_vector_norm"):
        source = call.tensors[0]
        wide = max(outputs[0].itemsize, 4 if call.op.name == "mean" else 0)
        return source.numel() * wide if source.dtype != outputs[0].dtype or wide > source.itemsize else 0
    if not outputs[0].dim() or torch.Tag.pointwise not in call.op.func.tags:
        return 0
    selects = call.op.name in ("where", "masked_fill", "masked_fill_")
    operands = [t for t in call.tensors + outputs if t.dim() and not (selects and t.dtype == torch.bool)]
    if not operands:
        return 0
    common = operands[0].dtype
    for tensor in operands:
        if tensor.dtype != common:
            common = max(common, tensor.dtype, key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    return sum(tensor.numel() * common.itemsize for tensor in operands if tensor.dtype != common)


def _is_contiguous_in_some_format(tensor: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=layout)


def _convolution(call: Call, outputs: list[Tensor]) -> int:
    input, weight = call["input"], call["weight"]
    output = call.get("grad_output", outputs[0] if outputs else input)
    settings = [call[name] for name in private.CONVOLUTION_SETTINGS]
    backward = call.op.name == "convolution_backward"
    copies = sum(t.nbytes for t in (input, output) if t.dim() == 3 or not _is_contiguous_in_some_format(t))
    copies += output.nbytes * (input.is_contiguous() != output.is_contiguous())
    if not private.convolution_backend(input, weight, *settings).name.startswith("Slow"):
        # oneDNN copies each tensor into blocks of channels, and each thread sums a weight gradient of its own.
        blocked = blocked_bytes(input) * (1 + backward) + blocked_bytes(output) * (1 + call["transposed"])
        return int(copies + blocked + weight.nbytes * (2 + backward * min(torch.get_num_threads(), 8)))
    # The fallback unfolds every window of the input into a column of one matrix, and backward does so twice.
    wide, narrow = (output, input) if call["transposed"] else (input, output)
    columns = narrow.shape[0] * wide.shape[1] * math.prod(weight.shape[2:]) * math.prod(narrow.shape[2:])
    per_group = (input.nbytes + output.nbytes) * (call["groups"] > 1)
    return int(copies + per_group + (1 + backward) * columns * input.itemsize // call["groups"])


def blocked_bytes(tensor: Tensor) -> int:
    channels = max(tensor.shape[1], 1)
    return tensor.nbytes // channels * (channels + -channels % _ONEDNN_CHANNEL_BLOCK)
