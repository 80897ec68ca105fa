"""The checks in their order. One that finds a cause ends those that would only see its effects."""

import itertools
import time
from typing import Any

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.training.doctor import flow, learning, modes, speed, wiring
from outsize.training.doctor.bench import Bench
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
    bench = Bench(job, model, gpu, batches, deadline)
    with bench.borrowed():
        found = wiring.check_wiring(bench)
        if found:
            bench.notes.append("The experiments on learning were left out. Run this again after the fix.")
        else:
            found += _check_learning(bench)
        if not any(finding.code in _FATAL for finding in found):
            found += speed.check_loops(bench)
            if bench.has_time:
                found += speed.check_input_speed(bench, seconds / 8)
    return Findings(found, bench.notes)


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


def _check_learning(bench: Bench) -> list[Finding]:
    started = time.monotonic()
    bench.train(1, steps=2)
    step_seconds = (time.monotonic() - started) / 2
    bench.steps = max(1, min(_MOST_STEPS, int((bench.deadline - time.monotonic()) / _TRAININGS / step_seconds)))
    can_train = bench.steps >= _FEWEST_STEPS

    found = learning.check_input_scale(bench) if can_train else []
    if dead := flow.check_dead_units(bench, bench.fresh(), "From the start"):
        return found + dead
    gradients = flow.Gradients(bench)
    if cut := gradients.check():
        return found + cut
    if not can_train:
        minutes = round((_FEWEST_STEPS * _TRAININGS + 20) * step_seconds / 60) + 1
        bench.notes.append(
            f"A step takes {step_seconds:.1f} s, so the input's scale, the learning rate and evaluation mode were not "
            f"tried. That needs a `max_time` of about {minutes}min."
        )
        return found
    found += learning.check_learning(bench, gradients)
    return found if any(finding.code in _FATAL for finding in found) else found + modes.check_modes(bench)
