"""Taking a job's probe, and telling in words how two probes differ."""

import importlib.metadata
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.data.samples import copied
from outsize.memory.errors import BudgetError
from outsize.runtime import private
from outsize.runtime.reachable import reachable
from outsize.training.attributes.tracking import Change, apply, undoing
from outsize.training.attributes.undoing import undone
from outsize.training.attributes.values import SCALARS, pieces_of
from outsize.training.attributes.walk import Walk, is_used_up_by_reading, walk, weights_in
from outsize.training.identity import SCHEDULER
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.probing import forward
from outsize.training.probing.calls import Calls
from outsize.training.probing.samples import DataProbe, differing_fields, differing_in_series
from outsize.training.probing.settings import differing_layers, layer_settings, schedule_of
from outsize.training.probing.sketches import Sketch, are_close, sketch
from outsize.training.seeding import seeded

VERSION = 1
Probe = dict[str, Any]
_SOURCES = ("data", "validation data")
# As shares of the norm. Convolutions on a GPU round to ten bits by default.
_ON_ANOTHER_DEVICE, _OF_GRADIENTS, _OF_INITIAL_WEIGHTS, _OF_METRICS = 2e-2, 1e-3, 1e-3, 2e-2
_FIRST_ELEMENTS = 2**12


def take_probe(learner: Learner, changes: list[Change]) -> Probe:
    """All processes call it together, before the model is partitioned, and get the same.

    Args:
        changes: What the run has changed so far. The job's objects may have been trained in this very process, so
            these are taken back meanwhile.
    """
    job, model, strategy = learner.job, learner.model, learner.strategy
    found = walk(job, model, scheduler=learner.scheduler)
    with (
        warnings.catch_warnings(action="ignore"),
        learner.random_numbers_apart("probe"),
        undone(found),
    ):
        is_new = _builds_anew(job)
        apply(found, undoing(each for each in changes if not (is_new and _is_setting(each, found))), learner.gpu)
        found, changed = walk(job, model), {str(each.address) for each in changes}
        others = forward.made_up_attributes(found, learner).items()
        trained = set(map(id, learner.parameters))
        probe: Probe = {
            "version": VERSION,
            "software": _software(),
            "device": learner.gpu and _name_of(learner.gpu),
            "layers": layer_settings(found),
            "schedule": repr(schedule_of(learner.scheduler)) if learner.scheduler else None,
            "initial weights": _initial_weights(model) if is_new else None,
            "tensors": {name: _note_use([each]) for name, each in others if id(each) not in trained},
            "changed": sorted(changed),
        }
        sources = [DataProbe(each, model, strategy) for each in job.loading if each]
        for name, source, settings in zip(_SOURCES, sources, job.loading, strict=False):
            if settings and not (settings.is_evaluating and settings.share):
                with undone(found):
                    probe[name] = source.of_the_source() | {"batches": source.of_the_batches(_batch_size(learner))}
        probe["pass"] = pass_over(learner, sources[0], repeats=bool(probe["data"]["batches"]["series"]))
    return next(filter(None, strategy.gather(probe if sources[0].is_leading else None)))


def probe_differences(learner: Learner, was: Probe | None, now: Probe, changes: list[Change]) -> dict[str, str]:
    """In words, by their subjects. All processes call it together.

    What two probes of this job disagree on is chance, and does not count.
    """
    if not was or was["version"] != VERSION:
        return {}
    if found := _differences(was, now):
        for subject in _differences(now, take_probe(learner, changes)):
            found.pop(subject, None)
    if _has_other_initial_weights(was, now):
        with seeded(learner.job.seed):
            again = now | {"initial weights": _initial_weights(learner.job.build_model())}
        if not any(learner.strategy.gather(_has_other_initial_weights(now, again))):
            found["initial weights"] = "the model starts from other weights"
    return found


def pass_over(learner: Learner, source: DataProbe, *, repeats: bool = True) -> dict[str, Any] | None:
    """On as little as the job's code takes. `None` if it raises, as it then will in the first step.

    Args:
        repeats: The source gives the same batch every time.
    """
    settings, found = learner.job.loading[0], walk(learner.job, learner.model)
    if any(is_used_up_by_reading(each) for at, each in found.others.items() if not at.is_in_the_data):
        return None  # What it has given cannot be given back.

    def attempts() -> Iterator[tuple[Any, bool]]:
        few = next(source.batches(_batch_size(learner)))
        if (corner := forward.cropped(few)) is not few:
            yield corner, False
        yield few, False
        yield next(source.batches(settings.samples_per_batch)), True

    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        for batch, is_as_in_training in attempts():
            if settings.data_shard or not repeats:
                batch = forward.made_up(batch, keeps_integers=bool(settings.data_shard))
            try:
                given = {"batch": sketch(batch)}
                return given | forward.forward_pass(learner, copied(batch), in_own_precision=is_as_in_training)
            except BudgetError:
                break
            except Exception:  # It may take only its own size of images, or of batches.
                continue
    return None


def _batch_size(learner: Learner) -> int:
    return min(learner.job.loading[0].samples_per_batch, 2 if forward.is_large(learner.model) else 4)


