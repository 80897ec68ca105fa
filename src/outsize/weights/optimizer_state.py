"""The state of a user's own optimizer, of torch or of Keras, in the form that a run's checkpoint has."""

from collections.abc import Callable
from typing import Any

from torch import nn

from outsize.runtime.frameworks import framework_of
from outsize.weights.errors import WeightsError


def state_of(optimizer: Any) -> dict[str, Any]:
    if framework_of(optimizer).kind_of(optimizer) == "optimizer":
        return {"variables": [variable.value for variable in optimizer.variables]}
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"`optimizer` is one of torch or Keras, not an object of type {type(optimizer).__name__}.")
    return optimizer.state_dict()


def restorer(optimizer: Any, model: nn.Module, saved: dict[str, Any]) -> Callable[[], None]:
    """What gives the optimizer that state. If it does not fit, that is raised now, before anything has changed."""
    framework_of(optimizer).adapter_for(optimizer, model)  # This makes the slots of one that is not yet built.
    own = state_of(optimizer)
    if _outline(own) != _outline(saved):
        raise WeightsError("The saved state is of another kind of optimizer, or of other parameters. Leave it out.")

    def copy_variables() -> None:
        for variable, values in zip(own["variables"], saved["variables"], strict=True):
            variable.detach().copy_(values)

    return copy_variables if "variables" in own else lambda: optimizer.load_state_dict(saved)


def _outline(state: dict[str, Any]) -> list[Any]:
    if "variables" in state:
        return [each.shape for each in state["variables"]]
    kinds = ("betas", "momentum", "alpha", "rho", "lr_decay")
    return [(len(group["params"]), [kind for kind in kinds if kind in group]) for group in state["param_groups"]]
