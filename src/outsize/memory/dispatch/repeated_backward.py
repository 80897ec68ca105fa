"""Backward passes of tiny operations, which take less time than a dispatch mode needs to see them.

Such a pass runs without the mode, if the very same one has been seen before and would fit many times over.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.utils.hooks import RemovableHandle

from outsize.memory.dispatch.engine import Engine
from outsize.memory.threads import membership
from outsize.runtime import private

_REMEMBERED, _LEAST_OPERATIONS = 1024, 64
# The room that it needs, as a multiple of what the pass was seen to take.
_SAFETY = 4


class RepeatedBackward:
    """Knows a pass by the operations that came since the last but one, its roots, and the number of hooks made."""

    def __init__(self, engine: Engine, mode: type[private.Mode]) -> None:
        self._engine, self._mode = engine, mode
        self._needs: dict[Hashable, int] = {}
        self._last_forward: int | None = None
        private.wrap_backward(self._run)

    def _run(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        engine, streak = self._engine, self._engine.fast_path.streak
        if not engine.tilings or private.is_in_backward() or not private.is_only_mode(self._mode):
            return run()
        newest = private.newest_node_number()
        nodes = tuple(newest - private.node_number(node) for each in roots if (node := getattr(each, "grad_fn", None)))
        key, self._last_forward = (self._last_forward, streak.digest, nodes, RemovableHandle.next_id), streak.digest
        is_tiny = streak.digest is not None and streak.count >= _LEAST_OPERATIONS and membership.is_only_member()
        try:
            if not is_tiny or not engine.pagers.are_all_resident():
                return run()
            free = self._free_bytes()
            if free >= self._needs.get(key, free + 1):
                with private.without_the_innermost_mode(), membership.on_leave():
                    return run()
            made_bytes = streak.new_bytes
            streak.begin(watches_callers=True)
            results = run()
            if streak.digest is not None:
                if len(self._needs) > _REMEMBERED:
                    self._needs.clear()
                # No result has more than one gradient, and what is left afterwards is the leaves'.
                self._needs[key] = made_bytes + _SAFETY * (streak.largest_cost + max(0, free - self._free_bytes()))
            return results
        finally:
            streak.begin()
            engine.fast_path.distrust_reading()

    def _free_bytes(self) -> int:
        return min(pager.free_bytes() for pager in self._engine.pagers.values())
