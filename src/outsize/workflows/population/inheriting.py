"""Going on from another's checkpoint with other settings. Loading it as it is would bring the old ones back."""

import copy
import warnings
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from outsize.data.loading.loader import Loader
from outsize.training.history import History
from outsize.training.keras_optimizer import KerasOptimizer
from outsize.training.learner import Learner
from outsize.weights.checkpoints import Checkpoint
from outsize.weights.loading import load_weights


def as_built(learner: Learner) -> dict[str, Any]:
    """What the settings made of the optimizer, before any step."""
    if isinstance(optimizer := learner.optimizer, KerasOptimizer):
        return {"kind": [type(optimizer.inner).__name__, len(optimizer.inner.variables)]}
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    amsgrad = [group.get("amsgrad") for group in groups]  # It has a state of its own.
    return {"kind": [type(optimizer).__name__, sizes, amsgrad], "groups": copy.deepcopy(groups)}


def inherit(checkpoint: Checkpoint, learner: Learner, batches: Loader, *, has_new_settings: bool) -> History:
    history = History.from_state(checkpoint.read("history"))
    load_weights(learner.model, checkpoint.weights_path)
    state = checkpoint.read("learner", learner.state_dict())
    if has_new_settings:
        _keep_own_settings(state, checkpoint.read("built"), learner, history.step)
    learner.load_state_dict(state)
    own, position = batches.state_dict(), history.position
    if position and position | {"epoch": 0, "batch": 0} != own:  # Such as for another batch size.
        history.position = own | {"epoch": position["epoch"] + 1}
    return history


def _keep_own_settings(state: dict[str, Any], built_before: dict[str, Any], learner: Learner, step: int) -> None:
    is_same_kind = as_built(learner)["kind"] == built_before["kind"]
    is_scheduled = bool(learner.scheduler) and not isinstance(learner.scheduler, ReduceLROnPlateau)
    with warnings.catch_warnings(action="ignore"):  # That no step of the optimizer came first.
        for _ in range(step * is_scheduled):
            learner.scheduler.step()  # type: ignore[union-attr]
    own = learner.state_dict()
    state["scheduler"], state["scaler"] = own["scheduler"], own["scaler"] and state["scaler"]
    if not is_same_kind:
        state["optimizer"] = own["optimizer"]
    elif isinstance(learner.optimizer, KerasOptimizer):
        for at, variable in enumerate(learner.optimizer.inner.variables):
            if variable.name == "learning_rate":  # Its other settings are plain attributes.
                state["optimizer"]["variables"][at] = None
    else:
        groups = zip(
            state["optimizer"]["param_groups"], own["optimizer"]["param_groups"], built_before["groups"], strict=True
        )
        for saved, now, before in groups:  # Some optimizers keep counts and estimates there, which are to stay.
            is_new = {key: repr(value) != repr(before.get(key)) for key, value in now.items()}
            saved |= {key: value for key, value in now.items() if is_new[key] or (is_scheduled and key == "lr")}
