"""Choosing the batch size from the limit, by what the first batch takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from outsize.memory import room
from outsize.memory.budget import Budget
from outsize.memory.sizes import GIB, MIB
from outsize.serving import batch_trees

# A forward pass holds about this many tensors as large as its largest.
_LIVE_TENSORS = 8
# Larger activations gain nothing, and on a CPU they fall out of the cache.
_USEFUL_BYTES = {"cpu": 16 * MIB}
_MOST_SAMPLES = 4096


class _Largest(TorchFunctionMode):
    """The mode that notes the largest activation."""

    nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dim() and not result.is_sparse and not result.is_nested:
            is_of_weights = any(getattr(each, "requires_grad", False) for each in args[:1])
            self.nbytes = max(self.nbytes, 0 if is_of_weights else result.nbytes)
        return result


class Sizer:
    """Gives the stated batch size, or else one that follows from the first batch that it runs.

    Attributes:
        ratio: Of the largest activation to the input, once it is known.
    """

    def __init__(self, scope: Budget, stated: int | None) -> None:
        self._scope, self._stated, self._room_bytes = scope, stated, 0
        self.ratio: float | None = None

    def size_for(self, inputs: Any) -> int:
        return self.size_for_bytes(_nbytes(inputs) // batch_trees.row_count(inputs))

    def size_for_bytes(self, sample_bytes: int) -> int:
        if self._stated:
            return self._stated
        nbytes = max(1, sample_bytes)
        if self.ratio is None:
            return 2 if nbytes < MIB else 1  # Two if that is cheap, since many a model squeezes a batch of one.
        most_bytes = min(self._room_bytes // _LIVE_TENSORS, _USEFUL_BYTES.get(self._scope.device.type, GIB))
        return int(max(1, min(_MOST_SAMPLES, most_bytes // (self.ratio * nbytes))))

    def run(self, forward: Callable[[Any], Any], inputs: Any) -> Any:
        if self._stated or self.ratio is not None:
            return forward(inputs)
        with _Largest() as largest:
            outputs = forward(inputs)
        self.ratio = max(1, max(largest.nbytes, _nbytes(outputs)) / max(1, _nbytes(inputs)))
        scope = self._scope
        self._room_bytes = room.room_bytes() if scope.device.type == "cpu" else scope.limit_bytes - scope.held_bytes()
        return outputs


def _nbytes(tree: Any) -> int:
    return sum(each.nbytes for each in batch_trees.tensors_of(tree))
