"""Hearing of the calls that make, hand out or free a storage's memory, which no dispatch mode sees.

The wrappers stay once they are installed, since evicted storages outlive the budget.
"""

import functools
import sys
from collections.abc import Callable
from enum import Enum
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.ops.geometry import bytes_of
from outsize.runtime import private

# These ask for a storage's address only to tell which tensors share one, mostly before they save them.
_ONLY_COMPARE = frozenset({"accelerate", "huggingface_hub", "outsize", "safetensors", "torch", "transformers"})


class Use(Enum):
    """What is done with memory that is handed out."""

    ADDRESS = "address"  # Anything, through a raw pointer.
    ARRAY = "array"  # NumPy shares it.
    SAVING = "saving"  # It is only read.


class Loan(Protocol):
    """The time for which an address has to stay valid."""

    def expired(self) -> bool: ...


class _CallLoan:
    """A loan that ends with a call, or never."""

    has_returned = False

    def expired(self) -> bool:
        return self.has_returned


_FOR_GOOD = 0, _CallLoan()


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


def watch_loans(
    cares: Callable[[Tensor | UntypedStorage], bool], lend: Callable[[Tensor, Use, tuple[int, Loan]], None]
) -> None:
    """Call `lend(tensor, use, (key, loan))` before memory is handed out, as to Triton, CuPy, ctypes or a file."""

    def lending(
        method: Callable[..., Any], use: Use, loan_of: Callable[[Tensor], tuple[int, Loan]] = lambda _: _FOR_GOOD
    ) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if cares(tensor):
                with private.bare_kernels():
                    loan = loan_of(tensor)
                lend(tensor, use, loan)
            return method(tensor, *args, **kwargs)

        return wrapper

    def lend_storage(storage: UntypedStorage, use: Use, loan: tuple[int, Loan]) -> None:
        with private.bare_kernels():
            whole = bytes_of(storage)
        lend(whole, use, loan)

    def saving(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = _CallLoan()
            try:
                for each in args:
                    if isinstance(each, UntypedStorage) and cares(each):
                        lend_storage(each, Use.SAVING, (id(call), call))
                return method(*args, **kwargs)
            finally:
                call.has_returned = True

        return wrapper

    usual_address = UntypedStorage.data_ptr

    @functools.wraps(usual_address)
    def storage_address(storage: UntypedStorage) -> int:
        if cares(storage):
            if _calling_package(sys._getframe(1)) in _ONLY_COMPARE:
                return private.address_of(storage)
            lend_storage(storage, Use.ADDRESS, _FOR_GOOD)
        return usual_address(storage)

    exported: Any = vars(Tensor)["__cuda_array_interface__"]
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    importers = [each for each in modules if vars(each).get("to_dlpack") is vars(torch)["to_dlpack"]]
    to_capsule = lending(vars(torch)["to_dlpack"], Use.ADDRESS)
    wrapped: list[tuple[Any, str, Any]] = [
        (Tensor, "data_ptr", lending(Tensor.data_ptr, Use.ADDRESS, private.weak_reference)),
        (Tensor, "numpy", lending(Tensor.numpy, Use.ARRAY)),
        (Tensor, "__dlpack__", lending(Tensor.__dlpack__, Use.ADDRESS)),
        (Tensor, "__cuda_array_interface__", property(lending(exported.fget, Use.ADDRESS))),
        *((module, "to_dlpack", to_capsule) for module in importers),
        (UntypedStorage, "data_ptr", storage_address),
        *((owner, name, saving(getattr(owner, name))) for owner, name in private.STORAGE_WRITERS),
    ]
    if const_address := getattr(Tensor, "const_data_ptr", None):  # Torch 2.11 has none.
        wrapped.append((Tensor, "const_data_ptr", lending(const_address, Use.ADDRESS, private.weak_reference)))
    for owner, name, value in wrapped:
        setattr(owner, name, value)


def watch_reading(expose: Callable[..., None]) -> None:
    """Call `expose(storage, to_writes=...)` before a method reaches a storage's bytes, without lending them."""

    def reading(method: Callable[..., Any], to_writes: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if (storage := storage_of(owner)) is not None:
                expose(storage, to_writes=to_writes)
            for source in (each for each in args if isinstance(each, UntypedStorage)):
                expose(source, to_writes=False)
            return method(owner, *args, **kwargs)

        return wrapper

    methods = {(UntypedStorage, name): to_writes for name, to_writes in private.STORAGE_READERS.items()}
    of_tensors = {"tolist": False, "apply_": True, "map_": True, "map2_": True}
    for (kind, name), to_writes in (methods | {(Tensor, name): each for name, each in of_tensors.items()}).items():
        setattr(kind, name, reading(getattr(kind, name), to_writes))

    def converting(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        unseen = reading(method, False)
        return functools.wraps(method)(lambda tensor: (method if private.sees_operations() else unseen)(tensor))

    for name in ("__bool__", "__int__", "__index__", "__float__", "__complex__"):
        setattr(Tensor, name, converting(getattr(Tensor, name)))


def storage_of(owner: Tensor | UntypedStorage) -> UntypedStorage | None:
    """Also from inside a transform of `torch.func`."""
    if isinstance(owner, UntypedStorage):
        return owner
    with private.bare_kernels():
        tensor = private.without_functorch(owner)
        return tensor.untyped_storage() if private.is_ordinary(tensor) else None


def _calling_package(frame: FrameType) -> str:
    while frame.f_globals.get("__name__") == "torch.storage" and frame.f_back:  # `TypedStorage` only passes it on.
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]
