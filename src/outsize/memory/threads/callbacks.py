"""The callbacks of torch's futures, such as DDP's communication hooks have. Gloo's threads run them, past the mode."""

import weakref
from collections.abc import Callable
from typing import Any

from outsize.runtime import private

_pending: weakref.WeakSet["_Callback"] = weakref.WeakSet()


class _Callback:
    """One that is pending until it has returned, or its future has died."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        _pending.add(self)

    def __call__(self, future: Any) -> Any:
        try:
            return self._function(future)
        finally:
            _pending.discard(self)


def are_pending() -> bool:
    return bool(_pending)


def watch(is_in_a_budget: Callable[[], bool], store_all: Callable[[], None]) -> None:
    """A callback cannot join the budget: the engine may hold its lock while it waits for that very collective."""

    def announced(future: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if future.done() or not (are_pending() or is_in_a_budget()):  # A GPU's future is done once it is launched.
            return function
        callback = _Callback(function)
        if is_in_a_budget():
            store_all()
        return callback

    private.wrap_callbacks_of_futures(announced)
