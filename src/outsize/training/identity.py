"""The settings and the parameters by which two jobs are the same, so that one may go on from the other's checkpoint."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from outsize.data.loading.loader import Loader
from outsize.runtime.frameworks import framework_of
from outsize.training.history import Monitor
from outsize.training.learner import Learner

# These choose a kernel, and a run may move to another device.
_KERNEL_OPTIONS = ("params", "foreach", "fused", "capturable", "differentiable", "name")
_LOADER_NAMES = {"samples": "the number of samples", "by_length": "grouping by length"}
_MOST_LISTED = 10
OPTIMIZER, SCHEDULER, TRAINED = "the optimizer", "the scheduler", "the tensors that it trains"


def identity_of(learner: Learner, batches: Loader, watched: Monitor) -> dict[str, Any]:
    """Taken before the first step, while the optimizer has its first settings."""
    job, model, optimizer = learner.job, learner.model, learner.optimizer
    parameters = framework_of(model).named_weights(model)
    places = {id(each): at for at, each in enumerate(parameters.values())}
    trained = [[places.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
    kind, groups = learner.adapter.described()
    order = {key: value for key, value in batches.state_dict().items() if key not in ("version", "epoch", "batch")}
    loading, held_out = job.loading
    facts = {
        OPTIMIZER: kind,
        TRAINED: list(map(len, trained)),
        f"{TRAINED}, as a checksum,": f"{zlib.crc32(repr(trained).encode()):08x}",
        SCHEDULER: learner.scheduler and type(learner.scheduler).__name__,
        "the best validation": f"the {'highest' if watched.is_maximized else 'lowest'} {watched.name}",
        **{_LOADER_NAMES.get(key, key): value for key, value in order.items()},
        "the parameters' type": " and ".join(sorted({str(each.dtype) for each in parameters.values()})),
        f"{SCHEDULER}'s interval": "an epoch" if learner.adapter.is_scheduled_by_epoch else "a step",
        "gradient_accumulation_steps": job.gradient_accumulation_steps,
        "drop_last": bool(loading.drop_last),
        "clip_norm": job.clip_norm and float(job.clip_norm),
        "precision": job.precision,
        "the validation data": held_out and ("a stream" if held_out.samples.stream else _count(held_out)),
    }
    facts["seed"] = " and ".join(dict.fromkeys(map(str, [job.seed, order["seed"]])))
    for name, each in {"the sampler": loading, "the validation's sampler": held_out}.items():
        if each and each.draws and (checksum := each.draws.checksum(each.seed, len(each.samples))):
            facts[f"{name}'s first epoch, as a checksum,"] = checksum
    for number, group in enumerate(groups):
        facts |= {setting_name(k, number, len(groups)): v for k, v in group.items() if k not in _KERNEL_OPTIONS}
    facts |= _settings_of(learner.scheduler.state_dict() if learner.scheduler else {}, f"{SCHEDULER}'s ")
    shapes = {name: None if nn.parameter.is_lazy(each) else list(each.shape) for name, each in parameters.items()}
    return {"facts": facts, "parameters": {re.sub(r"\b_orig_mod\.", "", name): each for name, each in shapes.items()}}


def setting_name(name: str, group: int, groups: int) -> str:
    """Among the facts, for a setting of the optimizer."""
    return f"{OPTIMIZER}'s {name}" + f" in group {group}" * (groups > 1)


def is_of_the_optimizer(fact: str) -> bool:
    return fact.startswith((OPTIMIZER, SCHEDULER, TRAINED))


def differing_facts(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """In words, by their names. A setting that only one has is a newer library's."""
    was, now = saved["facts"], own["facts"]
    names = [name for name in now if was.get(name, now[name]) != now[name]]
    return {name: f"{name} was {was[name]!s:.200} and is {now[name]!s:.200}" for name in names}


def differing_parameters(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    was, now, found = saved["parameters"], own["parameters"], []
    for name in was | now:
        if name not in was or name not in now:
            found.append(f"the parameter {name!r:.120} is {'new' if name in now else 'gone'}")
        elif was[name] != now[name] and None not in (was[name], now[name]):
            found.append(f"the parameter {name!r:.120} was {was[name]} and is {now[name]}")
    if list(was) != list(now) and was.keys() == now.keys():
        found.append("the parameters are in another order")
    return found


def listed(lines: list[str]) -> list[str]:
    """The first few, and how many more there are."""
    return lines[:_MOST_LISTED] + [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)


def _count(settings: Any) -> str:
    return f"{settings.order().samples:,} samples" + " that are held out" * bool(settings.share)


def _settings_of(state: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Of a scheduler, and of those that it chains."""
    for name, value in state.items():
        if name == "_schedulers":
            for at, inner in enumerate(value):
                yield from _settings_of(inner, f"{prefix}part {at + 1}: ")
        elif name == "_milestones" or (not name.startswith("_") and isinstance(value, int | float | str | Counter)):
            yield prefix + name.lstrip("_"), repr(value)
