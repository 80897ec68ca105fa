"""The dispatch mode that shows the engine every operation of forward, backward and the optimizer."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.dispatch.compiling import CompiledRegions
from outsize.memory.dispatch.engine import Engine, engine
from outsize.memory.dispatch.fast_path import BLOCKED
from outsize.memory.dispatch.higher_order import run_higher_order
from outsize.memory.dispatch.optimizer_steps import OptimizerSteps
from outsize.memory.dispatch.repeated_backward import RepeatedBackward
from outsize.memory.dispatch.watchers import watchers
from outsize.memory.operators import describe
from outsize.memory.ops import addresses
from outsize.memory.ops.calls import Call, Operator
from outsize.memory.threads import callbacks, membership
from outsize.runtime import private, trees

# By `id`, since an operator hashes itself in Python. Each entry keeps its operator alive.
_operators: dict[int, Operator] = {}


class DispatchMode(private.Mode):
    """Passes each operation to the engine, or past it on the fast path."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine, self._fast_path = engine, engine.fast_path.run

    def __torch_dispatch__(
        self,
        func: private.OpOverload | private.HigherOrderOperator,
        types: Sequence[type[Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (op := _operators.get(id(func))) is None:
            if isinstance(func, private.HigherOrderOperator):
                self._engine.store_all()  # Its kernel may run outside the mode.
                return run_higher_order(self, func, args, kwargs)
            op = _operators[id(func)] = describe(func)
        if types and any(private.has_own_dispatch(kind) for kind in types):
            if private.is_faking():  # A tracer's tensors expect their own mode, which lies below this one.
                return op.kernel(*args, **kwargs)
            return NotImplemented  # The subclass goes first, and its plain operations come back here.
        if self._engine.is_inherited or not self._engine.tilings:  # A thread may outlive its budget.
            return op.kernel(*args, **kwargs)
        if op.is_view:
            for each in args if op.asks_for_address else ():
                if isinstance(each, Tensor | UntypedStorage) and (storage := addresses.storage_of(each)) is not None:
                    self._engine.storages.expose(storage)
            result = op.kernel(*args, **kwargs)
            if op.makes_new_owner:
                self._engine.storages.notice(op, args, kwargs, result)
            return result
        if private.is_faking():
            return op.kernel(*args, **kwargs)
        if op.is_collective:  # Its threads go on using the memory after it has returned.
            for tensor in trees.tensors(args):
                self._engine.storages.pin_small(tensor)
        if (result := self._fast_path(op, args, kwargs)) is BLOCKED:
            result = self._run(op, args, kwargs)
        if op.leaves_versions:
            torch.autograd.graph.increment_version(args[0])
        return result

    def _run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = Call(
            _under_autocast(op, private.callers_autocast(op.func)) if op.has_python_kernel else op, args, kwargs
        )
        if op.is_composite and not call.unusual:
            with private.in_this_thread_alone(self):
                return private.run_composite(op.func, args, kwargs)
        if op.func.namespace == "prims":  # Decompositions make them, and each is a line of Python over other operators.
            with private.in_this_thread_alone(self):
                return private.run_kernel(op.func, args, kwargs)
        return self._engine.run(call)


@functools.cache
def _under_autocast(op: Operator, autocast: tuple[tuple[str, torch.dtype], ...]) -> Operator:
    return dataclasses.replace(op, autocast=autocast) if autocast else op


@contextmanager
def _in_the_budget() -> Iterator[None]:
    with private.in_this_thread_alone(DispatchMode(engine())), watchers().arrays.in_this_thread():
        yield


@functools.cache
def reach_past_the_mode() -> None:
    """Cover what torch does behind a mode's back: compiled kernels, printing, bare storages and new threads."""

    def for_printing(tensor: Tensor) -> AbstractContextManager[Any]:
        with private.bare_kernels():
            parts = [tensor] if private.has_plain_storage(tensor) else private.parts_of(tensor)
        for storage in map(addresses.storage_of, parts):
            if storage is not None:
                engine().storages.expose(storage)
        is_out_of_reach = not tensor.is_cpu and tensor.device in engine().tilings and private.is_ordinary(tensor)
        return DispatchMode(engine()) if is_out_of_reach else nullcontext()

    def is_in_a_budget() -> bool:
        """Torch takes the mode off while it traces, and a GPU's backward pass has threads of its own."""
        is_member = membership.is_member() or private.is_active(DispatchMode)
        return is_member and bool(engine().tilings) and not engine().is_inherited

    engine().under_the_mode = lambda: private.in_this_thread_alone(DispatchMode(engine()))
    private.keep_the_compiler_out(DispatchMode.__torch_dispatch__)
    CompiledRegions(engine(), is_in_a_budget)
    OptimizerSteps(engine())
    RepeatedBackward(engine(), DispatchMode)
    membership.watch_starts(
        is_active=lambda: bool(engine().tilings) and not engine().is_inherited,
        join=_in_the_budget,
    )
    callbacks.watch(is_in_a_budget, engine().store_all)
    private.wrap_printing(for_printing)
    addresses.watch_allocating(
        lambda *asked: engine().storages.allocate(*asked) if private.is_active(DispatchMode) else None
    )
