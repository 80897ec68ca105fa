"""Seeding every generator that the user's code can draw from, and leaving each as it was afterwards."""

import functools
import hashlib
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.random import bit_generator

from outsize.runtime.reachable import Reached, objects_in


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


class _Generator(NamedTuple):
    """One generator of any library, behind one interface."""

    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seed: Callable[[int], object]


def global_generator(name: str) -> Any:
    """The objects behind the functions of `random`, `np.random` and torch."""
    if name == "torch":
        import torch

        return torch.default_generator
    return (random.random if name == "random" else np.random.rand).__self__  # type: ignore[attr-defined]


def generator_of(device: Any) -> dict[str, Any]:
    """That of a GPU, by a name. Nothing for any other device."""
    torch = sys.modules.get("torch")
    if not (torch and device and device.type == "cuda" and torch.backends.cuda.is_built()):
        return {}
    torch.cuda.init()
    return {"gpu": torch.cuda.default_generators[torch.empty(0, device=device).device.index]}


def global_generators() -> dict[str, Any]:
    return {name: global_generator(name) for name in ("random", "numpy", "torch") if name in sys.modules}


class Generators:
    """The global generators, and those that are reachable from some code. Each is seeded by the way to it.

    If the code replaces a generator, or an object on the way to one, they are all looked for again.
    """

    def __init__(self, code: Any = None, *, besides: dict[str, Any] | None = None) -> None:
        self._code, self._besides = code, besides or {}
        self._found: dict[str, _Generator] = {}
        self.look_again()

    @staticmethod
    def of_data(code: Any, besides: dict[str, Any] | None = None) -> "Generators":
        """Also those that the code will make without a seed."""
        return Generators(code, besides={"entropy": ENTROPY} | (besides or {}))

    def look_again(self) -> bool:
        """Whether there is one by a way that had none before."""
        named = [Reached(*each) for each in (global_generators() | self._besides).items()]
        known, self._found, seen = self._found, {}, set()
        self._links: list[tuple[dict[Any, Any], Any, Any]] = []
        for reached in itertools.chain(named, objects_in(self._code)):
            if generator := _adapt(reached.value):
                self._links += _links_to(reached)
                if id(reached.value) not in seen:
                    seen.add(id(reached.value))
                    self._found[reached.way] = generator
        self._own = [generator for way, generator in self._found.items() if way not in (each.way for each in named)]
        return not self._found.keys() <= known.keys()

    def _current(self) -> dict[str, _Generator]:
        if any(holder.get(name) is not value for holder, name, value in self._links):
            self.look_again()
        return self._found

    def seed(self, key: str) -> None:
        for way, generator in self._current().items():
            generator.seed(seed_of(key, way))

    def states(self) -> list[Any]:
        """Equal to an earlier list if nothing has been drawn since."""
        return [(generator, generator.state()) for generator in self._current().values()]

    def own_states(self) -> list[Any]:
        """Likewise, of those that the code holds."""
        self._current()
        return [generator.state() for generator in self._own]

    def restore(self, states: list[Any]) -> None:
        for generator, state in states:
            generator.restore(state)

    def state_dict(self) -> dict[str, Any]:
        states = [(way, generator.state()) for way, generator in self._current().items()]
        return {way: state.value if isinstance(state, _Arrays) else state for way, state in states}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for way in self._current().keys() & states.keys():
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


def _links_to(reached: Reached) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
    """The attributes and the entries of dicts on the way, each with its name and its value."""
    while holder := reached.holder:
        entries = holder.value if type(holder.value) is dict else getattr(holder.value, "__dict__", None)
        if type(entries) is dict and entries.get(reached.name) is reached.value:
            yield entries, reached.name, reached.value
        reached = holder


def _adapt(value: Any) -> _Generator | None:
    if value is ENTROPY:
        return _Generator(ENTROPY.state, ENTROPY.restore, ENTROPY.seed)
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
    if type(value).__name__ == "SeedGenerator" and str(type(value).__module__).startswith("keras"):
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


class DrawRefused(BaseException):
    """Code in a loader's thread was about to draw a random number. No `except Exception` must swallow it."""


class Entropy(threading.local):
    """One thread's source of such seeds. Until it is seeded, it leaves them to the operating system."""

    _seed: int | None = None
    _requests = 0
    _is_refused = False

    def state(self) -> tuple[int | None, int]:
        _install()
        return self._seed, self._requests

    def restore(self, state: tuple[int | None, int]) -> None:
        self._seed, self._requests = state

    def seed(self, seed: int) -> None:
        _install()
        self._seed, self._requests = seed, 0

    def next_seed(self) -> int | None:
        if self._is_refused:
            raise DrawRefused
        self._requests += 1
        return None if self._seed is None else seed_of(self._seed, self._requests)

    @contextmanager
    def refused(self) -> Iterator[None]:
        """In the block, making a generator without a seed raises `DrawRefused`."""
        _install()
        self._is_refused = True
        try:
            yield
        finally:
            self._is_refused = False


ENTROPY = Entropy()


@functools.cache
def _install() -> None:
    """Neither NumPy nor `random` has a hook for this, so the two functions that ask the system are wrapped."""
    system_bits, python_seed = bit_generator.randbits, random.Random.seed  # type: ignore[attr-defined]

    def randbits(count: int) -> int:
        return system_bits(count) if (seed := ENTROPY.next_seed()) is None else seed

    @functools.wraps(python_seed)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        python_seed(self, ENTROPY.next_seed() if a is None and not _is_for_python_itself() else a, version)

    bit_generator.randbits, random.Random.seed = randbits, seed  # type: ignore[attr-defined, method-assign]


def _is_for_python_itself() -> bool:
    """The names of temporary files, for one, have to differ from process to process."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
