"""What kind of tensor something is, and what lies inside it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._prims_common import suggest_memory_format

_C: Any = torch._C


def plain_tensors_in(tensor: Tensor) -> list[Tensor]:
    """Itself, or those that a subclass such as `DTensor` wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in plain_tensors_in(each)]
    return [tensor] if has_plain_storage(tensor := without_functorch(tensor)) else []


def longest_in(nested: Tensor) -> int:
    return int(nested._nested_tensor_size()[:, 0].max())


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is just a view of its storage: no wrapper, and no `__torch_dispatch__` of its own."""
    is_wrapper = has_own_dispatch(type(tensor)) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and has_plain_storage(tensor)


def without_functorch(tensor: Tensor) -> Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_plain_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor._is_zerotensor())


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The strided tensors inside a sparse or nested one."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested else []


def weak_reference(tensor: Tensor) -> tuple[int, Any]:
    """A key for the tensor, or its base, and an object with `expired()`. A `weakref` would upset `swap_tensors`."""
    owner = base_of(tensor)
    return owner._cdata, _C._WeakTensorRef(owner)


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return has_plain_storage(a) and has_plain_storage(b) and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """The layout that kernels take a tensor to have, and give to their results."""
    return suggest_memory_format(tensor)


def wrapper_tensor(kind: type[Tensor], view: Any, like: UntypedStorage) -> Any:
    """An instance of a subclass with no memory, as if it were a view of that `Geometry` on such a storage."""
    options: dict[str, Any] = {"dtype": view.dtype, "device": like.device, "storage_size": like.nbytes()}
    return Tensor._make_wrapper_subclass(kind, view.shape, view.strides, view.offset, **options)
