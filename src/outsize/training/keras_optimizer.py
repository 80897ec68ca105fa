"""A Keras optimizer with the face of a torch one."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class KerasOptimizer:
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
        with torch.no_grad():
            self.inner.apply([variable.value.grad for variable in self._variables], self._variables)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"variables": [variable.value for variable in self.inner.variables]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for variable in self.inner.variables:
            variable.value.detach().copy_(state["variables"].pop(0))


def _rate_holder(config: dict[str, Any]) -> dict[str, Any]:
    return config["inner_optimizer"]["config"] if "inner_optimizer" in config else config
