"""A worker: it claims the member that is furthest behind, trains it for a round, and publishes it."""

import functools
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from outsize.data.loading.loader import Loader
from outsize.memory.budget import Budget
from outsize.runtime.log import logger
from outsize.training import inheriting
from outsize.training.attributes import saving
from outsize.training.attributes.tracking import Attributes
from outsize.training.attributes.walk import weights_in
from outsize.training.checkpointing import Checkpointer
from outsize.training.history import History, Monitor
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.strategy import Strategy
from outsize.weights.checkpoints import open_checkpoint
from outsize.weights.errors import WeightsError
from outsize.weights.exchange.exchange import Exchange, Unreadable, publish_checkpoint
from outsize.weights.exchange.versions import Version, finite_score
from outsize.weights.loading import load_weights
from outsize.workflows.fit_locally import FitOptions, train
from outsize.workflows.population.rounds import Round, Standings, details_of, name_of
from outsize.workflows.population.space import Settings, Space

_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Search:
    """The arguments of `population` that all its workers have in common, and the identity of its job."""

    make_job: Callable[[Settings], Job]
    space: Space
    exchange: Exchange
    members: int
    steps: int
    interval: int
    watched: Monitor
    replace: float
    seed: int
    identity: dict[str, Any] = field(default_factory=dict)

    def standings(self) -> Standings:
        return Standings(self.exchange.versions(), self.watched, set(self.space.axes))

    def unfinished(self, standings: Standings) -> list[int]:
        """Those that are furthest behind come first. Starting anew gives a member no more steps."""
        left = [each for each in range(self.members) if standings.cost(each) < self.steps]
        left = [each for each in left if not standings.count(each) or standings.rounds[each][-1].step < self.steps]
        return sorted(left, key=standings.cost)

    def job_for(self, settings: Settings) -> Job:
        if not isinstance(job := self.make_job(dict(settings)), Job):
            raise TypeError(f"`make_job` has to return an outsize.Job, not an object of type {type(job).__name__}.")
        if job.validation is None:
            raise ValueError("Members are compared by their validation. Give the job `validation`.")
        return job


class Worker:
    """One of a population's workers."""

    def __init__(self, search: Search, scope: Budget, device: torch.device | None) -> None:
        self._search, self._scope, self._device = search, scope, device
        self._unreadable: set[Version] = set()
        self._is_interrupted = False

    def work(self) -> None:
        """Until all members are done, or Ctrl-C. It stays to the end, in case another worker dies."""
        search, chance = self._search, random.SystemRandom()
        with suppress(KeyboardInterrupt):
            while not self._is_interrupted and (left := search.unfinished(standings := search.standings())):
                if not any(self._train_if_free(member, standings.count(member)) for member in left):
                    time.sleep(_SECONDS_BETWEEN_LOOKS * chance.uniform(0.5, 1.5))

    def _train_if_free(self, member: int, count: int) -> bool:
        """Of two who claim it at once, at least one sees the other and steps back."""
        with self._search.exchange.catalog.hold(name_of(member)) as claim:
            if name_of(member) in claim.keys_of_others():
                return False
            if (standings := self._search.standings()).count(member) == count:
                self._train(member, standings)
            return True

    def _train(self, member: int, standings: Standings) -> None:
        search, rounds = self._search, standings.rounds.get(member, [])
        parent, settings = self._choose(member, standings)
        version, start = (standings.version_of(parent), parent.step) if parent else (None, 0)
        cost = min(search.interval, search.steps - start, search.steps - standings.cost(member))
        begun = Round(
            member, len(rounds) + 1, start, cost, None, settings, (parent.member, parent.number) if parent else None
        )
        fit_options = FitOptions(
            steps=start + cost,
            validate_every=search.interval,
            minimize=None if search.watched.is_maximized else search.watched.name,
            maximize=search.watched.name if search.watched.is_maximized else None,
            checkpointer=functools.partial(_RoundCheckpointer, search, rounds, begun, version),
        )
        try:
            run = train(search.job_for(settings), fit_options, self._scope, self._device, Strategy())
            self._is_interrupted = run.stop_reason == "interrupted"
        except Unreadable as error:
            assert version
            if search.exchange.catalog.has(version):
                self._unreadable.add(version)
                logger.warning(f"{error} It is passed over.")

    def _choose(self, member: int, standings: Standings) -> tuple[Round | None, Settings]:
        """Whose weights it goes on with, and with which settings."""
        search, rounds = self._search, standings.rounds.get(member, [])
        generator = random.Random(f"{search.seed},{member},{len(rounds)}")

        def is_usable(each: Round) -> bool:
            version = standings.versions.get((each.member, each.number))
            is_sound = each.score is not None and version is not None and version not in self._unreadable
            return is_sound and each.step < search.steps

        if rounds and (donor := standings.donor_for(rounds[-1], search.replace, generator)) and is_usable(donor):
            return donor, search.space.nudged(donor.settings, generator)
        if rounds and rounds[-1].score is not None and (own := next(filter(is_usable, reversed(rounds)), None)):
            return own, own.settings
        return None, search.space.drawn(generator)


