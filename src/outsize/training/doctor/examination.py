"""The checks in their order. One that finds a cause ends those that would only see its effects."""

import itertools
import time
from typing import Any

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.training.doctor import flow, learning, modes, speed, wiring
from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding, Findings
from outsize.training.job import Job
from outsize.training.losses import outcome_of
from outsize.training.validating import evaluating

_FEWEST_STEPS, _MOST_STEPS = 12, 60
# About how many short trainings an examination takes.
_TRAININGS = 9
_FATAL = ("label-range", "non-finite", "no-gradient")


def examine(job: Job, model: nn.Module, gpu: torch.device | None, seconds: float) -> Findings:
    deadline = time.monotonic() + seconds
    batches = _first_batches(job, gpu, seconds / 8)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        with evaluating(model), torch.no_grad():
            outcome_of(job, model, batches[0])
    experiment = Experiment(job, model, gpu, batches, deadline)
    with experiment.borrowed():
        found = wiring.check_wiring(experiment)
        if found:
            experiment.notes.append("The experiments on learning were left out. Run this again after the fix.")
        else:
            found += _check_learning(experiment)
        if not any(finding.code in _FATAL for finding in found):
            found += speed.check_loops(experiment)
            if experiment.has_time:
                found += speed.check_input_speed(experiment, seconds / 8)
    return Findings(found, experiment.notes)


def _first_batches(job: Job, gpu: torch.device | None, seconds: float) -> list[Any]:
    batches, deadline = [], time.monotonic() + seconds
    with loader_with(job.loading[0], device=gpu or job.loading[0].device, keep=False) as loader:
        for batch in itertools.islice(loader, _MOST_STEPS):
            batches.append(batch)
            if time.monotonic() > deadline:
                break
    if not batches:
        raise ValueError("`data` gave no batch. Check the path or the filter that made it.")
    return batches


def _check_learning(experiment: Experiment) -> list[Finding]:
    started = time.monotonic()
    experiment.train(1, steps=2)
    step_seconds = (time.monotonic() - started) / 2
    experiment.steps = max(
        1, min(_MOST_STEPS, int((experiment.deadline - time.monotonic()) / _TRAININGS / step_seconds))
    )
    can_train = experiment.steps >= _FEWEST_STEPS

    found = learning.check_input_scale(experiment) if can_train else []
    if dead := flow.check_dead_units(experiment, experiment.fresh(), "From the start"):
        return found + dead
    gradients = flow.Gradients(experiment)
    if cut := gradients.check():
        return found + cut
    if not can_train:
        minutes = round((_FEWEST_STEPS * _TRAININGS + 20) * step_seconds / 60) + 1
        experiment.notes.append(
            f"A step takes {step_seconds:.1f} s, so the input's scale, the learning rate and evaluation mode were not "
            f"tried. That needs a `max_time` of about {minutes}min."
        )
        return found
    found += learning.check_learning(experiment, gradients)
    return found if any(finding.code in _FATAL for finding in found) else found + modes.check_modes(experiment)
