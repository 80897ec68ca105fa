"""The checks before a search: that the exchange holds its own population, and that members can be compared."""

from contextlib import ExitStack, suppress
from typing import Any

import torch

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget
from outsize.training.attributes import saving
from outsize.training.attributes.tracking import Change
from outsize.training.attributes.undoing import undone
from outsize.training.attributes.walk import walk
from outsize.training.learner import Learner
from outsize.training.model_setup import prepared_model
from outsize.training.probing import forward
from outsize.training.probing.probe import pass_over
from outsize.training.probing.samples import DataProbe
from outsize.training.probing.sketches import are_close
from outsize.training.resuming import Resumption
from outsize.training.seeding import seeded
from outsize.training.strategy import Strategy
from outsize.training.validating import evaluating
from outsize.weights.checkpoints import Checkpoint, open_checkpoint
from outsize.weights.exchange.exchange import Unreadable
from outsize.workflows.population.space import Settings
from outsize.workflows.population.worker import Search


def admitted(
    search: Search, trial: Settings, scope: Budget, device: torch.device | None, *, allow_changes: bool
) -> dict[str, Any]:
    """The identity that each version is to have: that of the job for one set of settings, which stands for all."""
    with ExitStack() as stack:
        checkpoint = _newest(search, stack)
        settings = checkpoint.read("job")["settings"] if checkpoint else trial
        found = _compared(search, settings, checkpoint, [], scope, device)
        if checkpoint and found.differences and (changes := saving.changes_in(checkpoint, Strategy())):
            found = _compared(search, settings, checkpoint, changes, scope, device)  # It may have run in this process.
    if found.differences and (found.has_other_parameters or not allow_changes):
        lines = "\n  ".join([f"{search.exchange} holds another population:", *found.differences])
        advice = " To go on with its members and their scores, say `allow_changes=True`."
        raise ValueError(f"{lines}\nGive this one an exchange of its own.{advice * (not found.has_other_parameters)}")
    return found.identity | {"settings": settings}


def require_one_loss(search: Search, trial: Settings, scope: Budget, device: torch.device | None) -> None:
    """Members that are compared by a loss which a setting changes would merely find the setting that makes it small."""
    if not (usual := _validation_pass(search, trial, scope, device)):
        return
    for name, settings in search.space.variations(trial):
        varied = _validation_pass(search, settings, scope, device)
        if varied and _gives_another_loss(usual, varied):
            raise ValueError(
                f"The setting {name!r:.60} changes the loss itself, so members cannot be compared by it. Give the job "
                'a metric, and name that in `minimize` or `maximize`. `minimize="loss"` compares by the loss anyway.'
            )


def _gives_another_loss(usual: dict[str, Any], varied: dict[str, Any]) -> bool:
    """For the same batch and the same output."""
    same = [are_close(usual[part]["result"], varied[part]["result"]) for part in forward.PARTS]
    return same == [True, True, False]


def _validation_pass(
    search: Search, settings: Settings, scope: Budget, device: torch.device | None
) -> dict[str, Any] | None:
    job = search.job_for(settings)
    with scope, seeded(job.seed):
        model, gpu = prepared_model(job, scope, device)
        with evaluating(model, job.loading[0].batch_transform), undone(walk(job, model)):
            return pass_over(Learner(job, model, gpu, apart=True), DataProbe(job.loading[0], model, Strategy()))


def _newest(search: Search, stack: ExitStack) -> Checkpoint | None:
    for version in sorted(search.standings().versions.values(), reverse=True):
        with suppress(Unreadable):
            checkpoint = open_checkpoint(stack.enter_context(search.exchange.open(version)), is_verified=True)
            return checkpoint if checkpoint.has("job") else None
    return None


def _compared(
    search: Search,
    settings: Settings,
    checkpoint: Checkpoint | None,
    changes: list[Change],
    scope: Budget,
    device: torch.device | None,
) -> Resumption:
    job = search.job_for(settings)
    facts = {f"the space of {name}": repr(axis) for name, axis in search.space.axes.items()}
    facts["the population's seed"] = repr(search.seed)
    with scope, seeded(job.seed):
        model, gpu = prepared_model(job, scope, device)
        learner = Learner(job, model.train(), gpu, apart=True)
        return Resumption(learner, loader_with(job.loading[0]), search.watched, checkpoint, changes, facts)