def _differences(was: Probe, now: Probe) -> dict[str, str]:
    """In words, by their subjects."""
    is_same_software, found = was["software"] == now["software"], dict[str, str]()
    for name in (name for name in _SOURCES if name in was and name in now):
        found |= dict(_of_the_sources(name, was[name], now[name], is_same_software=is_same_software))
    if was["schedule"] != now["schedule"] and None not in (was["schedule"], now["schedule"]):
        found[SCHEDULER] = f"{SCHEDULER}'s function gives other factors"
    layers = list(differing_layers(was["layers"], now["layers"]))
    for name in (name for name in now["tensors"] if name in was["tensors"] and name not in now["changed"]):
        if not are_close(was["tensors"][name], now["tensors"][name], _OF_INITIAL_WEIGHTS):
            layers.append(f"{name} has other values")
    parts = {each: re.split(r"\W", each)[0] for each in layers}
    found |= {each: f"the {part} differs: {each}" for each, part in parts.items()}
    if was["pass"] and now["pass"]:
        is_same_machine = is_same_software and was["device"] == now["device"]
        passes = _of_the_passes(was["pass"], now["pass"], is_same_machine=is_same_machine)
        found |= {part: text for part, text in passes if part not in parts.values()}
    return found


def _of_the_sources(name: str, was: Probe, now: Probe, *, is_same_software: bool) -> Iterator[tuple[str, str]]:
    fields = differing_fields(was["columns"], now["columns"], is_same_software=is_same_software)
    fields += differing_in_series(was["samples"], now["samples"], is_same_software=is_same_software)
    before, after, subject = was["batches"], now["batches"], f"{name} in batches"
    if fields:
        yield name, f"the {name} differs in the samples' {_listed(fields)}"
    elif before["form"] == after["form"]:
        if fields := differing_in_series(before["series"], after["series"], is_same_software=is_same_software):
            yield subject, f"the {name} differs after the `transform` and the `collate_fn`, in its {_listed(fields)}"
        elif before["has_transform"] != after["has_transform"] and not (before["series"] and after["series"]):
            yield subject, f"the {name}'s `transform` is {'new' if after['has_transform'] else 'gone'}"


def _of_the_passes(was: Probe, now: Probe, *, is_same_machine: bool) -> Iterator[tuple[str, str]]:
    """The same calls are the same job, whatever rounding has made of them. Other calls are if they give the same."""
    if Sketch(*was["batch"]).outline != Sketch(*now["batch"]).outline:
        return
    can_compare, are_all_same = are_close(was["batch"], now["batch"]), True
    tolerance = 0 if is_same_machine else _ON_ANOTHER_DEVICE
    for name in forward.PARTS:
        before, after = Calls(**was[name]["calls"]), Calls(**now[name]["calls"])
        results, words = [Sketch(*each[name]["result"]) for each in (was, now)], after.other_functions(before)
        has_drawn = was[name]["has_drawn"] or now[name]["has_drawn"]
        can_compare &= (is_same_machine or not has_drawn) and any(each.is_finite for each in results)
        are_all_same &= (is_same := after.is_same_as(before))
        is_muted = before.is_muted and after.is_muted
        if is_same:
            continue
        # A model may choose its kernels by the device, and other calls then mean nothing.
        goes_by_calls = (not can_compare and name != forward.MODEL) or (is_same_machine and is_muted)
        if constant := after.other_constant(before):
            text = f"differs: {constant}"
        elif can_compare and not are_close(results[0], results[1], tolerance):
            text = "differs in what it gives" + f": {words}" * bool(words)
        elif goes_by_calls and words:
            text = f"differs: {words}"
        else:
            continue
        can_compare = False
        yield name, f"the {name} {text}"
    for name, value in now["metrics"].items() if can_compare and is_same_machine else ():
        if not math.isclose(was["metrics"].get(name, value), value, rel_tol=_OF_METRICS, abs_tol=_OF_METRICS**2):
            yield f"metric {name}", f"the metric {name!r:.60} differs"
    if can_compare and "gradients" in was and "gradients" in now:
        is_in_doubt = not are_all_same or (is_same_machine and now["gradients"]["has_own_backward"])
        old, new = was["gradients"]["result"], now["gradients"]["result"]
        if is_in_doubt and not are_close(old, new, 5 * tolerance + _OF_GRADIENTS):
            yield forward.MODEL, "the model or the loss differs in its gradients"


def _builds_anew(job: Job) -> bool:
    """Whether the job's seed fixes all of the model, since its function makes it from nothing."""
    return not any(isinstance(each, nn.Module | Tensor | np.ndarray) for _, each in reachable(job.model))


def _is_setting(change: Change, found: Walk) -> bool:
    """Whether it is a number in the model, so that a new model has the one that the user wants to start from."""
    holder = found.holders.get(change.way)
    is_in_a_module = change.address.is_in_the_model and holder and isinstance(holder.thing, nn.Module)
    return bool(is_in_a_module) and type(change.first) in SCALARS


def _initial_weights(model: nn.Module) -> Sketch:
    return _note_use([each for each in weights_in(model) if not nn.parameter.is_lazy(each)])


def _has_other_initial_weights(was: Probe, now: Probe) -> bool:
    """Another device or release of torch may draw others."""
    before, after = was["initial weights"], now["initial weights"]
    if not (before and after) or (was["software"], was["device"]) != (now["software"], now["device"]):
        return False
    return Sketch(*before).outline == Sketch(*after).outline and not are_close(before, after, _OF_INITIAL_WEIGHTS)


def _note_use(tensors: list[Tensor]) -> Sketch:
    """Of the first rows of each."""
    return sketch([next(pieces_of(each, _FIRST_ELEMENTS), None) for each in tensors if private.is_ordinary(each)])


def _software() -> list[str]:
    versions = [torch.backends.cpu.get_cpu_capability()]
    for package in ("torch", "numpy", "keras", "pillow"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return versions


def _name_of(gpu: torch.device) -> str:
    return torch.cuda.get_device_name(gpu) if gpu.type == "cuda" and torch.cuda.is_initialized() else gpu.type


def _listed(fields: list[str]) -> str:
    return " and ".join(f"{name!r:.40}" for name in list(dict.fromkeys(fields))[:4])
