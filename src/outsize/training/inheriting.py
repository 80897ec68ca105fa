"""Going on from a checkpoint with other settings. Loading it as it is would bring the old ones back."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from outsize.data.loading.loader import Loader
from outsize.training.attributes.walk import weights_in
from outsize.training.history import History
from outsize.training.identity import OPTIMIZER, SCHEDULER, TRAINED, setting_name
from outsize.training.learner import Learner


def built_before(learner: Learner, state: dict[str, Any], differing: set[str]) -> dict[str, Any]:
    """`as_built` for the job that saved that state, as far as the names of the facts that differ tell it."""
    built, is_rescheduled = learner.adapter.as_built(), any(name.startswith(SCHEDULER) for name in differing)
    has_other_slots = "groups" not in built and len(state["optimizer"].get("variables", ())) != built["kind"][1]
    if has_other_slots or any(name == OPTIMIZER or name.startswith(TRAINED) or "amsgrad" in name for name in differing):
        built["kind"] = None
    for number, group in enumerate(groups := built.get("groups", [])):
        for key in list(group):
            if setting_name(key, number, len(groups)) in differing or is_rescheduled:
                del group[key]
    return built


def numbers_in(learner: Learner) -> dict[int, Tensor]:
    """By their places, the model's saved tensors that are a single number and are not trained. They may be settings."""
    trained, weights = set(map(id, learner.parameters)), enumerate(weights_in(learner.model))
    return {at: w for at, w in weights if id(w) not in trained and not nn.parameter.is_lazy(w) and w.numel() == 1}


def fit_position(history: History, batches: Loader) -> None:
    """A loader with other batches begins the next epoch."""
    own, position = batches.state_dict(), history.position
    if position and position | {"epoch": 0, "batch": 0} != own:
        history.position = own | {"epoch": position["epoch"] + 1}


def keep_own_settings(state: dict[str, Any], built: dict[str, Any], learner: Learner, history: History) -> None:
    """Amend a learner's saved state. `built` is what `as_built` gave for the job that saved it."""
    is_same_kind = learner.adapter.as_built()["kind"] == built["kind"]
    is_scheduled = bool(learner.scheduler) and not isinstance(learner.scheduler, ReduceLROnPlateau)
    with warnings.catch_warnings(action="ignore"):  # That no step of the optimizer came first.
        for _ in range((history.epochs if learner.adapter.is_scheduled_by_epoch else history.step) * is_scheduled):
            learner.scheduler.step()  # type: ignore[union-attr]
    own = learner.state_dict()
    state["scheduler"], state["scaler"] = own["scheduler"], own["scaler"] and state["scaler"]
    if not is_same_kind:
        state["optimizer"] = own["optimizer"]
    else:
        learner.adapter.keep_own_settings(state["optimizer"], built, is_scheduled=is_scheduled)
