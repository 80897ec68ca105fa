"""The memory that kernels take besides their results, which meta kernels do not show."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.runtime import private

_ONEDNN_CHANNEL_BLOCK = 16
RNN_VALUES_PER_UNIT = 20
# By cuDNN's mode: RNN with ReLU, RNN with tanh, LSTM and GRU.
_CUDNN_GATES = (1, 1, 4, 4)

# Of a call and its results, the bytes that the kernel is known to take, and those that it may take besides.
Estimate = Callable[[Call, Any], tuple[int, int]]


def _nothing(call: Call, results: Any) -> tuple[int, int]:
    return 0, 0


class WorkspaceModel(NamedTuple):
    """What a kind of kernel takes. A GPU converts types as it reads, and refuses in time what is not foreseen."""

    on_cpu: Estimate
    on_gpu: Estimate = _nothing


def estimate(call: Call, results: Any, device: torch.device) -> tuple[int, int]:
    workspace: WorkspaceModel = (call.op.workspace or _USUAL) if call.tensors or call.unusual else LEAN
    return (workspace.on_cpu if device.type == "cpu" else workspace.on_gpu)(call, results)


def _contiguous_copies(call: Call, results: Any) -> tuple[int, int]:
    return sum(tensor.nbytes for tensor in call.tensors if not _is_contiguous_in_some_format(tensor)), 0


def per_element(nbytes: int) -> WorkspaceModel:
    """Contiguous copies of the arguments, and that much for each element of the first."""

    def on_cpu(call: Call, results: Any) -> tuple[int, int]:
        largest = max((each.nbytes for each in call.tensors + tensors_in(results)), default=0)
        known = _contiguous_copies(call, results)[0] + nbytes * sum(each.numel() for each in call.tensors[:1])
        return known, largest * (1 if results is not None else 4)

    return WorkspaceModel(on_cpu, _contiguous_copies)


def per_line_element(nbytes: int) -> WorkspaceModel:
    """That much for each element of the lines that its threads work on."""

    def on_cpu(call: Call, results: Any) -> tuple[int, int]:
        source = call["self"]
        length = source.size(call["dim"]) if source.dim() and results is not None else 1
        return nbytes * min(source.numel(), length * torch.get_num_threads()), 0

    return WorkspaceModel(on_cpu)


def _unknown(call: Call, results: Any) -> tuple[int, int]:
    given = sum(each.nbytes for each in call.tensors + call.hidden_tensors() + tensors_in(results))
    return _contiguous_copies(call, results)[0], given * (2 if results is not None else 5)


def _collective(call: Call, results: Any, copies: int = 1) -> tuple[int, int]:
    """Gloo gathers and scatters through a flat copy. A functional one also makes its result."""
    given, name = sum(each.nbytes for each in call.tensors), call.op.name
    is_functional = "functional" in name and not name.endswith(("_", "wait_tensor"))
    made = given * (call.get("group_size", 1) if "gather" in name else 1) * is_functional
    return made + copies * (given + made) * ("gather" in name or "scatter" in name), 0


def _attention_matrix(call: Call, results: Any) -> tuple[int, int]:
    """The scores and their softmax, beside the projections and the hidden layer."""
    source, hidden = call.args[0] if call.args else call.get("src", call.get("query")), call.get("ffn_weight_1")
    batch, length = source.size(0), private.longest_in(source) if source.is_nested else source.size(1)
    width = 2 * length * call.get("num_heads", call.get("num_head")) + 8 * call["embed_dim"]
    return batch * length * (width + (0 if hidden is None else len(hidden))) * source.itemsize, 0


def _product(call: Call, results: Any) -> tuple[int, int]:
    copies = sum(matrix.nbytes for matrix in call.tensors[-2:] if 1 not in matrix.stride()[-2:])
    return copies, sum(result.nbytes for result in tensors_in(results)) // 4


def _recurrent(call: Call, results: Any) -> tuple[int, int]:
    """Its meta kernel leaves out the gates and states of every time step."""
    return call.tensors[0].nbytes // call.tensors[0].shape[-1] * call["hidden_size"] * RNN_VALUES_PER_UNIT, 0


def _reduction_cast(call: Call, results: Any) -> tuple[int, int]:
    """An input of another type than the sum's is converted whole beforehand."""
    if results is None:
        return 0, 0
    source, result = call.tensors[0], tensors_in(results)[0]
    wide = max(result.itemsize, 4 if call.op.name == "mean" else 0)
    return source.numel() * wide if source.dtype != result.dtype or wide > source.itemsize else 0, 0


