"""Seeding every generator that the user's code can draw from, and leaving each as it was afterwards."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from outsize.data.loading.reachable import reachable
from outsize.data.order import seed_of


class _Generator(NamedTuple):
    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seed: Callable[[int], object]


def global_generator(name: str) -> Any:
    """The objects behind the functions of `random`, `np.random` and torch."""
    if name == "torch":
        import torch

        return torch.default_generator
    return (random.random if name == "random" else np.random.rand).__self__  # type: ignore[attr-defined]


def global_generators() -> dict[str, Any]:
    return {name: global_generator(name) for name in ("random", "numpy", "torch") if name in sys.modules}


class Generators:
    """The global ones, and those that are reachable from some code. Each is seeded by the way to it."""

    def __init__(self, code: Any = None, *, besides: dict[str, Any] | None = None) -> None:
        self._found: dict[str, _Generator] = {}
        named, seen = global_generators() | (besides or {}), set()
        for way, value in [*named.items(), *reachable(code)]:
            if id(value) not in seen and (generator := _adapt(value)):
                seen.add(id(value))
                self._found[way] = generator

    def seed(self, key: str) -> None:
        for way, generator in self._found.items():
            generator.seed(seed_of(key, way))

    def states(self) -> list[Any]:
        """Equal to an earlier list if nothing has been drawn since."""
        return [generator.state() for generator in self._found.values()]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._found.values(), states, strict=True):
            generator.restore(state)

    def state_dict(self) -> dict[str, Any]:
        states = zip(self._found, self.states(), strict=True)
        return {way: state.value if isinstance(state, _Arrays) else state for way, state in states}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for way in self._found.keys() & states.keys():
            generator = self._found[way]
            generator.restore(_Arrays(states[way]) if isinstance(generator.state(), _Arrays) else states[way])

    @contextmanager
    def seeded(self, key: str) -> Iterator[None]:
        before = self.states()
        try:
            self.seed(key)
            yield
        finally:
            self.restore(before)


def unguarded_states() -> list[Any]:
    """Of the generators that cannot be made to refuse a thread."""
    return [random.getstate(), _Arrays(np.random.get_state(legacy=False))]


def _adapt(value: Any) -> _Generator | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Generator(value.getstate, value.setstate, value.seed)
    if isinstance(value, np.random.RandomState):
        return _Generator(
            lambda: _Arrays(value.get_state(legacy=False)),
            lambda state: value.set_state(state.value),
            lambda seed: value.seed(seed % 2**32),
        )
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(
            lambda: _Arrays(bits.state),
            lambda state: setattr(bits, "state", state.value),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return _Generator(lambda: _Arrays(value.get_state()), lambda s: value.set_state(s.value), value.manual_seed)
    if type(value).__name__ == "SeedGenerator" and type(value).__module__.startswith("keras"):
        state = value.state
        return _Generator(lambda: state.numpy().tolist(), state.assign, lambda seed: state.assign([seed % 2**30, 0]))
    return None


class _Arrays:
    """A state that has arrays in it, and yet can be compared."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return _frozen(self.value) == _frozen(other.value)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return [_frozen(inner) for inner in value.values()]
    return np.asarray(value).tobytes() if hasattr(value, "shape") else value
