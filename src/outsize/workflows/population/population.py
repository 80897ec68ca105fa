"""`population`."""

import copy
import dataclasses
import functools
import os
import random
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize.data.errors import check_count
from outsize.memory.budget import Budget, BudgetOptions, resolve
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.rank_context import Resources, launched
from outsize.training.attributes import saving
from outsize.training.history import Monitor
from outsize.training.job import Job
from outsize.training.model_setup import prepared_model
from outsize.training.seeding import seeded
from outsize.training.strategy import Strategy
from outsize.weights.checkpoints import open_checkpoint
from outsize.weights.exchange.exchange import Exchange, Unreadable, exchange_at
from outsize.weights.exchange.versions import Version
from outsize.weights.loading import load_weights
from outsize.workflows.population.checks import admitted, require_one_loss
from outsize.workflows.population.result import Population
from outsize.workflows.population.space import Settings, Space
from outsize.workflows.population.worker import Search, Worker

_MOST_MEMBERS, _MOST_ROUNDS = 1000, 5000


def population(
    make_job: Callable[[Settings], Job],
    space: Mapping[str, tuple[float, float] | list[Any]],
    *,
    exchange: Exchange | str | os.PathLike[str],
    steps: int,
    interval: int,
    members: int = 8,
    minimize: str | None = None,
    maximize: str | None = None,
    replace: float = 0.25,
    processes: int = 1,
    memory: int | str | Budget = "auto",
    device: str | torch.device | None = None,
    seed: int = 0,
    allow_changes: bool = False,
) -> Population:
    """Train many copies with different settings. Weak ones take over from strong ones, and vary their settings.

    ```python
    found = outsize.population(make_job, {"lr": (1e-4, 1.0)}, exchange="runs/search", steps=5000, interval=250)
    ```

    The same call, on any machine that reaches the exchange, joins in or goes on after a kill.

    Args:
        make_job: Takes a dict of settings, and returns a job with `validation`. It is called for each round.
        space: For each setting a range as a tuple, or choices as a list. A range above 0 is logarithmic, and one
            between two ints gives ints.
        exchange: Where the population lives: an `Exchange`, or its folder or URL.
        steps: For each member.
        interval: The steps of a round. After each, a member is validated, published and compared.
        members: There may be more or fewer of them than workers.
        minimize: The metric to compare by. By default the loss.
        maximize: In place of `minimize`.
        replace: The share of the members that counts as weak, and as strong. With 0, it is a random search.
        processes: The workers on this machine, each with a GPU or a share of the cores and of the memory.
        memory: A limit, as for `fit`.
        device: As for `fit`.
        seed: Fixes the first settings. With one worker, it fixes everything.
        allow_changes: Go on with the exchange's members and their scores although the job or the space has changed.

    Returns:
        A `Population`, with the best model and the settings that made it.

    Raises:
        ValueError: The exchange holds another job's population, or a setting changes the loss to compare by.
        FloatingPointError: Every round diverged.
    """
    for name, count in {"steps": steps, "interval": interval, "members": members, "processes": processes}.items():
        check_count(name, count, least=1)
    if members > _MOST_MEMBERS or steps > _MOST_ROUNDS * interval:
        raise ValueError(f"A population has at most {_MOST_MEMBERS:,} `members`, each of {_MOST_ROUNDS:,} rounds.")
    watched = Monitor.of(minimize, maximize)
    if not isinstance(replace, int | float) or not 0 <= replace <= 0.5:
        raise ValueError(f"`replace` is a share from 0 to 0.5, not {replace!r:.60}.")
    if not callable(make_job):
        raise TypeError("`make_job` is a function that takes a dict of settings and returns an outsize.Job.")
    shared = copy.copy(exchange_at(exchange))
    shared.keep = shared.keep and max(2, shared.keep)  # A donor may be a round ahead.
    search = Search(make_job, Space(space), shared, members, steps, interval, watched, replace, seed)
    scope, named = resolve(memory, device)
    trial, rank_info = search.space.drawn(random.Random(seed)), RankInfo.from_environment()
    with scope:
        model = _model_of_a_trial(search, trial)
    machine = Resources.of(BudgetOptions.of(memory), device, model, take_turns=False, timeout=0)
    del model
    own_device = None if rank_info or processes > 1 else named  # Otherwise the GPUs are the workers'.
    search = dataclasses.replace(
        search, identity=admitted(search, trial, scope, own_device, allow_changes=allow_changes)
    )
    if not (minimize or maximize) and not search.standings().rounds:
        require_one_loss(search, trial, scope, own_device)
    if rank_info:
        with machine.share_for(rank_info) as (scope, named):
            Worker(search, scope, named).work()
    elif processes == 1:
        Worker(search, scope, named).work()
    elif search.unfinished(search.standings()):
        with launched(functools.partial(_work, search), machine, processes, are_independent=True):
            pass
    return _result(search, scope, named)


def _model_of_a_trial(search: Search, settings: Settings) -> object:
    if isinstance(model := search.job_for(settings).model, nn.Module) and search.job_for(settings).model is model:
        raise ValueError("`make_job` gives every member the same module. Give the job a function that builds one.")
    return model


def _work(search: Search, machine: Resources, rank_info: RankInfo, folder: Path) -> None:
    with machine.share_for(rank_info) as (scope, gpu):
        Worker(search, scope, gpu).work()


def _model_of(search: Search, version: Version, scope: Budget, device: torch.device | None) -> nn.Module | None:
    job = search.job_for(version.settings)
    with scope, seeded(job.seed):
        try:
            with search.exchange.open(version) as folder:
                model, gpu = prepared_model(job, scope, device)
                load_weights(model, (checkpoint := open_checkpoint(folder, is_verified=True)).weights_path)
                saving.give_to_the_model(model, saving.changes_in(checkpoint, Strategy()), gpu)
        except Unreadable as error:
            warnings.warn(f"{error} The next best is taken.", stacklevel=4)
            return None
    return model


def _result(search: Search, scope: Budget, device: torch.device | None) -> Population:
    standings = search.standings()
    while (best := standings.best()) and (
        model := _model_of(search, standings.version_of(best), scope, device)
    ) is None:
        del standings.versions[best.member, best.number]
    if best is None or best.score is None or model is None:
        if search.unfinished(standings):
            raise KeyboardInterrupt
        raise FloatingPointError("Every round diverged. Narrow the `space`, and give the search a new exchange.")
    return Population(
        model=model,
        score=best.score,
        metric=search.watched.name,
        settings=best.settings,
        lineage=standings.lineage(best),
        rounds=[each for rounds in standings.rounds.values() for each in rounds],
        version=standings.version_of(best),
        is_complete=not search.unfinished(standings),
        _space=search.space,
    )
