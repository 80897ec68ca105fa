"""Every private API of torch that outsize uses. Check this module first when torch has a new release."""

import ctypes
import functools
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = ["OpOverload", "TorchDispatchMode"]

_C: Any = torch._C


def load_lazy_modules() -> None:
    """Import what the first operation under a mode would, so that it counts before the limit is set."""
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def is_active(mode: type[TorchDispatchMode]) -> bool:
    """Whether this thread's operations already pass through such a mode."""
    return any(isinstance(active, mode) for active in _get_current_dispatch_mode_stack())


@contextmanager
def bare_kernels() -> Iterator[None]:
    """Run operations as they are, with no mode, subclass, autograd or autocast in the way."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
        _C._DisableFuncTorch(),
    ):
        yield


# Operators


def schema(func: OpOverload) -> Any:
    return func._schema


def is_composite(func: OpOverload) -> bool:
    """Whether the operator is only a sequence of others. Such ones reach a mode under `inference_mode`."""
    name = func.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd)
        and not _C._dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CPU)
    )


def run_composite(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_own_cpu_kernel(func: OpOverload) -> bool:
    """False for a generated `out=` overload, which computes a fresh result and then copies it."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.CPU))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is just a view of its storage: no wrapper, and no `__torch_dispatch__` of its own."""
    is_wrapper = has_own_dispatch(type(tensor)) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and has_plain_storage(tensor)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_plain_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor._is_zerotensor())


# Storages


def storage_id(storage: UntypedStorage) -> int:
    return int(storage._cdata)


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors share the storage. Its Python object holds the one other reference."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def address_in_finalizer(identity: int) -> int:
    """The data pointer of a storage whose Python object is being destroyed, from its `storage_id`."""
    return ctypes.c_size_t.from_address(identity + _data_pointer_offset()).value


@functools.cache
def _data_pointer_offset() -> int:
    probe = UntypedStorage(64)
    words = (ctypes.c_size_t * 8).from_address(probe._cdata)
    return list(words).index(probe.data_ptr()) * ctypes.sizeof(ctypes.c_size_t)


# Autograd


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def alias_sharing_version(tensor: Tensor) -> Tensor:
    """`detach`, for use inside a mode, where it would otherwise start a version counter of its own."""
    with _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def producer(tensor: Tensor) -> torch.autograd.graph.Node | None:
    """The node that made the tensor, or its base: asking a view for `grad_fn` can rebuild the graph."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def saved_slots(node: torch.autograd.graph.Node) -> Iterator[tuple[Any, Tensor]]:
    """The tensors that a built-in node keeps for backward, each with the slot that takes hooks.

    Left out are slots that have hooks already, and those on which backward is going to raise.
    """
    for name in _saved_names(type(node)):
        try:
            slot = getattr(node, "_raw" + name)
            if isinstance(slot, tuple) or slot.unpack_hook is not None or slot.data is None:
                continue
            getattr(node, name)
        except RuntimeError:  # Freed by an earlier backward, or changed in place since.
            continue
        yield slot, slot.data


@functools.cache
def _saved_names(kind: type) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return []
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


# Convolution


def convolution_backend(input: Tensor, weight: Tensor, *settings: Any) -> Any:
    """The kernel that torch picks. `settings` are those of `aten.convolution`, from `stride` on."""
    return _C._select_conv_backend(input, weight, None, *settings)


def convolution_format(input: Tensor, weight: Tensor, *settings: Any) -> torch.memory_format:
    """The layout that torch gives a convolution's results, which meta kernels do not know."""
    backend = convolution_backend(input, weight, *settings)
    if input.dim() == 3:  # Torch makes the input contiguous, and then runs it as 2D.
        input, weight = input.new_empty(1, 2, 1, 2), weight.unsqueeze(2)
    layout: torch.memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return layout


def onednn_takes(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def onednn_transposed_convolution(
    input: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    result: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(
        input, weight, None, padding, [0] * len(stride), stride, dilation, groups, "none", [], ""
    )
    return result


# Layouts


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """The layout that kernels take a tensor to have, and give to their results."""
    return suggest_memory_format(tensor)