class _RoundCheckpointer(Checkpointer):
    """A checkpointer that reads a round's start from one version, and writes its end into one."""

    def __init__(
        self,
        search: Search,
        earlier: list[Round],
        begun: Round,
        version: Version | None,
        learner: Learner,
        batches: Loader,
    ) -> None:
        super().__init__(logger.info)
        self._search, self._earlier, self._begun, self._version = search, earlier, begun, version
        self._learner, self._batches = learner, batches
        numbers = {at: each.item() for at, each in inheriting.numbers_in(learner).items()}
        self._built, self._attributes = learner.adapter.as_built() | {"numbers": numbers}, Attributes(learner)
        own = set(map(id, weights_in(learner.model)))
        self._outside = [(each, each.detach().clone()) for each in learner.parameters if id(each) not in own]

    def resume(self) -> History:
        if self._version is None:
            return History()
        with self._search.exchange.open(self._version) as folder:
            checkpoint, learner = open_checkpoint(folder, is_verified=True), self._learner
            try:
                load_weights(learner.model, checkpoint.weights_path)
            except WeightsError as error:
                error.add_note("Members take over each other's weights, so no setting may change the model's shapes.")
                raise
            history = History.from_state(checkpoint.read("history"))
            state = checkpoint.read("learner", learner.state_dict())
            if self._begun.settings != self._version.settings:
                inheriting.keep_own_settings(state, built := checkpoint.read("built"), learner, history)
                for at, number in inheriting.numbers_in(learner).items():
                    if number.item() == built.get("numbers", {}).get(at):  # Training has not changed it.
                        number.detach().fill_(self._built["numbers"].get(at, number.item()))
            learner.load_state_dict(state)
            self._attributes.restore(saving.changes_in(checkpoint, learner.strategy), learner.gpu)
        inheriting.fit_position(history, self._batches)
        return history

    def finish(self, history: History, reason: str) -> None:
        if reason != "interrupted" and history.step in history.validations:  # Ctrl-C may cut the last one short.
            self._publish(history, finite_score(history.validations[history.step][self._search.watched.name]))
        self._rewind()

    def give_up(self, history: History, cause: str) -> None:
        self._publish(history, None)
        self._rewind()

    def _rewind(self) -> None:
        """`make_job` may give every member the same loss or transform, and the next one is to find it as new."""
        self._attributes.rewind()
        for parameter, first in self._outside:
            parameter.detach().copy_(first)

    def _publish(self, history: History, score: float | None) -> None:
        watched, ended = self._search.watched, replace(self._begun, step=history.step, score=score)
        draft = Version(
            number=0,
            token="",
            name=name_of(ended.member),
            step=history.step,
            score=score,
            higher_is_better=watched.is_maximized,
            settings=self._begun.settings,
            details=details_of([*self._earlier, ended], watched),
        )
        parts = {
            "job": self._search.identity,
            "learner": self._learner.state_dict(),
            "history": history.state_dict(),
            "built": self._built,
            saving.PART: [saving.as_state(self._attributes.changes(), self._learner.strategy)],
        }
        publish_checkpoint(self._search.exchange, draft, self._learner.weights(history.step), parts)
        if not self._earlier and not ended.member and (advice := self._attributes.unsaved()):
            self.say(advice)
        self.say(ended.line(watched.name))