def _pointwise_casts(call: Call, results: Any, *, selects: bool = False) -> tuple[int, int]:
    """Operands of another type than the computation's are converted whole beforehand, except a mask that selects."""
    outputs = tensors_in(results)
    operands = [t for t in call.tensors + outputs if t.dim() and not (selects and t.dtype == torch.bool)]
    if not outputs or not outputs[0].dim() or not operands:
        return 0, 0
    common = max((tensor.dtype for tensor in operands), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    return sum(tensor.numel() * common.itemsize for tensor in operands if tensor.dtype != common), 0


def _is_contiguous_in_some_format(tensor: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=layout)


def _convolution_on_cpu(call: Call, results: Any) -> tuple[int, int]:
    if results is None:
        return _USUAL.on_cpu(call, results)
    known = _convolution(call, tensors_in(results))
    return known, max(known // 4, _unfolded_planes(call))


def _unfolded_planes(call: Call) -> int:
    """For the gradients of a wide 3D kernel, oneDNN may unfold a plane of windows for each sample under way."""
    input, weight = call["input"], call["weight"]
    if call.op.name != "convolution_backward" or input.dim() != 5 or max(weight.shape[2:]) <= 3:
        return 0
    narrow = input if call["transposed"] else call["grad_output"]
    windows = math.prod(narrow.shape[3:]) * min(len(input) * call["groups"], torch.get_num_threads())
    return int(math.prod(weight.shape[1:]) * windows * input.itemsize)


def _cudnn_recurrent(call: Call, results: Any) -> tuple[int, int]:
    """Its workspace, and in training the reserve, which forward makes and backward copies."""
    workspace, reserve = cudnn_rnn_bytes(call)
    workspace += sum(each.nbytes for each in call["weight"])
    return workspace + reserve * call["train"], 0


def cudnn_rnn_bytes(call: Call) -> tuple[int, int]:
    """An estimate of those two. The reserve has each layer's gates, states and outputs for every time step."""
    source, gates = call["input"], _CUDNN_GATES[call["mode"]]
    states = source.nbytes // max(1, source.shape[-1]) * call["hidden_size"] * (1 + call["bidirectional"])
    return states * (2 * gates + call["num_layers"]), states * (gates + 2) * call["num_layers"]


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


_USUAL = per_element(0)
# It reads any strides as they are, and keeps nothing on the side.
LEAN = WorkspaceModel(_nothing)
POINTWISE = WorkspaceModel(_pointwise_casts)
SELECTION = WorkspaceModel(lambda call, results: _pointwise_casts(call, results, selects=True))
REDUCTION = WorkspaceModel(_reduction_cast)
# Nobody has looked at its kernel, so it runs whole only with room for a few copies of its tensors.
UNKNOWN = WorkspaceModel(_unknown, _contiguous_copies)
ATTENTION_MATRIX = WorkspaceModel(_attention_matrix, _attention_matrix)
# It sums the queries' gradient in fp32.
GPU_ATTENTION_BACKWARD = WorkspaceModel(_nothing, lambda call, results: (4 * call["query"].numel(), 0))
COLLECTIVE = WorkspaceModel(_collective, lambda call, results: _collective(call, results, copies=0))
PRODUCT = WorkspaceModel(_product)
RECURRENT = WorkspaceModel(_recurrent, _contiguous_copies)
CONVOLUTION = WorkspaceModel(_convolution_on_cpu, _contiguous_copies)
CUDNN_RECURRENT = WorkspaceModel(_nothing, _cudnn_recurrent)
