"""The one table of what is known of operators, beyond their schemas and tags. `Operator` explains its columns."""

import functools
import re
from dataclasses import replace
from typing import Any

import torch

from outsize.memory.lowering import bags, decompositions, fourier, indexing, sampling, sorting, transformer
from outsize.memory.lowering import lookups as large_lookups
from outsize.memory.ops import data_dependent, workspace
from outsize.memory.ops.calls import Operator, from_schema
from outsize.memory.ops.workspace import (
    ATTENTION_MATRIX,
    CONVOLUTION,
    CUDNN_RECURRENT,
    GPU_ATTENTION_BACKWARD,
    LEAN,
    POINTWISE,
    PRODUCT,
    RECURRENT,
    REDUCTION,
    SELECTION,
    UNKNOWN,
)
from outsize.memory.tiling import (
    attention,
    convolution,
    cudnn_recurrent,
    independent,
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
    softmax,
)
from outsize.runtime import private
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
_GPU_ATTENTION = " ".join(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn"))
_UPDATES = "scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce "
_MASKED: dict[str, Any] = {"rule": None, "count_results": data_dependent.masked_index}
_TWO_GRADIENTS = re.compile("prod$|prod_$|linalg_(?!vector_norm)|ctc_loss|masked_fill|index_fill|median")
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
add("clone", rule=pointwise.copy, lowering=decompositions.resolved_view, workspace=LEAN)
add("_to_copy", rule=pointwise.copy, workspace=LEAN)
add("copy_ fill_ zero_", rule=pointwise.pointwise, workspace=LEAN)
add("cat stack", rule=rearranging.concatenate, workspace=LEAN)
add("constant_pad_nd", rule=rearranging.constant_pad, workspace=LEAN)
add("flip", rule=rearranging.flip, workspace=LEAN)
add("roll", rule=rearranging.roll, lowering=decompositions.torchs_own, workspace=workspace.per_element(8))
add("tril triu tril_ triu_", rule=rearranging.triangle)
add("arange", rule=pointwise.arange)
add("slice_backward select_backward", rule=rearranging.slice_backward)
add("resize_", workspace=LEAN)
add("_local_scalar_dense equal", rule=None, workspace=LEAN)

# Random numbers
add("uniform_ normal_ random_ exponential_ cauchy_ log_normal_ geometric_", rule=random_fills.draw, workspace=LEAN)
add(
    "bernoulli_", rule=random_fills.draw, rule_out_of_place=random_fills.packed_mask, workspace=workspace.per_element(4)
)
add("native_dropout bernoulli", rule=random_fills.draw, is_repeatable=True)
add("normal poisson binomial _standard_gamma", rule=random_fills.draw)
add("rand randn randint rand_like randn_like randint_like", rule=random_fills.draw, workspace=LEAN, reads_data=False)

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
add("_scaled_dot_product_flash_attention_for_cpu", rule=attention.forward)
add("_scaled_dot_product_flash_attention_for_cpu_backward", rule=attention.backward)
add(_GPU_ATTENTION, rule=attention.forward, is_repeatable=True)
add(_backward(_GPU_ATTENTION), rule=attention.backward, workspace=GPU_ATTENTION_BACKWARD)
add("repeat glu im2col pixel_shuffle pixel_unshuffle", is_repeatable=True)
add("_transformer_encoder_layer_fwd", rule=None, lowering=transformer.encoder_layer, workspace=ATTENTION_MATRIX)
add("_native_multi_head_attention", rule=None, lowering=transformer.multi_head_attention, workspace=ATTENTION_MATRIX)
# It takes another kernel when grad mode is off.
add("mkldnn_rnn_layer", rule=recurrent.forward, workspace=RECURRENT, is_repeatable=False)
add("mkldnn_rnn_layer_backward", rule=recurrent.backward, workspace=RECURRENT)
add(
    "_cudnn_rnn",
    rule=cudnn_recurrent.forward,
    workspace=CUDNN_RECURRENT,
    is_repeatable=False,
    written=("dropout_state",),
)
add(
    "_cudnn_rnn_backward",
    rule=cudnn_recurrent.backward,
    kernel=cudnn_recurrent.backward_kernel,
    meta=cudnn_recurrent.backward_results,
    workspace=CUDNN_RECURRENT,
)

# Norms. Batch norm changes its running statistics, though its schema does not say so.
add("native_batch_norm", rule=norms.forward, written=_RUNNING_STATISTICS)
add("cudnn_batch_norm miopen_batch_norm", rule=norms.library_forward, written=_RUNNING_STATISTICS)
add("batch_norm_update_stats", written=_RUNNING_STATISTICS)
add("native_group_norm native_layer_norm", rule=norms.forward)
add(_backward("native_batch_norm native_group_norm native_layer_norm"), rule=norms.backward)
add("_fused_rms_norm", rule=norms.rms_forward)
add("_fused_rms_norm_backward", rule=norms.rms_backward)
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

add("grid_sampler_2d grid_sampler_3d", lowering=sampling.forward, workspace=LEAN, is_repeatable=True)
add(_backward("grid_sampler_2d grid_sampler_3d"), lowering=sampling.backward, workspace=LEAN)

# Along one dimension
add("_softmax _log_softmax", rule=softmax.forward)
add("_softmax_backward_data _log_softmax_backward_data", rule=softmax.backward)
add("_safe_softmax", rule=independent.by_lines)
add("cumsum cumprod cumsum_ cumprod_ _logcumsumexp logcumsumexp", lowering=sorting.scan)
add("sort", lowering=sorting.sort, workspace=workspace.per_element(16))
add("topk", lowering=sorting.topk, workspace=workspace.per_line_element(16))
add("kthvalue median nanmedian", lowering=sorting.order_statistic, workspace=workspace.per_element(16))
add("_unique _unique2 unique_consecutive", lowering=sorting.unique, workspace=workspace.per_element(48))
add("unique_dim", workspace=workspace.per_element(48))
add("_fft_c2c _fft_r2c _fft_c2r", lowering=fourier.by_dimension, workspace=workspace.per_element(8))
add(
    "renorm renorm_", rule=None, lowering=decompositions.torchs_own
)  # Its `dim` is the one that it does not work along.

# Losses
add(_LOSSES + " binary_cross_entropy_with_logits", rule=losses.elementwise_loss)
add(_backward(_LOSSES), rule=losses.elementwise_loss_backward)
add("nll_loss_forward nll_loss2d_forward", rule=losses.nll_loss)
add(_backward("nll_loss nll_loss2d"), rule=losses.nll_loss_backward)

# Indexing
add("embedding", rule=lookups.embedding, lowering=large_lookups.select, tables=("weight",), workspace=LEAN)
add("index_select gather", rule=lookups.select, lowering=large_lookups.select, tables=("self",), workspace=LEAN)
add("embedding_dense_backward", rule=lookups.embedding_backward, lowering=large_lookups.embedding_backward)
# Their terms may come in any order.
add(_UPDATES + _UPDATES.replace(" ", "_ "), rule=lookups.update, lowering=large_lookups.update, is_repeatable=False)
add("index _unsafe_index", **_MASKED, lowering=indexing.index, workspace=LEAN, is_repeatable=True)
add("index_put index_put_ _index_put_impl_ _unsafe_index_put", **_MASKED, lowering=indexing.index_put)
add("nonzero", count_results=data_dependent.nonzero, lowering=indexing.nonzero, workspace=LEAN)
add("masked_select", count_results=data_dependent.masked_select, lowering=indexing.masked_select, workspace=LEAN)
add("masked_scatter masked_scatter_", rule=None, lowering=indexing.masked_scatter)
add("max_unpool2d max_unpool3d", rule=None, lowering=indexing.unpool)
add("_embedding_bag _embedding_bag_forward_only", rule=None, lowering=bags.forward)
add("_embedding_bag_backward", rule=None, lowering=bags.backward)
add("_embedding_bag_per_sample_weights_backward", rule=None, lowering=bags.weights_backward)
add("bincount", count_results=data_dependent.bincount, may_be_any_size=True)
add(
    "repeat_interleave",
    count_results=data_dependent.repeat_interleave,
    lowering=indexing.repeat_interleave,
    may_be_any_size=True,
)


@functools.cache
def describe(func: OpOverload) -> Operator:
    op = from_schema(func)
    facts = _by_kind(op) | (TABLE.get(op.name, {}) if func.namespace == "aten" else {})
    if "rule" not in facts and not op.is_collective:
        facts = _general(op) | facts
    if op.is_collective:
        facts["workspace"] = workspace.COLLECTIVE
    if op.written:  # An overload that declares them, or that writes to `out=`, which only pointwise rules take.
        facts["written"] = op.written
        if not {*op.written} <= {"self", *_RUNNING_STATISTICS} and func.namespace == "aten":
            facts |= {"rule": facts.get("rule") if facts.get("rule") in _TAKE_OUT else None, "lowering": None}
    if facts.get("rule") is pointwise.pointwise and op.written == ("self",) and func.namespace == "aten":
        facts["rule_out_of_place"] = pointwise.out_of_place
    return replace(op, **facts, differs_under_a_mode=op.is_collective or bool(_TWO_GRADIENTS.search(op.name)))


def _general(op: Operator) -> dict[str, Any]:
    """For an operator that has no rule of its own."""
    facts: dict[str, Any] = {"workspace": UNKNOWN, "is_repeatable": False}
    if op.is_random or op.needs_storage:
        return facts
    if op.func.namespace != "aten" and private.has_python_kernel(op.func):
        facts |= {"lowering": decompositions.python_kernel, "has_python_kernel": True, "may_be_any_size": True}
    elif private.decomposition_of(op.func):
        facts["lowering"] = decompositions.torchs_own
    return facts | {"rule": independent.derived}


_TAKE_OUT = (pointwise.pointwise, pointwise.one_parameter)


def _by_kind(op: Operator) -> dict[str, Any]:
    """What holds for all `foreach` operators, and for all pointwise ones."""
    if op.takes_all_parameters:
        return {"rule": pointwise.one_parameter, "workspace": LEAN, "is_repeatable": False}
    is_pointwise = torch.Tag.pointwise in op.func.tags and (op.func.namespace == "aten" or not op.written)
    facts: dict[str, Any] = {"workspace": POINTWISE} if is_pointwise else {}
    if op.name != (name := op.name.removesuffix("_")) and (packet := getattr(torch.ops.aten, name, None)):
        is_pointwise |= TABLE.get(name, {}).get("rule") is pointwise.pointwise
        is_pointwise |= any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    return facts | {"rule": pointwise.pointwise} if is_pointwise and not op.is_random else facts
