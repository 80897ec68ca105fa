"""Dispatch modes and function modes, and ways past them."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

_C: Any = torch._C


class Mode(TorchDispatchMode):
    """A mode that sees higher-order operators too, and costs as little as torch allows."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch would not trace the branches of `torch.cond`.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that keeps the compiler out is slow, and `keep_the_compiler_out` costs nothing.


def load_lazy_modules() -> None:
    """Import what the first operation under a mode would, so that it counts before the limit is set."""
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def is_active(mode: type[TorchDispatchMode]) -> bool:
    """Whether this thread's operations already pass through such a mode."""
    return any(isinstance(active, mode) for active in _get_current_dispatch_mode_stack())


def is_only_mode(mode: type[TorchDispatchMode]) -> bool:
    return [type(active) for active in _get_current_dispatch_mode_stack()] == [mode]


@contextmanager
def in_this_thread_alone(mode: TorchDispatchMode) -> Iterator[None]:
    """Entering a mode in the usual way also sets flags that every thread sees."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def without_modes() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()


def without_function_modes() -> AbstractContextManager[None]:
    return _C.DisableTorchFunction()


def without_the_innermost_mode() -> AbstractContextManager[Any]:
    return _pop_mode_temporarily()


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


def wrap_printing(wrap: Callable[[Tensor], AbstractContextManager[Any]]) -> None:
    """Torch prints a tensor with every mode switched off. Have it read the values inside `wrap(tensor)`."""
    printing: Any = importlib.import_module("torch._tensor_str")
    usual = printing._tensor_str

    def values_as_text(tensor: Tensor, indent: int) -> str:
        with wrap(tensor):
            return usual(tensor, indent)

    printing._tensor_str = values_as_text


def without_any_mode() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def without_subclass_functions() -> AbstractContextManager[None]:
    return _C.DisableTorchFunctionSubclass()
