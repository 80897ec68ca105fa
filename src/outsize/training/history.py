"""How far a run has come. With the learner's state, it is all that a run needs to go on."""

import math
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MOST_READINGS = 1000


@dataclass(frozen=True)
class Monitor:
    """The figure of a validation that decides which is best."""

    name: str = "loss"
    is_maximized: bool = False

    @staticmethod
    def of(minimize: str | None, maximize: str | None) -> "Monitor":
        if minimize and maximize:
            raise ValueError("Give `minimize` or `maximize`, and not both.")
        return Monitor(maximize or minimize or "loss", bool(maximize))

    def score(self, validation: dict[str, float]) -> float:
        """Lower is better."""
        if self.name not in validation:
            raise ValueError(
                f"The validation has no {self.name!r}. Give `minimize` or `maximize` one of: {', '.join(validation)}."
            )
        value = validation[self.name]
        return math.inf if math.isnan(value) else -value if self.is_maximized else value


@dataclass
class History:
    """A run's losses, validations and place in the data. Its fields are stored in each checkpoint.

    Attributes:
        validations: By step.
        regular: The steps of those that were due, and not only made because a run ended.
        position: The training loader's state.
        seconds: Of training, over all calls.
        memory: Readings: the step, what was held and the peak so far.
    """

    losses: "array[float]" = field(default_factory=lambda: array("d"))
    validations: dict[int, dict[str, float]] = field(default_factory=dict)
    regular: list[int] = field(default_factory=list)
    best_step: int | None = None
    best_regular_score: float = math.inf
    validations_since_best: int = 0
    is_validation_due: bool = False
    epochs: int = 0
    position: dict[str, Any] | None = None
    seconds: float = 0.0
    memory: list[list[int]] = field(default_factory=list)

    @property
    def step(self) -> int:
        return len(self.losses)

    def note_regular(self, watched: Monitor) -> None:
        """Patience goes by these alone, so that stopping and resuming does not change it."""
        self.regular.append(self.step)
        self.is_validation_due, self.validations_since_best = False, self.validations_since_best + 1
        if (score := watched.score(self.validations[self.step])) < self.best_regular_score:
            self.best_regular_score, self.validations_since_best = score, 0

    def note_validation(self, validation: dict[str, float], watched: Monitor) -> bool:
        """Whether it is the best so far."""
        best = math.inf if self.best_step is None else watched.score(self.validations[self.best_step])
        self.validations[self.step] = validation
        if is_best := watched.score(validation) < best:
            self.best_step = self.step
        return is_best

    def forget_best(self) -> None:
        """The job has changed, so the validations so far cannot be compared with those to come."""
        self.best_step, self.best_regular_score, self.validations_since_best = None, math.inf, 0
        self.validations.pop(self.step, None)

    def note_memory(self, held_bytes: int, peak_bytes: int) -> None:
        """Ever fewer are kept as the run grows."""
        if len(self.memory) >= _MOST_READINGS:
            self.memory = self.memory[::2]
        if not self.memory or self.step - self.memory[-1][0] >= max(1, self.step // _MOST_READINGS):
            self.memory.append([self.step, held_bytes, peak_bytes])

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"losses": np.array(self.losses), "memory": np.array(self.memory, np.int64)}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "History":
        arrays = {"losses": array("d", state["losses"].tobytes()), "memory": state["memory"].tolist()}
        return History(**state | arrays)
