"""Refusing a change to the model where only one of several processes would make it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.runtime import private


@contextmanager
def unchanged(model: nn.Module, who: str) -> Iterator[None]:
    """Raise if the block changes a parameter, whether it is trained, or a layer's mode."""
    before = _settings(model)
    with _Writes() as writes:
        yield
    if before != _settings(model) or not writes.storages.isdisjoint(map(_storage, model.parameters())):
        raise ValueError(
            f"{who} has changed the model, and of several processes only the first one calls it. "
            "Make the change in the job's `step` or `optimizer`, or between two calls of `fit`."
        )


class _Writes(private.Mode):
    """The mode that notes which storages are written. A version counter would miss a write through `data`."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        written = Call(describe(func), args, kwargs or {}).written()
        self.storages.update(_storage(each) for each in written if private.has_plain_storage(each))
        return func(*args, **kwargs or {})


def _settings(model: nn.Module) -> list[Any]:
    parameters = [(_storage(each), each.requires_grad) for each in model.parameters()]
    return [*parameters, *(each.training for each in model.modules())]


def _storage(tensor: Tensor) -> int:
    return private.storage_id(tensor.untyped_storage())
