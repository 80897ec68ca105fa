"""The fused kernels that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in evaluation.

They hold the whole attention matrix, which their results do not show.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile

_KEY_PADDING = 1


def encoder_layer(call: Call, nbytes: int) -> Tensor:
    def norm(x: Tensor, nth: int) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], call[f"norm_weight_{nth}"], call[f"norm_bias_{nth}"], call["eps"])

    def attend(x: Tensor) -> Tensor:
        return _attention(call, call["num_heads"], x, x, x)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = (F.gelu if call["use_gelu"] else F.relu)(F.linear(x, call["ffn_weight_1"], call["ffn_bias_1"]))
        return F.linear(hidden, call["ffn_weight_2"], call["ffn_bias_2"])

    def layer(x: Tensor) -> Tensor:
        for nth, block in enumerate([attend, feed_forward], 1):
            x = x + block(norm(x, nth)) if call["norm_first"] else norm(x + block(x), nth)
        return x

    return _by_sequence(layer, call["src"])


def multi_head_attention(call: Call, nbytes: int) -> tuple[Tensor, Tensor | None]:
    inputs = call["query"], call["key"], call["value"]
    if not inputs[0].is_nested:
        return _attention(call, call["num_head"], *inputs)
    if call["need_weights"]:
        raise CannotTile
    return _by_sequence(lambda *each: _attention(call, call["num_head"], *each)[0], *inputs), None


def _by_sequence(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not inputs[0].is_nested:
        return function(*inputs)
    sequences = zip(*(each.unbind() for each in inputs), strict=True)
    return torch.nested.as_nested_tensor([function(*(x[None] for x in each))[0] for each in sequences])


def _attention(call: Call, heads: int, *inputs: Tensor) -> tuple[Tensor, Any]:
    projections = zip(inputs, call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    query, key, value = (F.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    if (mask := call["mask"]) is not None:
        mask = mask[:, None, None] if call["mask_type"] == _KEY_PADDING and mask.dim() == 2 else mask
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())] == 0
    weights = None
    if call.get("need_weights"):
        scores = query / math.sqrt(query.shape[-1]) @ key.mT
        weights = (scores if mask is None else scores.where(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if call["average_attn_weights"] else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), call["proj_weight"], call["proj_bias"]), weights
