"""The settings to search: drawing them, and nudging them."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]
# As shares of a range, so that they suit one of any width.
_LEAST_NUDGE, _MOST_NUDGE = 0.05, 0.2
_CHANCE_OF_ANOTHER_CHOICE, _MOST_VARIED = 0.25, 2


@dataclass(frozen=True)
class Range:
    """A setting that is a number between two ends."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0

    def drawn(self, generator: random.Random) -> float:
        return self._at(generator.random())

    def nudged(self, value: float, generator: random.Random) -> float:
        scaled = math.log if self.is_logarithmic else float
        share = (scaled(min(max(value, self.low), self.high)) - scaled(self.low)) / (
            scaled(self.high) - scaled(self.low)
        )
        direction = generator.choice([-1, 1])
        moved = self._at(share + direction * generator.uniform(_LEAST_NUDGE, _MOST_NUDGE))
        is_stuck = moved == value and isinstance(moved, int) and self.low <= moved + direction <= self.high
        return moved + direction if is_stuck else moved

    def _at(self, share: float) -> float:
        low, high = self.low, self.high
        value = min(max(low * (high / low) ** share if self.is_logarithmic else low + share * (high - low), low), high)
        return round(value) if isinstance(low, int) and isinstance(high, int) else float(value)


@dataclass(frozen=True)
class Choices:
    """A setting that is one of some values."""

    values: list[Any]

    def drawn(self, generator: random.Random) -> Any:
        return generator.choice(self.values)

    def nudged(self, value: Any, generator: random.Random) -> Any:
        is_redrawn = generator.random() < _CHANCE_OF_ANOTHER_CHOICE or value not in self.values
        return self.drawn(generator) if is_redrawn else value


class Space:
    """All the settings that are searched."""

    def __init__(self, given: Mapping[str, tuple[float, float] | list[Any]]) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise TypeError(
                f'`space` is a dict such as {{"lr": (1e-4, 1.0), "flip": [False, True]}}, not {given!r:.60}.'
            )
        self.axes = {name: _axis(name, each) for name, each in given.items()}

    def drawn(self, generator: random.Random) -> Settings:
        return {name: axis.drawn(generator) for name, axis in self.axes.items()}

    def variations(self, settings: Settings) -> Iterator[tuple[str, Settings]]:
        """For each axis that has a choice, its name and the settings with another value on it."""
        for name, axis in self.axes.items():
            values = axis.values if isinstance(axis, Choices) else [axis.nudged(settings[name], random.Random(0))]
            yield from [(name, settings | {name: each}) for each in values if each != settings[name]][:_MOST_VARIED]

    def nudged(self, settings: Settings, generator: random.Random) -> Settings:
        return {name: axis.nudged(settings[name], generator) for name, axis in self.axes.items()}


def _axis(name: str, given: Any) -> Range | Choices:
    if isinstance(given, list) and given and all(isinstance(each, int | float | str | None) for each in given):
        return Choices(list(given))
    is_pair = isinstance(given, tuple) and len(given) == 2 and all(isinstance(each, int | float) for each in given)
    if is_pair and -math.inf < given[0] < given[1] < math.inf:
        return Range(*given)
    raise ValueError(
        f"{name!r:.60} in `space` is {given!r:.60}. Give a range as a tuple of two rising numbers, or choices as a "
        "list of numbers or text. `make_job` can look up an object by its name."
    )
