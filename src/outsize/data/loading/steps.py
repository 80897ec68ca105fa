"""One stage of making samples, as it runs in the loader's caller, in a thread or in a worker process."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outsize.data.samples import copied
from outsize.runtime.rng import Generators, seed_of

# Comparing the generators' states is slow, so it is done for this many samples only.
_WATCHED = 16


@dataclass
class Failure:
    """Takes the place of a sample that could not be made."""

    error: Exception
    stage: str


class SeedKeys(NamedTuple):
    """What the random numbers of some samples follow from."""

    epoch_key: str
    indices: Sequence[int]
    positions: Sequence[int]


class StepTime(NamedTuple):
    """The time that one stage took."""

    stage: str
    seconds: float
    cpu_seconds: float


class Step:
    """A function that is applied to each sample. An error becomes a `Failure`.

    Attributes:
        is_foreign: It is the user's code, and may draw from any generator.
        takes_seed: It is ours, and takes a seed as its second argument.
        draws: It has been seen to move a generator.
    """

    def __init__(
        self, stage: str, function: Callable[..., Any], *, is_foreign: bool = False, takes_seed: bool = False
    ) -> None:
        self.stage, self.function, self.is_foreign, self.takes_seed = stage, function, is_foreign, takes_seed
        self.draws, self._watched = False, 0
        self._generators: Generators | None = None

    def look_again(self) -> None:
        """The user's objects have changed."""
        self._generators = None

    @property
    def generators(self) -> Generators:
        self._generators = self._generators or Generators.of_data(self.function)
        return self._generators

    def run(self, values: list[Any], keys: SeedKeys, *, owns_generators: bool) -> tuple[list[Any], StepTime]:
        started, cpu_started = time.perf_counter(), time.thread_time()
        # A sample that is echoed is read once, so reading cannot follow from the position.
        numbers = keys.indices if self.stage == "reading" else keys.positions
        if self.takes_seed:
            seeds = [seed_of(keys.epoch_key, self.stage, number) for number in numbers]
            results = [self._attempt(value, seed) for value, seed in zip(values, seeds, strict=True)]
        elif self.is_foreign and owns_generators:
            results = self._run_seeded(values, f"{keys.epoch_key},{self.stage}", numbers)
        else:
            results = [self._attempt(value) for value in values]
        return results, StepTime(self.stage, time.perf_counter() - started, time.thread_time() - cpu_started)

    def _run_seeded(self, values: list[Any], key: str, numbers: Sequence[int]) -> list[Any]:
        generators = self.generators
        before = generators.states()
        try:
            # Seeding takes longer than reading a row. A read can be done again, should it turn out to draw.
            if self.stage == "reading" and not self.draws and self._watched >= _WATCHED:
                results = [self._attempt(value) for value in values]
                if generators.states() == before:
                    return results
                self.draws = True
            pairs = zip(values, numbers, strict=True)
            return [self._run_one(generators, value, f"{key},{number}") for value, number in pairs]
        finally:
            generators.restore(before)

    def _run_one(self, generators: Generators, value: Any, key: str) -> Any:
        generators.seed(getattr(self.function, "fixed_seed", key))
        if self.draws or self._watched >= _WATCHED:
            return self._attempt(value)
        is_first, modules = not self._watched, len(sys.modules)
        self._watched, seeded = self._watched + 1, generators.states()
        again = _copy_if_possible(value) if is_first else []
        result = self._attempt(value)
        # A library makes generators as it is imported, which says nothing about the next sample.
        self.draws = generators.states() != seeded and len(sys.modules) == modules
        if again and generators.look_again():  # It makes a generator on its first call, which was not yet seeded.
            return self._run_one(generators, again[0], key)
        return result

    def _attempt(self, value: Any, *seed: int) -> Any:
        if type(value) is Failure:
            return value
        try:
            return self.function(value, *seed)
        except Exception as error:
            return Failure(error, self.stage)


def _copy_if_possible(value: Any) -> list[Any]:
    try:
        return [copied(value)]
    except Exception:  # It holds an open file, for one.
        return []
