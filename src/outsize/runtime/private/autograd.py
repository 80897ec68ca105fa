"""Versions, hooks, nodes and backward passes."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

_C: Any = torch._C


def is_called_by_autograd(depth: int) -> bool:
    """Whether the function so many frames up was reached from a backward pass with no Python in between."""
    caller = sys._getframe(depth + 1).f_back
    return caller is None or caller.f_code.co_name == "_engine_run_backward"


def backward_under_function_modes(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`, which would show itself to each function mode and so switch that off."""
    autograd: Any = torch.autograd
    tensors, inputs = ((each,) if isinstance(each, Tensor) else tuple(each or ()) for each in (tensors, inputs))
    seeds = autograd._make_grads(tensors, autograd._tensor_or_tensors_to_tuple(grad_tensors, len(tensors)), False)
    keeps = create_graph if retain_graph is None else retain_graph
    autograd._engine_run_backward(
        tensors, seeds, keeps, create_graph, inputs, allow_unreachable=True, accumulate_grad=True
    )


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def alias_sharing_version(tensor: Tensor) -> Tensor:
    """`detach`, for use inside a mode, where it would otherwise start a version counter of its own."""
    with _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def version_source(tensor: Tensor) -> Tensor:
    """A tensor whose version moves with this one's, and which keeps no memory alive."""
    return alias_sharing_version(tensor).set_(tensor.new_empty(0).untyped_storage(), 0, [0], [1])


@contextmanager
def gradient_hooks_held(tensor: Tensor) -> Iterator[tuple[list[Callable[..., Any]], list[Callable[..., Any]]]]:
    """Take off a leaf's hooks for the block. Gives those for its gradient, and those for after that is accumulated."""
    tables: list[Any] = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    before = [dict(each or {}) for each in tables]
    for table in filter(None, tables):
        table.clear()
    try:
        yield list(before[0].values()), list(before[1].values())
    finally:
        for table, hooks in zip(tables, before, strict=True):
            if hooks:
                table.update(hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def newest_node_number() -> int:
    """Nodes are numbered as they are made, which is just before their operation reaches a mode."""
    return _C._autograd._get_sequence_nr() - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    return _C._current_autograd_node()


def wrap_backward(wrap: Callable[[Callable[[], Any], Sequence[Any]], Any]) -> None:
    """Have `backward` and `grad` go through `wrap(run, roots)`."""
    autograd: Any = torch.autograd
    usual = autograd._engine_run_backward

    @functools.wraps(usual)
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return wrap(lambda: usual(roots, *args, **kwargs), roots)

    autograd._engine_run_backward = run_backward


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def backward_pass_id() -> int:
    """It rises from one backward pass to the next, and is -1 outside them."""
    return _C._current_graph_task_id()


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1
