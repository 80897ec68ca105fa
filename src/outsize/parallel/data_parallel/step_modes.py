"""Choosing how each step is shared among the processes, for a step that can be run again."""

import dataclasses
import functools
import math
from collections.abc import Callable
from enum import Enum
from typing import Any

from torch import nn

from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.separability.counting import SAMPLES, STATED
from outsize.parallel.separability.verdict import Separability, agreed
from outsize.runtime import trees
from outsize.runtime.frameworks import framework_of

_MOST_DOUBTS = 10
# The losses of torch and Keras that are, by their definition, a mean or a sum of a term for each sample.
_PER_SAMPLE = tuple("bce crossentropy huber l1 mae meanabsoluteerror meansquarederror mse nll".split())


class StepMode(Enum):
    """How a step gets the whole batch's gradient."""

    PARTS = "parts"  # Each process takes its part's loss, and those are weighed by their counts.
    GATHERED = "gathered"  # Each runs the model on its part, and takes the loss on everybody's outputs.
    WHOLE = "whole"  # Each runs the whole batch.


class StepModeChooser:
    """Keeps what the trials have shown, and says when the next is due.

    Args:
        is_per_sample: The loss is known to be a mean or a sum over samples, so the outputs need not be gathered.
        say: Tells the user.
    """

    def __init__(self, group: Communicator, *, is_per_sample: bool, say: Callable[[str], None]) -> None:
        self._group, self._is_per_sample, self._say = group, is_per_sample, say
        self.found = Separability([SAMPLES]) if group.size == 1 else None
        self._doubts, self._tried_at = 0, -1

    @property
    def way(self) -> StepMode:
        found = self.found
        if found is None or found.model_fault:
            return StepMode.WHOLE
        if found.counts and (self._is_per_sample or STATED in found.counts or found.dims is None):
            return StepMode.PARTS
        return StepMode.WHOLE if found.dims is None else StepMode.GATHERED

    def is_due(self, step: int) -> bool:
        """At steps 1, 2, 10, 100 and so on, since a model changes as it learns, and until a trial can tell."""
        if self._group.size == 1 or step == self._tried_at or self._is_final:
            return False
        is_round = step <= 2 or math.log10(step).is_integer()
        return is_round or self._tried_at < 0 or self.way is StepMode.WHOLE

    def learn(self, own: Separability | None, step: int, *, is_in_doubt: bool = False) -> None:
        """From this process's trial. All call it together."""
        is_extra = self._tried_at < 0 and step > 2 and not math.log10(step).is_integer() and not is_in_doubt
        before, way, passed_at, self._tried_at = self.found, self.way, self._tried_at, step
        self.found = agreed(self._group, own, before)
        if is_extra and before and self.way is way:  # An unbroken run has had no trial here.
            self.found = before
        self._doubts += is_in_doubt or self.way is StepMode.WHOLE
        if self._doubts > max(_MOST_DOUBTS, step // 4) and not self._is_final:
            found, cause = self.found or Separability(), "no trial could tell how the parts' losses add up"
            self.found = dataclasses.replace(
                found, counts=[], loss_fault=cause, dims=found.dims if way is StepMode.PARTS else None
            )
        if self.found and self._is_final:
            self._say(
                slow_note(self.found.fault) + _since(passed_at, step) * (way is not StepMode.WHOLE and not is_in_doubt)
            )

    @property
    def _is_final(self) -> bool:
        return bool(self.found and self.found.fault) and self.way is StepMode.WHOLE

    def state_dict(self) -> dict[str, Any]:
        return {"found": self.found and dataclasses.asdict(self.found), "doubts": self._doubts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["found"] and self._group.size > 1:
            self.found, self._doubts = Separability(**state["found"]), state["doubts"]
            if self._is_final:
                self._say(slow_note(self.found.fault))


def _since(passed_at: int, step: int) -> str:
    first = f"step {passed_at:,}" if passed_at > 0 else "an earlier step"
    return f" That began between {first} and step {step:,}, so the steps in between may differ from one process's."


def slow_note(cause: str | None) -> str:
    return (
        f"Every process runs the whole batch, since {cause}. That gives one process's result, at one process's speed. "
        "`fit` shares the work for any `loss(output, target)`, if the model treats each sample by itself."
    )


def is_per_sample(loss: Any) -> bool:
    """Whether it is one of the usual losses of torch or Keras, or the name of one."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    kind = type(loss) if isinstance(loss, nn.Module) or not hasattr(loss, "__name__") else loss
    name = loss if isinstance(loss, str) else kind.__name__ * kind.__module__.startswith(("torch.nn.", "keras."))
    return name.lower().replace("_", "").removesuffix("loss").removesuffix("withlogits").endswith(_PER_SAMPLE)


def has_per_sample_loss(model: Any) -> bool:
    """Whether a model was compiled with only such losses."""
    return not framework_of(model).loss_reads_input(model) and all(
        map(is_per_sample, trees.leaves(getattr(model, "loss", None)))
    )
