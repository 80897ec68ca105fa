"""A Keras optimizer with the face of a torch one, and its adapter."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.optimizers import ELEMENTWISE, Belongs, OptimizerAdapter


class KerasOptimizer:
    """A Keras optimizer, with as much of `torch.optim.Optimizer` as a training step uses.

    Attributes:
        expects_gaps: Variables with no gradient are passed over in silence, since other processes update them.
    """

    expects_gaps = False

    def __init__(self, optimizer: Any, model: Any) -> None:
        self.inner, self._variables = optimizer, list(model.trainable_variables)
        if not optimizer.built:
            optimizer.build(self._variables)
        self.param_groups = [{"params": [variable.value for variable in self._variables]}]

    def zero_grad(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self) -> None:
        variables = [each for each in self._variables if each.value.grad is not None or not self.expects_gaps]
        with torch.no_grad(), _with_the_shapes_of_their_values([*variables, *self.inner.variables] * self.expects_gaps):
            if variables or not self.expects_gaps:
                self.inner.apply([variable.value.grad for variable in variables], variables)
            else:
                self.inner.iterations.assign_add(1)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"variables": [variable.value for variable in self.inner.variables]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for variable in self.inner.variables:
            if (saved := state["variables"].pop(0)) is not None:
                variable.value.detach().copy_(saved)


class KerasOptimizerAdapter(OptimizerAdapter):
    """The `OptimizerAdapter` of a Keras optimizer. `fresh` makes a new one with the same settings."""

    def __init__(self, optimizer: Any, model: Any, *, fresh: bool = False) -> None:
        self.inner = type(optimizer).from_config(optimizer.get_config()) if fresh else optimizer
        self._model, self._variables = model, list(model.trainable_variables)
        super().__init__(KerasOptimizer(self.inner, model))

    @property
    def loss_scale(self) -> float | None:
        scale = self.inner.scale_loss(1)
        return None if type(scale) is int and scale == 1 else float(scale)

    def averages(self) -> list[tuple[Tensor, Tensor]]:
        """With `use_ema`, each weight with its moving average. There is none before the first update."""
        inner = getattr(self.inner, "inner_optimizer", self.inner)
        if not inner.use_ema or not int(inner.iterations):
            return []
        pairs = zip(self._variables, inner._model_variables_moving_average, strict=True)
        return [(variable.value, average.value) for variable, average in pairs if average is not None]

    @property
    def learning_rate(self) -> float:
        return float(self.inner.learning_rate)

    def set_rates(self, rates: list[float]) -> None:
        self.inner.learning_rate = rates[0]

    def scheduled_rates(self, scheduler: Any, steps: int) -> list[list[float]]:
        if not isinstance(rate := _rate_holder(self.inner.get_config())["learning_rate"], dict):
            return [[float(rate)]]
        rate_at = sys.modules["keras"].optimizers.schedules.deserialize(rate)
        return [[float(rate_at(step))] for step in range(0, steps, 50)]

    def without_schedule(self) -> OptimizerAdapter:
        _rate_holder(config := self.inner.get_config())["learning_rate"] = self.learning_rate
        return KerasOptimizerAdapter(type(self.inner).from_config(config), self._model)

    def described(self) -> tuple[str, list[dict[str, str]]]:
        texts = {name: _as_text(value) for name, value in self.inner.get_config().items()}
        return type(self.inner).__name__, [{name: text for name, text in texts.items() if text}]

    def as_built(self) -> dict[str, Any]:
        return {"kind": [type(self.inner).__name__, len(self.inner.variables)]}

    def keep_own_settings(self, saved: dict[str, Any], built: dict[str, Any], *, is_scheduled: bool) -> None:
        for at, variable in enumerate(self.inner.variables):
            if variable.name == "learning_rate":  # Its other settings are plain attributes.
                saved["variables"][at] = None

    def state_dict(self, holds: Belongs = lambda _: True) -> dict[str, Any]:
        return {"variables": [each.value if holds(each.value) else None for each in self.inner.variables]}

    def state_of_others(self, holds: Belongs, updates: Belongs) -> list[str]:
        return [f"variables/{at}" for at, each in enumerate(self.inner.variables) if not holds(each.value)]

    def load_state_dict(self, state: dict[str, Any], updates: Belongs = lambda _: True) -> None:
        self.optimizer.load_state_dict(state)

    def joint_feature(self) -> str | None:
        names = ("global_clipnorm", "use_ema", "inner_optimizer", "gradient_accumulation_steps")
        found = (name for name in names if getattr(self.inner, name, None))
        return next((name.replace("inner_optimizer", "loss scaling") for name in found), None)

    def shard(self, updates: Belongs) -> list[tuple[Tensor, Tensor]]:
        self.optimizer.expects_gaps = True
        return self.slots()

    def is_elementwise(self) -> bool:
        kind, variables = type(self.inner), self._variables
        is_plain = not (self.inner.clipnorm or self.joint_feature() or any(each.constraint for each in variables))
        are_told_apart = len({each.path.replace("/", "_") for each in variables}) == len(variables)
        return is_plain and are_told_apart and kind.__name__ in ELEMENTWISE and kind.__module__.startswith("keras.")

    def slots(self) -> list[tuple[Tensor, Tensor]]:
        """Keras names each slot by its parameter's path."""
        by_prefix = defaultdict(list)
        for variable in self._variables:
            by_prefix[variable.path.replace("/", "_")].append(variable.value)
        found = []
        for slot in self.inner.variables:
            prefixes = (slot.name[:at] for at in reversed(range(len(slot.name))) if slot.name[at] == "_")
            if len(parameters := next((by_prefix[each] for each in prefixes if each in by_prefix), [])) == 1:
                found.append((slot.value, parameters[0]))
        return found

    def drop_state(self) -> None:
        pass


@contextmanager
def _with_the_shapes_of_their_values(variables: list[Any]) -> Iterator[None]:
    """A sharded variable has only a run of its elements, and Keras checks the shape of what is assigned."""
    before = [(each, each._shape) for each in variables]
    try:
        for variable in variables:
            variable._shape = tuple(variable.value.shape)
        yield
    finally:
        for variable, shape in before:
            variable._shape = shape


def _as_text(value: Any) -> str | None:
    """Keras gives a schedule, and the optimizer inside one that scales the loss, as a dict."""
    if isinstance(value, dict):
        config = {name: each for name, each in value.get("config", {}).items() if name != "name"}
        return json.dumps(config, sort_keys=True, default=lambda each: type(each).__name__)
    return repr(value) if isinstance(value, tuple | int | float | str | None) else None


def _rate_holder(config: dict[str, Any]) -> dict[str, Any]:
    return config["inner_optimizer"]["config"] if "inner_optimizer" in config else config
