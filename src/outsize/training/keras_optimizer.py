"""A Keras optimizer with the face of a torch one."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class KerasOptimizer:
    """It has as much of `torch.optim.Optimizer` as a `Learner` uses.

    Attributes:
        expects_gaps: Variables with no gradient are passed over in silence, since other processes update them.
    """

    expects_gaps = False

    def __init__(self, optimizer: Any, model: Any) -> None:
        self.inner, self._variables = optimizer, list(model.trainable_variables)
        if not optimizer.built:
            optimizer.build(self._variables)
        self.param_groups = [{"params": [variable.value for variable in self._variables]}]

    @staticmethod
    def like(optimizer: Any, model: Any) -> "KerasOptimizer":
        """A fresh one with the same settings."""
        return KerasOptimizer(type(optimizer).from_config(optimizer.get_config()), model)

    @property
    def loss_scale(self) -> float | None:
        scale = self.inner.scale_loss(1)
        return None if type(scale) is int and scale == 1 else float(scale)

    def schedule(self, steps: Iterable[int]) -> list[float]:
        """The learning rates."""
        if not isinstance(rate := _rate_holder(self.inner.get_config())["learning_rate"], dict):
            return [float(rate)]
        rate_at = sys.modules["keras"].optimizers.schedules.deserialize(rate)
        return [float(rate_at(step)) for step in steps]

    def without_schedule(self, model: Any) -> "KerasOptimizer":
        """A fresh one whose learning rate can be set."""
        _rate_holder(config := self.inner.get_config())["learning_rate"] = float(self.inner.learning_rate)
        return KerasOptimizer(type(self.inner).from_config(config), model)

    def zero_grad(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self) -> None:
        variables = [each for each in self._variables if each.value.grad is not None or not self.expects_gaps]
        with torch.no_grad():
            if variables or not self.expects_gaps:
                self.inner.apply([variable.value.grad for variable in variables], variables)
            else:
                self.inner.iterations.assign_add(1)

    def slots(self) -> list[tuple[Tensor, Tensor]]:
        """Its tensors that belong to one parameter, each with that. Keras names them by the parameter's path."""
        by_prefix = defaultdict(list)
        for variable in self._variables:
            by_prefix[variable.path.replace("/", "_")].append(variable.value)
        found = []
        for slot in self.inner.variables:
            prefixes = (slot.name[:at] for at in reversed(range(len(slot.name))) if slot.name[at] == "_")
            if len(parameters := next((by_prefix[each] for each in prefixes if each in by_prefix), [])) == 1:
                found.append((slot.value, parameters[0]))
        return found

    def averages(self) -> list[tuple[Tensor, Tensor]]:
        """With `use_ema`, each weight with its moving average. There is none before the first update."""
        inner = getattr(self.inner, "inner_optimizer", self.inner)
        if not inner.use_ema or not int(inner.iterations):
            return []
        pairs = zip(self._variables, inner._model_variables_moving_average, strict=True)
        return [(variable.value, average.value) for variable, average in pairs if average is not None]

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"variables": [variable.value for variable in self.inner.variables]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for variable in self.inner.variables:
            if (saved := state["variables"].pop(0)) is not None:
                variable.value.detach().copy_(saved)


def _rate_holder(config: dict[str, Any]) -> dict[str, Any]:
    return config["inner_optimizer"]["config"] if "inner_optimizer" in config else config
