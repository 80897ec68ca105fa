"""What the training loop asks of an optimizer beyond `step`, whichever framework it is of."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

# Whether this process has a tensor, or updates a parameter.
Belongs = Callable[[Tensor], bool]
ELEMENTWISE = frozenset("ASGD Adadelta Adagrad Adam AdamW Adamax Ftrl Lion NAdam Nadam RAdam RMSprop Rprop SGD".split())


class OptimizerAdapter:
    """An optimizer's rates, settings and state. This class is for those of torch.

    Attributes:
        optimizer: Has torch's `param_groups`, `zero_grad`, `step`, `state_dict` and `load_state_dict`.
        loss_scale: Set if it scales the loss itself.
        is_scheduled_by_epoch: Its scheduler steps after each epoch, and not after each step.
    """

    is_scheduled_by_epoch = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def loss_scale(self) -> float | None:
        return None

    def averages(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight with its moving average, if it keeps those."""
        return []

    # Rates

    @property
    def learning_rate(self) -> float | None:
        return None if (rate := self.optimizer.param_groups[0].get("lr")) is None else float(rate)

    def set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def scheduled_rates(self, scheduler: Any, steps: int) -> list[list[float]]:
        """Each group's rate along the schedule. This uses the scheduler up."""
        rates = []
        with suppress(Exception):  # The schedule has ended, or wants a loss, or the optimizer has no rate.
            for _ in range(steps):
                rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
                scheduler.step()
        return rates

    def without_schedule(self) -> "OptimizerAdapter":
        """One whose rates can be set."""
        return self

    # Settings

    def described(self) -> tuple[str, list[dict[str, str]]]:
        """Its kind, and each group's settings as text."""
        return type(self.optimizer).__name__, [
            {name: repr(value) for name, value in group.items() if isinstance(value, tuple | int | float | str)}
            for group in self.optimizer.param_groups
        ]

    def as_built(self) -> dict[str, Any]:
        """What the settings made of it, before any step. States of the same `"kind"` have the same slots."""
        groups = self.optimizer.param_groups
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        amsgrad = [group.get("amsgrad") for group in groups]  # It has a state of its own.
        kind = [type(self.optimizer).__name__, [len(group["params"]) for group in groups], amsgrad]
        return {"kind": kind, "groups": copy.deepcopy(settings)}

    def keep_own_settings(self, saved: dict[str, Any], built: dict[str, Any], *, is_scheduled: bool) -> None:
        """Amend the state of an optimizer of the same kind, of which `as_built` gave `built`."""
        groups = zip(saved["param_groups"], self.optimizer.state_dict()["param_groups"], built["groups"], strict=True)
        for group, now, before in groups:  # Some optimizers keep counts and estimates there, which are to stay.
            is_new = {key: repr(value) != repr(before.get(key)) for key, value in now.items()}
            group |= {key: value for key, value in now.items() if is_new[key] or (is_scheduled and key == "lr")}

    # State, of which each rank may have a part

    def state_dict(self, holds: Belongs = lambda _: True) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def state_of_others(self, holds: Belongs, updates: Belongs) -> list[str]:
        """The paths in `state_dict` that this process has no use for."""
        return [f"state/{at}" for at, each in enumerate(self.parameters) if not updates(each)]

    def load_state_dict(self, state: dict[str, Any], updates: Belongs = lambda _: True) -> None:
        parameters, saved = self.parameters, state["state"]
        for number in [at for at in saved if isinstance(at, int) and not updates(parameters[at])]:
            del saved[number]
        self.optimizer.load_state_dict(state)
        # Torch casts a state to its parameter's type, which would round an fp32 copy of a half-precision weight.
        for number, parameter in enumerate(parameters):
            for name, value in saved.get(number, {}).items():
                if isinstance(value, Tensor) and (loaded := self.optimizer.state[parameter][name]).dtype != value.dtype:
                    self.optimizer.state[parameter][name] = value.to(loaded.device)

    def joint_feature(self) -> str | None:
        """What it does that needs all parameters in one process."""
        return "L-BFGS" if isinstance(self.optimizer, torch.optim.LBFGS) else None

    def is_elementwise(self) -> bool:
        """Whether it is known to update each element of a weight by itself."""
        kind = type(self.optimizer)
        return kind.__name__ in ELEMENTWISE and kind.__module__.startswith("torch.optim.")

    def slots(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors of its state, each with its parameter."""
        found = [(slot, parameter) for parameter, own in self.optimizer.state.items() for slot in own.values()]
        return [(slot, parameter) for slot, parameter in found if isinstance(slot, Tensor)]

    def shard(self, updates: Belongs) -> list[tuple[Tensor, Tensor]]:
        """Update only some parameters from now on. Gives the slots that it cannot drop, each with its parameter."""
        for parameter in [each for each in self.optimizer.state if not updates(each)]:
            del self.optimizer.state[parameter]
        return []

    def drop_state(self) -> None:
        """As far as it can. No step follows."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
