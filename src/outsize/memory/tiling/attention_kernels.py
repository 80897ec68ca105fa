"""The fused attention kernels behind one face: the CPU's, and on a GPU flash, memory-efficient and cuDNN's.

They differ in their arguments' names, in the shape of the softmax's normalisers, and in the layouts that they take.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from outsize.memory.ops.calls import Call, Operator, from_schema
from outsize.memory.tiers import cuda
from outsize.memory.tiling.plan import CannotTile

_NAMES = {"attn_mask": "attn_bias", "grad_out": "grad_out_"}
_MASK_ALIGNMENT, _NORMALISER_ALIGNMENT, _WARP = 16, 32, 32
_TRIAL_LENGTH = 16


def argument(call: Call, name: str) -> Any:
    return call.get(_own_name(call.op, name))


def normalisers(given: Tensor, queries: int) -> Tensor:
    """One for each query, out of what a kernel gives."""
    return (given[..., 0] if given.dim() == 4 else given)[..., :queries]


def forward(call: Call, **pieces: Any) -> tuple[Tensor, Tensor]:
    if _has_a_lone_key(call, pieces):
        out, doubled = forward(call, **_with_the_key_twice(pieces))
        return out, doubled - math.log(2)
    asked = {"compute_log_sumexp": True} if "compute_log_sumexp" in call.op.positions else {}
    out, given, *_ = _run(call, pieces | asked)
    return out, normalisers(given, out.shape[2])


def backward(call: Call, shift: int, **pieces: Any) -> tuple[Tensor, ...]:
    """`shift` is how far dropout's offset has to move."""
    if _has_a_lone_key(call, pieces):
        doubled = _with_the_key_twice(pieces) | {"logsumexp": pieces["logsumexp"] + math.log(2)}
        by_query, *by_halves = backward(call, shift, **doubled)
        return by_query, *(each.sum(2, keepdim=True) for each in by_halves)
    if not call["query"].is_cpu:
        own, queries = pieces["logsumexp"], pieces["query"].shape[2]
        if _is_efficient(call.op):
            own = F.pad(own, [0, -queries % _NORMALISER_ALIGNMENT], value=math.inf)
        pieces["logsumexp"] = (own[..., None] if call["logsumexp"].dim() == 4 else own).contiguous()
    if "max_q" in call.op.positions:
        pieces |= {"max_q": pieces["query"].shape[2], "max_k": pieces["key"].shape[2]}
    if shift and call["philox_seed"].dim():  # Flash attention keeps the offset beside the seed.
        pieces["philox_seed"] = state = call["philox_seed"].clone()
        state.view(torch.int64)[1:] += shift
    elif shift:
        pieces["philox_offset"] = call["philox_offset"] + shift
    return tuple(_run(call, pieces))


def other_results(call: Call, metas: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a forward kernel gives after the first two, such as dropout's seed and offset, from a miniature."""
    if not metas:
        return ()
    generator = cuda.default_generator(call["query"].device)
    start, changes = generator.get_offset(), dict.fromkeys({"attn_bias"} & call.op.positions.keys())
    small = {name: call[name].new_zeros(1, 1, _TRIAL_LENGTH, call[name].shape[3]) for name in ("query", "key", "value")}
    try:
        real = call.run(**small, **changes)[2:]
    finally:
        generator.set_offset(start)
    return tuple(meta if isinstance(meta, int) else each for each, meta in zip(real, metas, strict=True))


def offsets_of_a_head(call: Call) -> int:
    """Dropout's Philox offset moves by this much from one head to the next, and on through the batch."""
    query, name = call["query"], call.op.name.removesuffix("_backward")
    if query.is_cpu or "cudnn" in name:  # cuDNN does not say how it draws.
        raise CannotTile
    op = from_schema(getattr(torch.ops.aten, name).default)
    offsets = _offsets(op, query.shape[2], call["key"].shape[2])
    if offsets % 4 or not _draws_head_by_head(op, query.dtype, query.device):
        raise CannotTile
    return offsets


def _offsets(op: Operator, queries: int, keys: int) -> int:
    return queries * keys if _is_efficient(op) else _WARP


@functools.cache
def _draws_head_by_head(op: Operator, dtype: torch.dtype, device: torch.device) -> bool:
    """Tried on the card itself. With equal scores and an identity for values, the result is the mask."""
    generator = cuda.default_generator(device)
    start, each = generator.get_offset(), _offsets(op, _TRIAL_LENGTH, _TRIAL_LENGTH)

    def mask(size: int, offset: int) -> Tensor:
        generator.set_offset(offset)
        value = torch.eye(_TRIAL_LENGTH, dtype=dtype, device=device).repeat(size, size, 1, 1)
        needed = [None, True] if _is_efficient(op) else []
        return op.func(value * 0, value * 0, value, *needed, dropout_p=0.5)[0][-1, -1] != 0

    try:
        whole, taken = mask(2, start), generator.get_offset() - start
        return taken == 4 * each and whole.equal(mask(1, start + 3 * each))
    finally:
        generator.set_offset(start)


def _has_a_lone_key(call: Call, pieces: dict[str, Any]) -> bool:
    """cuDNN does not take one, and a block may end up with one. Two copies, each of half its weight, do as well."""
    return "cudnn" in call.op.name and pieces["key"].shape[2] == 1


def _with_the_key_twice(pieces: dict[str, Any]) -> dict[str, Any]:
    return pieces | {name: pieces[name].expand(-1, -1, 2, -1) for name in ("key", "value")} | {"is_causal": False}


def _is_efficient(op: Operator) -> bool:
    return "efficient" in op.name


def _own_name(op: Operator, name: str) -> str:
    return name if name in op.positions else _NAMES.get(name, name)


def _run(call: Call, pieces: dict[str, Any]) -> Any:
    if not call["query"].is_cpu:
        # Backward takes the output's strides for granted.
        for name in pieces.keys() & {"query", "key", "value", "out", "grad_out"}:
            pieces[name] = pieces[name].transpose(1, 2).contiguous().transpose(1, 2)
        if (mask := pieces.pop("attn_mask", None)) is not None:
            shape = *pieces["query"].shape[:3], (keys := pieces["key"].shape[2])
            aligned = mask.new_empty(*mask.shape[:3], keys + -keys % _MASK_ALIGNMENT)
            pieces["attn_mask"] = aligned[..., :keys].copy_(mask).expand(shape)
    return call.run(**{_own_name(call.op, name): each for name, each in pieces.items()})
