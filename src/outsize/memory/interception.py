"""The dispatch mode that shows the engine every operation of forward, backward and the optimizer."""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outsize.memory import private
from outsize.memory.calls import Call, describe
from outsize.memory.engine import Engine


class Interception(private.TorchDispatchMode):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._process = os.getpid()

    def __torch_dispatch__(
        self,
        func: private.OpOverload,
        types: Sequence[type[Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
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
