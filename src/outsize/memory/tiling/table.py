"""Which rule tiles which operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import first_byte, may_overlap
from outsize.memory.tiling import (
    attention,
    convolution,
    lines,
    lookups,
    losses,
    max_pooling,
    norms,
    pointwise,
    products,
    random_fills,
    rearranging,
    recurrent,
    reductions,
    resampling,
)
from outsize.memory.tiling.executor import Tiler

Rule = Callable[[Tiler, Call], Any]

UNINITIALISED = "empty empty_like empty_strided new_empty new_empty_strided".split()
_CONSTANT = "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full".split()
_FOREACH_REDUCTIONS = "_foreach_norm _foreach_max _foreach_powsum _foreach_mm".split()
_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy".split()
_RESAMPLING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
""".split()
# Pointwise, but without torch's tag. The in-place form of any pointwise operator is found by its name.
_UNTAGGED_POINTWISE = """
    copy fill zero masked_fill floor_divide polar complex _prelu_kernel _prelu_kernel_backward
    hardswish hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward
    leaky_relu softplus_backward mish_backward softshrink_backward native_dropout_backward
""".split()


def _with_backward(names: list[str]) -> list[str]:
    return names + [f"{name}_backward" for name in names]


_TABLE: dict[Rule, list[str]] = {
    convolution.forward: ["convolution"],
    convolution.backward: ["convolution_backward"],
    products.matrix_product: ["mm", "addmm", "bmm", "baddbmm"],
    attention.attention: _with_backward(["_scaled_dot_product_flash_attention_for_cpu"]),
    recurrent.forward: ["mkldnn_rnn_layer"],
    recurrent.backward: ["mkldnn_rnn_layer_backward"],
    lookups.embedding: ["embedding"],
    lookups.embedding_backward: ["embedding_dense_backward"],
    lookups.index_select: ["index_select"],
    norms.forward: ["native_batch_norm", "native_group_norm", "native_layer_norm"],
    norms.backward: ["native_batch_norm_backward", "native_group_norm_backward", "native_layer_norm_backward"],
    norms.library_forward: ["cudnn_batch_norm", "miopen_batch_norm"],
    norms.library_backward: ["cudnn_batch_norm_backward", "miopen_batch_norm_backward"],
    max_pooling.forward: ["max_pool2d_with_indices", "max_pool3d_with_indices"],
    max_pooling.backward: ["max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"],
    max_pooling.adaptive: _with_backward(["adaptive_max_pool2d", "adaptive_max_pool3d"]),
    resampling.resample: _with_backward(_RESAMPLING),
    rearranging.concatenate: ["cat", "stack"],
    rearranging.constant_pad: ["constant_pad_nd"],
    rearranging.slice_backward: ["slice_backward", "select_backward"],
    rearranging.flip: ["flip"],
    pointwise.copy: ["clone", "_to_copy"],
    pointwise.constant: _CONSTANT,
    pointwise.uninitialised: UNINITIALISED,
    random_fills.fill: ["uniform_", "normal_", "bernoulli_"],
    random_fills.factory: ["rand", "randn", "rand_like", "randn_like"],
    reductions.total: ["sum", "nansum", "mean", "count_nonzero"],
    reductions.fold: ["amax", "amin", "aminmax", "any", "all", "logsumexp"],
    reductions.extreme: ["max", "min", "argmax", "argmin"],
    reductions.product: ["prod"],
    reductions.variance: ["var", "std", "var_mean", "std_mean"],
    reductions.vector_norm: ["linalg_vector_norm"],
    lines.softmax: ["_softmax", "_log_softmax"],
    lines.softmax_backward: ["_softmax_backward_data", "_log_softmax_backward_data"],
    lines.by_lines: ["scatter", "scatter_", "scatter_add", "scatter_add_", "gather", "cumsum", "_safe_softmax"],
    losses.elementwise_loss: [*_LOSSES, "binary_cross_entropy_with_logits"],
    losses.elementwise_loss_backward: [f"{name}_backward" for name in _LOSSES],
    losses.nll_loss: ["nll_loss_forward", "nll_loss2d_forward"],
    losses.nll_loss_backward: ["nll_loss_backward", "nll_loss2d_backward"],
}
_RULES = {name: rule for rule, names in _TABLE.items() for name in names}


def rule_for(call: Call, expected: Forecast) -> Rule | None:
    rule = _rule_of(call.op)
    if not rule or expected.results is None or call.get("pin_memory") or call.unusual:
        return None
    if call.get("layout") not in (None, torch.strided):
        return None
    if any(tensor.is_conj() or tensor.is_neg() or tensor.is_quantized for tensor in call.tensors):
        return None
    if any(_is_unsafe_target(target, call) for target in call.written()):
        return None
    return rule


@functools.cache
def _rule_of(op: Operator) -> Rule | None:
    if op.func.namespace != "aten":
        return None
    if op.name in _RULES:
        has_out_argument = not set(op.written) <= {"self", "running_mean", "running_var"}
        return None if has_out_argument else _RULES[op.name]
    if op.takes_all_parameters:
        return None if op.name in _FOREACH_REDUCTIONS else pointwise.one_parameter
    name = op.name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    siblings = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_pointwise = torch.Tag.pointwise in op.func.tags or name in _UNTAGGED_POINTWISE
    is_pointwise |= name != op.name and any(torch.Tag.pointwise in sibling.tags for sibling in siblings)
    return pointwise.pointwise if is_pointwise and not op.is_random else None


def _is_unsafe_target(target: Tensor, call: Call) -> bool:
    """Whether one slab's writes could reach what another reads or writes."""
    if any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)):
        return True
    return any(may_overlap(tensor, target) and not _is_same_view(tensor, target) for tensor in call.tensors)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return (first_byte(a), a.dtype, a.shape, a.stride()) == (first_byte(b), b.dtype, b.shape, b.stride())


def is_repeatable(call: Call, expected: Forecast) -> bool:
    """Whether running the call again on equal inputs gives equal bits, and changes nothing else."""
    sums_in_any_order = "scatter" in call.op.name
    is_pure = not (
        call.op.is_random or call.op.takes_all_parameters or sums_in_any_order or call.op.name in UNINITIALISED
    )
    is_pure &= call.op.name != "mkldnn_rnn_layer"  # It takes another kernel when grad mode is off.
    return is_pure and bool(tensors_in(expected.results)) and rule_for(call, expected) is not None


def tensors_read(call: Call) -> list[Tensor]:
    """The arguments whose data the kernel touches. `zeros_like` and its kin take only a shape."""
    return [] if call.op.name in _CONSTANT or call.op.name in UNINITIALISED else call.tensors
