"""Running a model once, and putting back what that has changed in it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.runtime import private


@contextmanager
def leaving_no_trace(model: nn.Module, weights: list[Tensor]) -> Iterator[None]:
    """Its weights and buffers, and its modules' attributes, such as a counter or a recurrent state."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    containers = [
        (each, copy.copy(each)) for _, own in attributes for each in own.values() if type(each) in (dict, list)
    ]
    memories = [(each, each.data) for each in weights]
    with _CopyingBeforeWrites(weights) as writes:
        yield
    for own, before in attributes + containers:
        own.clear()
        own.update(before) if isinstance(own, dict) else own.extend(before)
    for tensor, memory in memories:
        tensor.data = memory
    for tensor, values in reversed(writes.before):
        tensor.detach().copy_(values)


class _CopyingBeforeWrites(private.Mode):
    """The mode that saves a tensor before it is first written."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.before: list[tuple[Tensor, Tensor]] = []
        self._unwritten = {
            private.storage_id(each.untyped_storage()): each.data for each in weights if private.is_ordinary(each)
        }

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not isinstance(func, private.HigherOrderOperator) and (op := describe(func)).written:
            for written in Call(op, args, kwargs or {}).written():
                if (weight := self._unwritten.pop(private.storage_id(written.untyped_storage()), None)) is not None:
                    self.before.append((weight, weight.clone()))
        return func(*args, **kwargs or {})
