"""The dispatch mode that shows the engine every operation of forward, backward and the optimizer."""

import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from outsize.memory import compiling, private
from outsize.memory.calls import Call, describe
from outsize.memory.engine import Engine, engine


class Interception(private.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch would not trace the branches of `torch.cond`."""
        return True

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._process = os.getpid()

    def __torch_dispatch__(
        self,
        func: private.OpOverload | private.HigherOrderOperator,
        types: Sequence[type[Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator):
            return compiling.run_higher_order(self, func, args, kwargs or {})
        op, kwargs = describe(func), kwargs or {}
        if types and any(private.has_own_dispatch(kind) for kind in types):
            return NotImplemented  # The subclass goes first, and its plain operations come back here.
        if os.getpid() != self._process:  # A forked worker inherits the mode, but not the budget.
            return func(*args, **kwargs)
        if op.is_view:
            result = func(*args, **kwargs)
            if op.name == "set_":
                self._engine.notice(Call(op, args, kwargs), result)
            return result
        call = Call(op, args, kwargs)
        if op.is_composite and not call.has_unusual_tensors:
            with self:
                return private.run_composite(func, args, kwargs)
        return self._engine.run(call)


@functools.cache
def reach_past_the_mode() -> None:
    """Cover the two things that torch does behind a mode's back: compiled kernels, and printing."""

    def for_printing(tensor: Tensor) -> AbstractContextManager[Any]:
        is_out_of_reach = not tensor.is_cpu and tensor.device in engine().tilings and private.is_ordinary(tensor)
        return Interception(engine()) if is_out_of_reach else nullcontext()

    compiling.run_eagerly_under(Interception)
    private.wrap_printing(for_printing)
