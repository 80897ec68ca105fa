"""Recording one step of a training loop that is known only by its operations."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.planning.recorder import Recorder, Recording
from outsize.memory.planning.trace import Purpose, Storage
from outsize.runtime import private


class StepRecorded(BaseException):
    """Stops the program. Its handlers for `Exception` let it through."""


class _Phase(Enum):
    """How far a step has come."""

    FORWARD = auto()
    BACKWARD = auto()
    UPDATED = auto()


class LoopRecorder(Recorder):
    """A step ends where a forward pass begins after weights have been updated. The first makes the optimizer's state,
    so it records the second.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.purpose = Purpose.ACTIVATIONS
        self.recording: Recording | None = None
        self._phase = _Phase.FORWARD

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_plain = not any(map(private.has_own_dispatch, types)) and not private.is_faking()
        if self.recording or not is_plain:
            return func(*args, **kwargs or {})
        if not isinstance(func, private.HigherOrderOperator) and func.namespace != "prim":
            self._follow(Call(describe(func), args, kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _follow(self, call: Call) -> None:
        if private.is_in_backward():
            self._phase = _Phase.BACKWARD
        elif torch.is_grad_enabled() and (leaves := [t for t in call.tensors if t.requires_grad and t.is_leaf]):
            if self._phase is _Phase.UPDATED:
                self._end_step()
            self.label(leaves, Purpose.WEIGHTS)
            self._phase, self.purpose = _Phase.FORWARD, Purpose.ACTIVATIONS
        elif self._phase is not _Phase.FORWARD:
            self.purpose = Purpose.OPTIMIZER
            if any(each.purpose is Purpose.WEIGHTS for each in self._known(call.written())):
                self._phase = _Phase.UPDATED

    def _end_step(self) -> None:
        if not self._operations:
            return self.start()
        # What one step hands to the next, such as its batch, is made and freed at the trace's ends.
        operations, alive = self._operations, set(self._alive.values())
        handed_in: list[Storage] = [each for each in self._lasting if each not in alive]
        for storage in handed_in:
            storage.purpose = Purpose.ACTIVATIONS
        self._lasting = [each for each in self._lasting if each in alive]
        operations[0].makes += handed_in
        operations[-1].frees += alive - set(self._lasting)
        own_bytes = sum(each.nbytes for each in alive)
        self.recording = Recording(self.finish(), self.examples, self._device, own_bytes, sum(self.inputs.values()))
        raise StepRecorded
