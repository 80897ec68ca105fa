"""When each storage is needed next, from the last time that the same operations ran.

Training repeats itself, so nobody has to say where a step begins. The present operation is matched with
its twin in the past, and the match moves along for as long as the two agree. There is no torch in this.
"""

from collections import deque
from collections.abc import Hashable
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

# A lost match is found again by the operations that came just before. The longest context that is known wins.
_CONTEXTS = (32, 8, 3)
_REMEMBERED = 2**16

# Its clock, its place among that operation's storages, and its expected next use.
_LastUse = tuple[int, int, int | None]


class _Use(NamedTuple):
    """One operation, and for each of its storages how many operations later that was used again, or 0."""

    signature: int
    gaps: list[int]


class NextUse(Generic[Key]):
    """Predicts each storage's next use, from a history of the operations."""

    def __init__(self) -> None:
        self.clock = 0
        self._events = {0: _Use(0, [])}
        self._recent: deque[int] = deque(maxlen=max(_CONTEXTS))
        self._last_seen: dict[int, int] = {}
        self._last_use: dict[Key, _LastUse] = {}
        self._twin = -2

    def begin(self, signature: int) -> None:
        """The next operation starts. Equal operations on equal shapes have equal signatures."""
        self.clock += 1
        self._recent.appendleft(signature)
        contexts = [hash(tuple(islice(self._recent, length))) for length in _CONTEXTS]
        if (expected := self._events.get(self._twin + 1)) and expected.signature == signature:
            self._twin += 1
        else:
            self._twin = next((self._last_seen[each] for each in contexts if each in self._last_seen), -2)
        if len(self._last_seen) > _REMEMBERED:
            self._last_seen.clear()
        self._last_seen.update(dict.fromkeys(contexts, self.clock))
        self._events[self.clock] = _Use(signature, [])
        self._events.pop(self.clock - _REMEMBERED, None)

    def use(self, key: Key) -> int | None:
        """Note the operation's next storage. Gives the clock at which it should be needed again, if that is known."""
        then, position, _ = self._last_use.get(key, (-1, 0, None))
        if then != self.clock:
            if earlier := self._events.get(then):
                earlier.gaps[position] = self.clock - then
            gaps = self._events[self.clock].gaps
            position = len(gaps)
            gaps.append(0)
        twin = self._events.get(self._twin)
        gap = twin.gaps[position] if twin and position < len(twin.gaps) else 0
        self._last_use[key] = self.clock, position, self.clock + gap if gap else None
        return self._last_use[key][2]

    def expected(self, key: Key) -> int | None:
        """What `use` gave last, if that still lies ahead."""
        next_use = self._last_use.get(key, (0, 0, None))[2]
        return next_use if next_use and next_use > self.clock else None

    def history_of(self, key: Key) -> _LastUse | None:
        return self._last_use.get(key)

    def continue_history(self, key: Key, history: _LastUse | None) -> None:
        if history:
            self._last_use[key] = history

    def forget(self, key: Key) -> None:
        self._last_use.pop(key, None)
