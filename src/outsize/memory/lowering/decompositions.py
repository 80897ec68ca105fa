"""Operators that torch or their author has already written in other operators."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling.plan import CannotTile
from outsize.runtime import private


def torchs_own(call: Call, nbytes: int) -> Any:
    """From the table that torch's compilers use."""
    if (results := private.decomposition_of(call.op.func)(*call.args, **call.kwargs)) is NotImplemented:
        raise CannotTile
    return results


def resolved_view(call: Call, nbytes: int) -> Tensor:
    """The clone of a lazily conjugated view, which complex gradients are full of."""
    if not (source := call["self"]).is_conj() or source.is_neg():
        raise CannotTile
    return torch.conj_physical(source.conj())


def python_kernel(call: Call, nbytes: int) -> Any:
    """A custom operator's own function."""
    with call.autocasting():
        return private.run_kernel(call.op.func, call.args, call.kwargs)
