"""Hearing of the calls that make, hand out or free a storage's memory, which no dispatch mode sees.

The wrappers stay once they are installed, since evicted storages outlive the budget.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage


def watch_resizing(before: Callable[[UntypedStorage, int], None]) -> None:
    """Sharding libraries free a storage with `resize_(0)`, and fill it again later."""
    resize = UntypedStorage.resize_

    @functools.wraps(resize)
    def resize_(storage: UntypedStorage, size: int) -> Any:
        before(storage, size)
        return resize(storage, size)

    UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]


def watch_allocating(allocate: Callable[[int, torch.device], UntypedStorage | None]) -> None:
    """`deepcopy` and `torch.load` make bare storages. Where `allocate` gives `None`, torch makes it."""
    new = UntypedStorage.__new__

    def allocating(kind: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
        if kind is UntypedStorage and [type(each) for each in args] == [int] and kwargs.keys() <= {"device"}:
            storage = allocate(args[0], torch.device(kwargs.get("device") or "cpu"))
            if storage is not None:
                return storage
        return new(kind, *args, **kwargs)

    UntypedStorage.__new__ = staticmethod(allocating)  # type: ignore[method-assign,assignment]


def watch_loans(before: Callable[[Tensor, bool], None]) -> None:
    """Call `before(tensor, for_good)` when an address is asked for, as Triton, CuPy and ctypes do."""

    def wrap(method: Callable[..., Any], for_good: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def lending(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            before(tensor, for_good)
            return method(tensor, *args, **kwargs)

        return lending

    exported: Any = vars(Tensor)["__cuda_array_interface__"]
    wrapped = {
        "data_ptr": wrap(Tensor.data_ptr, False),
        "__dlpack__": wrap(Tensor.__dlpack__, True),
        "__cuda_array_interface__": property(wrap(exported.fget, True)),
    }
    for name, value in wrapped.items():
        setattr(Tensor, name, value)
