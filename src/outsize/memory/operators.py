"""The one table of what is known of operators, beyond their schemas and tags. `Operator` explains its columns."""

import functools
from dataclasses import replace
from typing import Any

import torch

from outsize.memory.ops import data_dependent, workspace
from outsize.memory.ops.calls import Operator, from_schema
from outsize.memory.ops.workspace import CONVOLUTION, LEAN, POINTWISE, PRODUCT, RECURRENT, REDUCTION, SELECTION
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
from outsize.runtime.private import OpOverload

_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"
_RESAMPLING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
"""
_RUNNING_STATISTICS = ("running_mean", "running_var")

TABLE: dict[str, dict[str, Any]] = {}


def add(names: str, **facts: Any) -> None:
    for name in names.split():
        assert name not in TABLE, name
        TABLE[name] = facts


def _backward(names: str) -> str:
    return "".join(f" {name}_backward" for name in names.split())


# Views that their schemas do not declare
add("is_pinned record_stream", is_view=True, asks_for_address=True)
add("_unsafe_view unsafe_split unsafe_split_with_sizes", is_view=True, makes_new_owner=True)
add("set_", makes_new_owner=True, asks_for_address=True)

# Making and copying
add(
    "empty empty_like empty_strided new_empty new_empty_strided",
    rule=pointwise.uninitialised,
    workspace=LEAN,
    reads_data=False,
    fills_results=False,
)
add(
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full",
    rule=pointwise.constant,
    workspace=LEAN,
    reads_data=False,
)
add("clone _to_copy", rule=pointwise.copy, workspace=LEAN)
add("copy_ fill_ zero_", rule=pointwise.pointwise, workspace=LEAN)
add("cat stack", rule=rearranging.concatenate, workspace=LEAN)
add("constant_pad_nd", rule=rearranging.constant_pad, workspace=LEAN)
add("flip", rule=rearranging.flip, workspace=LEAN)
add("slice_backward select_backward", rule=rearranging.slice_backward)
add("_local_scalar_dense randint_like", workspace=LEAN)

# Random numbers
add("uniform_ normal_", rule=random_fills.fill, workspace=LEAN)
add(
    "bernoulli_", rule=random_fills.fill, rule_out_of_place=random_fills.packed_mask, workspace=workspace.per_element(4)
)
add("native_dropout bernoulli", is_repeatable=True)
add("rand randn rand_like randn_like", rule=random_fills.factory, workspace=LEAN)

# Pointwise operators are found by torch's tag, which these lack, and their in-place forms by their names.
add(
    """copy fill zero floor_divide polar complex _prelu_kernel _prelu_kernel_backward
    hardswish hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward
    leaky_relu softplus_backward mish_backward softshrink_backward native_dropout_backward""",
    rule=pointwise.pointwise,
)
add("where masked_fill masked_fill_", rule=pointwise.pointwise, workspace=SELECTION)

# Products
add("convolution", rule=convolution.forward, workspace=CONVOLUTION, factors=convolution.factors)
add("convolution_backward", rule=convolution.backward, workspace=CONVOLUTION, factors=convolution.factors)
add("mm addmm bmm baddbmm", rule=products.matrix_product, workspace=PRODUCT, factors=products.factors)
add("_scaled_dot_product_flash_attention_for_cpu", rule=attention.attention)
add("_scaled_dot_product_flash_attention_for_cpu_backward", rule=attention.attention)
add(
    """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _fused_rms_norm
    tril triu repeat roll glu im2col pixel_shuffle pixel_unshuffle grid_sampler_2d grid_sampler_3d""",
    is_repeatable=True,
)
# It takes another kernel when grad mode is off.
add("mkldnn_rnn_layer", rule=recurrent.forward, workspace=RECURRENT, is_repeatable=False)
add("mkldnn_rnn_layer_backward", rule=recurrent.backward, workspace=RECURRENT)

# Norms. Batch norm changes its running statistics, though its schema does not say so.
add("native_batch_norm", rule=norms.forward, written=_RUNNING_STATISTICS)
add("cudnn_batch_norm miopen_batch_norm", rule=norms.library_forward, written=_RUNNING_STATISTICS)
add("batch_norm_update_stats", written=_RUNNING_STATISTICS)
add("native_group_norm native_layer_norm", rule=norms.forward)
add(_backward("native_batch_norm native_group_norm native_layer_norm"), rule=norms.backward)
add(_backward("cudnn_batch_norm miopen_batch_norm"), rule=norms.library_backward)

# Windows
add("max_pool2d_with_indices max_pool3d_with_indices", rule=max_pooling.forward, rule_packed=max_pooling.packed)
add(_backward("max_pool2d_with_indices max_pool3d_with_indices"), rule=max_pooling.backward)
add("adaptive_max_pool2d adaptive_max_pool3d", rule=max_pooling.adaptive)
add(_backward("adaptive_max_pool2d adaptive_max_pool3d"), rule=max_pooling.adaptive)
add(_RESAMPLING + _backward(_RESAMPLING), rule=resampling.resample)

# Reductions
add("sum mean", rule=reductions.total, workspace=REDUCTION)
add("nansum count_nonzero", rule=reductions.total)
add("amax amin", rule=reductions.fold, workspace=LEAN)
add("aminmax any all logsumexp", rule=reductions.fold)
add("max min argmax argmin", rule=reductions.extreme, workspace=LEAN)
add("prod", rule=reductions.product)
add("var std", rule=reductions.variance, workspace=LEAN)
add("var_mean std_mean", rule=reductions.variance)
add("linalg_vector_norm", rule=reductions.vector_norm, workspace=REDUCTION)
add("_foreach_norm _foreach_max _foreach_powsum _foreach_mm", rule=None)

# Along one dimension. A scatter's terms may come in any order.
add("_softmax _log_softmax", rule=lines.softmax)
add("_softmax_backward_data _log_softmax_backward_data", rule=lines.softmax_backward)
add("cumsum _safe_softmax", rule=lines.by_lines)
add("gather", rule=lines.by_lines, workspace=LEAN)
add("scatter_", rule=lines.by_lines, workspace=LEAN, is_repeatable=False)
add("scatter scatter_add scatter_add_", rule=lines.by_lines, is_repeatable=False)
add("sort kthvalue", workspace=workspace.per_element(16))
add("_unique2 unique_dim", workspace=workspace.per_element(32))
add("median", workspace=workspace.per_element(8))

# Losses
add(_LOSSES + " binary_cross_entropy_with_logits", rule=losses.elementwise_loss)
add(_backward(_LOSSES), rule=losses.elementwise_loss_backward)
add("nll_loss_forward nll_loss2d_forward", rule=losses.nll_loss)
add(_backward("nll_loss nll_loss2d"), rule=losses.nll_loss_backward)

# Indexing
add("embedding", rule=lookups.embedding, workspace=LEAN)
add("embedding_dense_backward", rule=lookups.embedding_backward)
add("index_select", rule=lookups.index_select, workspace=LEAN)
add("index", count_results=data_dependent.masked_index, workspace=LEAN, is_repeatable=True)
add("index_put index_put_ _index_put_impl_", count_results=data_dependent.masked_index)
add("nonzero", count_results=data_dependent.nonzero)
add("masked_select", count_results=data_dependent.masked_select)
add("bincount", count_results=data_dependent.bincount, may_be_any_size=True)
add("repeat_interleave", count_results=data_dependent.repeat_interleave, may_be_any_size=True)


@functools.cache
def describe(func: OpOverload) -> Operator:
    op = from_schema(func)
    if func.namespace != "aten":
        return replace(op, workspace=POINTWISE) if torch.Tag.pointwise in func.tags else op
    facts = _by_kind(op) | TABLE.get(op.name, {})
    if op.written:  # An overload that declares them, or that writes to `out=`, which only pointwise rules take.
        facts["written"] = op.written
        if not {*op.written} <= {"self", *_RUNNING_STATISTICS} and facts.get("rule") not in _TAKE_OUT:
            facts["rule"] = None
    if facts.get("rule") is pointwise.pointwise and op.written == ("self",):
        facts["rule_out_of_place"] = pointwise.out_of_place
    return replace(op, **facts)


_TAKE_OUT = (pointwise.pointwise, pointwise.one_parameter)


def _by_kind(op: Operator) -> dict[str, Any]:
    """What holds for all `foreach` operators, and for all pointwise ones."""
    if op.takes_all_parameters:
        return {"rule": pointwise.one_parameter, "workspace": LEAN, "is_repeatable": False}
    is_pointwise = torch.Tag.pointwise in op.func.tags
    facts: dict[str, Any] = {"workspace": POINTWISE} if is_pointwise else {}
    if op.name != (name := op.name.removesuffix("_")) and (packet := getattr(torch.ops.aten, name, None)):
        is_pointwise |= TABLE.get(name, {}).get("rule") is pointwise.pointwise
        is_pointwise |= any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    return facts | {"rule": pointwise.pointwise} if is_pointwise and not op.is_random else facts
