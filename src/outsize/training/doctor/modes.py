"""Whether the model that is evaluated is the one that was trained."""

from typing import Any

import torch
from torch import nn

from outsize.runtime.frameworks import framework_of
from outsize.training import norm_statistics
from outsize.training.doctor.experiment import Experiment
from outsize.training.doctor.findings import Finding
from outsize.training.doctor.watching import watching
from outsize.training.learner import Learner
from outsize.training.validating import evaluating

_BATCHES_TO_AVERAGE = 12
# Running statistics with this much of each batch, or less, take thousands of steps to settle.
_SLUGGISH = 0.002


def check_modes(experiment: Experiment) -> list[Finding]:
    start = experiment.loss(experiment.fresh())
    learner, _ = experiment.train(experiment.factor)
    norms, dropping = _norms_and_dropout(experiment, learner)
    if dropping:
        message = f"After `eval()`, {dropping} still drops values, so one input gives other results each time."
        return [
            Finding("train-eval-gap", message, "Use `nn.Dropout`, or pass `training=self.training` to the function.")
        ]

    with evaluating(experiment.model):
        evaluated = experiment.loss(learner)
    trained = experiment.loss(learner)
    allowed = trained + max(0.25 * abs(trained), 0.15 * abs(start))
    if not evaluated > allowed:
        return []
    # Statistics always lag behind in so short a run, so only a gap that remains without the lag counts.
    _average_statistics(experiment, learner, norms)
    with evaluating(experiment.model):
        settled = experiment.loss(learner)
    seen = f"On the same batches, the loss is {trained:.3g} in training mode and {evaluated:.3g} in evaluation mode"
    if settled > allowed:
        fix = "Look at what the model does only in training mode."
        if norms:
            seen += f", or {settled:.3g} with batch norm's statistics brought up to date"
            fix = "Shuffle the data and use larger batches, or replace batch norm with GroupNorm."
        return [Finding("train-eval-gap", f"{seen}.", fix)]
    if sluggish := next((norm for norm in norms if _share_of_a_batch(norm) <= _SLUGGISH), None):
        message = (
            f"{seen}. With a momentum of {sluggish.momentum:g}, the statistics of {experiment.layers.name(sluggish)} "
            f"lag behind by thousands of steps. Brought up to date, they give {settled:.3g}."
        )
        return [Finding("train-eval-gap", message, f"Set the momentum to {framework_of(sluggish).momentum(0.1):g}.")]
    return []


def _norms_and_dropout(experiment: Experiment, learner: Learner) -> tuple[list[Any], str | None]:
    norms: dict[int, nn.Module] = {}
    dropping: list[str] = []

    def look(name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        layer = experiment.layers.innermost
        if "dropout" in name and kwargs.get("training") and kwargs.get("p"):
            dropping.append(experiment.layers.name(layer))
        if (
            hasattr(layer, "momentum")
            and getattr(layer, "running_mean", getattr(layer, "moving_mean", None)) is not None
        ):
            norms[id(layer)] = layer

    with evaluating(experiment.model), torch.no_grad(), watching(experiment, look):
        learner.evaluate(next(experiment.some(1)))
    return list(norms.values()), next(iter(dropping), None)


def _share_of_a_batch(norm: Any) -> float:
    return 1.0 if norm.momentum is None else framework_of(norm).momentum(norm.momentum)


def _average_statistics(experiment: Experiment, learner: Learner, norms: list[Any]) -> None:
    stride = max(1, len(experiment.batches) // _BATCHES_TO_AVERAGE)
    batches = experiment.some(min(_BATCHES_TO_AVERAGE, experiment.steps), experiment.batches[::stride])
    norm_statistics.average(norms, batches, learner.evaluate, lambda batch: 1)
