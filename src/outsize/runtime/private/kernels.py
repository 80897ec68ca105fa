"""The choice of convolution kernels, and those of oneDNN and cuDNN."""

from typing import Any

import torch
from torch import Tensor

from outsize.runtime.private.storages import missing_storage, set_on

_C: Any = torch._C


CUDNN_RNN = torch.ops.aten._cudnn_rnn.default, torch.ops.aten._cudnn_rnn_backward.default


CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def convolution_backend(input: Tensor, weight: Tensor, *settings: Any) -> Any:
    """The kernel that torch picks, given the values of `CONVOLUTION_SETTINGS`."""
    if input.dim() == 3 and not input.is_contiguous():  # Torch would make a contiguous copy, only to look at its shape.
        strides = input.shape[1] * input.shape[2], input.shape[2], 1
        input = set_on(input.new_empty(0), missing_storage(input.nbytes, input.device), 0, input.shape, strides)
    return _C._select_conv_backend(input, weight, None, *settings)


def convolution_format(input: Tensor, weight: Tensor, *settings: Any) -> torch.memory_format:
    """The layout that torch gives a convolution's results, which meta kernels do not know."""
    backend = convolution_backend(input, weight, *settings)
    if input.dim() == 3:  # Torch makes the input contiguous, and then runs it as 2D.
        input, weight = input.new_empty(1, 2, 1, 2), weight.unsqueeze(2)
    layout: torch.memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return layout


def onednn_takes(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def onednn_transposed_convolution(
    input: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    result: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(
        input, weight, None, padding, [0] * len(stride), stride, dilation, groups, "none", [], ""
    )
    return result
