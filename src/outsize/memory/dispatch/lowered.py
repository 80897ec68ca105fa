"""Running a call as the operations that its lowering makes."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.runtime import private


class NeedsLowering(Exception):
    """A call has no plan, and is too large to run whole. Nothing has been written yet."""


def run_lowered(call: Call, expected: Forecast, nbytes: int) -> Any:
    """With the mode active. Raises `CannotTile` if the lowering declines."""
    assert call.op.lowering
    with private.with_lazy_conjugates():
        results = call.op.lowering(call, nbytes)
        if call.op.has_python_kernel or call.op.written:
            return results
        if isinstance(results, Tensor):
            return _as_kernel_gives(results, expected.results, call)
        if not isinstance(results, tuple | list):
            return results
        metas = expected.results or [None] * len(results)
        given = [_as_kernel_gives(each, meta, call) for each, meta in zip(results, metas, strict=True)]
        return given if isinstance(results, list) else tuple(given)


def _as_kernel_gives(result: Any, meta: Any, call: Call) -> Any:
    """On a storage of its own, with the kernel's strides."""
    if not tensors_in(result):
        return result
    storage = result.untyped_storage()
    like = meta if isinstance(meta, Tensor) and meta.shape == result.shape else result
    is_own = not result.storage_offset() and not any(storage is each.untyped_storage() for each in call.tensors)
    strides = zip(result.shape, result.stride(), like.stride(), strict=True)
    if is_own and all(size == 1 or got == want for size, got, want in strides) and not result.is_conj():
        return result
    return torch.empty_like(like, device=result.device, dtype=result.dtype).copy_(result)
