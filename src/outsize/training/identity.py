"""What makes two jobs the same, so that one may go on from the other's checkpoint."""

import re
from collections import Counter
from typing import Any

from torch import nn

from outsize.data.loading.loader import Loader
from outsize.nn.keras_models import is_keras, weights_of
from outsize.training.history import Watched
from outsize.training.keras_optimizer import KerasOptimizer
from outsize.training.learner import Learner

# These choose a kernel, and a run may move to another device.
_KERNEL_OPTIONS = ("params", "foreach", "fused", "capturable", "differentiable", "name")
_LOADER_NAMES = {"samples": "the number of samples", "by_length": "grouping by length"}
_MOST_LISTED = 10


def identity_of(learner: Learner, batches: Loader, watched: Watched) -> dict[str, Any]:
    """Taken before the first step, while the optimizer has its first settings."""
    model, optimizer = learner.model, learner.optimizer
    parameters = weights_of(model) if is_keras(model) else dict(model.named_parameters())
    if isinstance(optimizer, KerasOptimizer):
        optimizer, groups = optimizer.inner, [optimizer.inner.get_config()]
    else:
        groups = optimizer.param_groups
    order = {key: value for key, value in batches.state_dict().items() if key not in ("version", "epoch", "batch")}
    facts = {
        "the optimizer": type(optimizer).__name__,
        "the tensors that it trains": [len(group["params"]) for group in learner.optimizer.param_groups],
        "the scheduler": learner.scheduler and type(learner.scheduler).__name__,
        "the best validation": f"the {'highest' if watched.is_maximized else 'lowest'} {watched.name}",
        **{_LOADER_NAMES.get(key, key): value for key, value in order.items()},
    }
    facts["seed"] = " and ".join(dict.fromkeys(map(str, [learner.job.seed, order["seed"]])))
    for number, group in enumerate(groups):
        for name, value in group.items():
            if name not in _KERNEL_OPTIONS and isinstance(value, int | float | str | tuple):
                facts[f"the optimizer's {name}" + f" in group {number}" * (len(groups) > 1)] = repr(value)
    for name, value in (learner.scheduler.state_dict() if learner.scheduler else {}).items():
        if not name.startswith("_") and isinstance(value, int | float | str | Counter):
            facts[f"the scheduler's {name}"] = repr(value)
    shapes = {name: None if nn.parameter.is_lazy(each) else list(each.shape) for name, each in parameters.items()}
    return {"facts": facts, "parameters": {re.sub(r"\b_orig_mod\.", "", name): each for name, each in shapes.items()}}


def differences(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """A setting that only one has is a newer library's."""
    was, now = saved["facts"], own["facts"]
    found = [f"{name} was {was[name]} and is {now[name]}" for name in now if was.get(name, now[name]) != now[name]]
    was, now = saved["parameters"], own["parameters"]
    for name in was | now:
        if name not in was or name not in now:
            found.append(f"the parameter {name!r:.120} is {'new' if name in now else 'gone'}")
        elif was[name] != now[name] and None not in (was[name], now[name]):
            found.append(f"the parameter {name!r:.120} was {was[name]} and is {now[name]}")
    if list(was) != list(now) and was.keys() == now.keys():
        found.append("the parameters are in another order")
    return found[:_MOST_LISTED] + [f"and {len(found) - _MOST_LISTED:,} more"] * (len(found) > _MOST_LISTED)
