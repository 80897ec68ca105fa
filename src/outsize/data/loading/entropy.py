"""The seeds of generators that are made without one, such as `np.random.default_rng()` and `random.Random()`.

They would come from the operating system. Libraries make such generators in the middle of a call: MONAI's `Compose`
gives all its transforms new ones whenever its length is taken, as by `if self.transform:`.
"""

import functools
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.random import bit_generator

from outsize.data.order import seed_of


class Drew(BaseException):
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
            raise Drew
        self._requests += 1
        return None if self._seed is None else seed_of(self._seed, self._requests)

    @contextmanager
    def refused(self) -> Iterator[None]:
        """In the block, making a generator without a seed raises `Drew`."""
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
