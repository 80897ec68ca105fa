"""Taking in labelled examples, learning from them in rounds, and deciding what goes live."""

import copy
import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from outsize.data.errors import some
from outsize.memory import room
from outsize.memory.budget import Budget
from outsize.runtime.log import logger
from outsize.serving import batch_trees
from outsize.serving.inference.batching import Batcher
from outsize.serving.inference.learning import gate
from outsize.serving.inference.learning.candidate import Candidate, Score
from outsize.serving.inference.learning.examples import TARGET, Examples
from outsize.serving.inference.metrics import Metrics
from outsize.serving.inference.protocol import Arrays, Refusal
from outsize.serving.inference.signature import spec_of
from outsize.serving.loaded_model import module_of
from outsize.training.card import Card
from outsize.weights.errors import ExchangeError
from outsize.weights.exchange.exchange import Exchange
from outsize.weights.exchange.place import Place
from outsize.weights.exchange.versions import Version

FORMAT_VERSION, _PROGRESS = 1, "learning.json"
_VERSIONS_KEPT, _ROUNDS_KEPT, _LEASE_SECONDS, _SECONDS_AFTER_A_FAILURE = 20, 100, 30, 10
_SHARE_OF_THE_ROOM, _MOST_WAITING = 8, 4
Spans = list[list[int]]  # The numbers of the first and the last file of each.


@dataclass(frozen=True)
class LearningOptions:
    """The options of `--learn`."""

    state: str
    every: int = 500
    steps: int = 300
    rate: float | None = None
    tolerance: float = 0.15


class OnlineTrainer:
    """Learns from posted examples, in rounds.

    Each version's details say which examples it has learned from, so that a rollback takes that back too.

    Attributes:
        go_live: Has the server pick up the newest version.
    """

    def __init__(self, learning_options: LearningOptions, batcher: Batcher, metrics: Metrics, scope: Budget) -> None:
        predictor, self._signature = batcher.predictor, batcher.signature
        if (job := predictor.job) is None or job.validation is None:
            raise ValueError("Learning needs the run's job, with `validation`. Give --job or --trust-code.")
        if (classes := Card.of(job).classes) and predictor.classes and classes != predictor.classes:
            raise ValueError(
                f"The model was trained on the classes {some(predictor.classes)}, and the job's data now has "
                f"{some(classes)}. Open that with `classes` set to the model's."
            )
        self._learning_options, self._metrics, self._scope, self._predictor = (
            learning_options,
            metrics,
            scope,
            predictor,
        )
        self._candidate = Candidate(job, copy.deepcopy(module_of(predictor, "Learning")), predictor.device)
        if (target := self._candidate.preprocessing.target()) is None:
            raise ValueError("Learning needs samples that are (input, target), or dicts with those keys.")
        if any(spec.datatype == "BYTES" for spec in self._signature.inputs):
            raise ValueError(
                "Learning stores examples as numbers, and this model takes text. Serve it without --learn."
            )
        is_grid = target.dim() > 1 and -1 in self._signature.inputs[0].shape[1:]
        self.specs = [*self._signature.inputs, spec_of(TARGET, target[None], list(range(target.dim() + 1)) * is_grid)]
        self.weights = Exchange(learning_options.state, keep=_VERSIONS_KEPT, lease=_LEASE_SECONDS)
        self.go_live: Callable[[], None] = lambda: None
        self._place, self._deciding, self._arrived = self.weights.catalog.place, threading.Lock(), threading.Event()
        self._is_busy = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Two servers would give two examples one number. One that has died elsewhere is waited for."""
        with self.weights.catalog.hold("server") as hold:
            deadline = time.monotonic() + 2 * _LEASE_SECONDS
            while "server" in hold.keys_of_others():
                if time.monotonic() > deadline:
                    raise ExchangeError(f"Another server is learning in {self._place}. Let this one --follow it.")
                logger.info(f"Waiting for another server to let go of {self._place}.")
                time.sleep(_LEASE_SECONDS / 6)
                hold.renew()
            self._examples, self._progress = Examples(self._place), read_progress(self._place)
            if not self.weights.latest():
                self.weights.publish(self._candidate.model, details={"learned": [], "parent": None, "best": None})
            yield

    # For the routes

    def store(self, arrays: Arrays) -> int:
        if spoiled := [name for name, each in arrays.items() if not np.isfinite(each).all()]:
            raise Refusal(f"{spoiled[0]!r} has values that are not finite.")
        shape, target = self._signature.outputs[0].shape, arrays[TARGET]
        classes = shape[-1 if self._predictor.has_channels_last else 1] if len(shape) == target.ndim + 1 else -1
        if target.dtype.kind in "iu" and classes > 1 and not 0 <= target.min() <= target.max() < classes:
            raise Refusal(
                f"The classes in {TARGET!r} go from 0 to {classes - 1}, not {target.min()} to {target.max()}."
            )
        try:
            count = self._examples.add(arrays)
        except OSError as error:
            raise Refusal(f"The examples are not stored. {error}", 503) from None
        self._metrics.examples.inc(count)
        self._arrived.set()
        return count

    def roll_back(self, wanted: Any) -> str:
        """The old weights become the newest version, so that a restart and any follower have them too."""
        with self._deciding:
            versions = {str(each.number): each for each in self.weights.versions()}
            number = str(next(reversed(versions.values())).details["parent"] if wanted is None else wanted)
            if number not in versions:
                raise Refusal(f"There is no such version to go back to. These are kept: {', '.join(versions)}.")
            self.weights.restore(versions[number])
            self.go_live()
        return self._predictor.version

    def status(self) -> dict[str, Any]:
        counts = {"examples": self._count(self._examples.numbers()), "waiting": self._count(self._waiting())}
        is_learning = self._is_busy or self._is_due()
        return {
            "model_version": self._predictor.version,
            **counts,
            "is_learning": is_learning,
            "rounds": self._progress["rounds"],
        }

    # In its own thread

    def run(self) -> NoReturn:
        with self._scope:
            while True:
                self._arrived.clear()
                if not self._is_due():
                    self._arrived.wait()
                    continue
                self._is_busy = True
                try:
                    self._round()
                except Exception as error:  # That is not the examples' fault.
                    logger.warning(f"Learning has to wait. {error}")
                    time.sleep(_SECONDS_AFTER_A_FAILURE)
                self._is_busy = False

    def _round(self) -> None:
        fresh, live = self._untried(), self.weights.latest(self._candidate.model)
        spans = [*self._progress["waiting"], [fresh[0], fresh[-1]]]
        assert live
        before: dict[str, Score] = {}
        after: dict[str, Score] = {}
        try:
            before, after = self._learn(spans, live)
            best = min(
                before[gate.VALIDATION].value, math.inf if live.details["best"] is None else live.details["best"]
            )
            verdict, reason = (
                gate.verdict(before, after, best, self._learning_options.tolerance)
                if gate.NEW in before
                else (gate.WAITING, "none is held out yet")
            )
        except (OSError, MemoryError):
            raise
        except Exception as error:
            verdict, reason = gate.SET_ASIDE, f"{type(error).__name__}: {error!s:.300}"
        with self._deciding:
            if self.weights.latest() != live:  # It was rolled back meanwhile.
                return
            if verdict == gate.LIVE:
                learned = [*live.details["learned"], *spans]
                details = {"learned": learned, "parent": live.number, "best": min(best, after[gate.VALIDATION].value)}
                self.weights.publish(self._candidate.model, details=details)
                self.go_live()
            scores = {name: [before[name].value, each.value] for name, each in after.items() if np.isfinite(each.value)}
            self._note({"files": spans[-1], "verdict": verdict, "reason": reason, "scores": scores})
        logger.info(f"{self._count(fresh):,} examples are {verdict}: {ascii(reason)[1:-1]}.")

    def _learn(self, spans: Spans, live: Version) -> tuple[dict[str, Score], dict[str, Score]]:
        numbers, most_bytes = self._within(spans), room.room_bytes() // _SHARE_OF_THE_ROOM
        earlier = sorted(set(self._within(live.details["learned"])) - set(numbers))
        (new, new_held), (old, old_held) = (
            map(self._samples, self._examples.read(each, most_bytes)) for each in (numbers, earlier)
        )
        held_out = {gate.NEW: new_held, gate.EARLIER: old_held, gate.VALIDATION: None}

        def scores() -> dict[str, Score]:
            return {name: score for name, each in held_out.items() if (score := self._candidate.score(each))}

        before = scores()
        self._candidate.train(
            [new, old], self._learning_options.steps, self._learning_options.rate, seed=len(self._progress["rounds"])
        )
        return before, scores()

    def _samples(self, examples: list[Arrays]) -> list[Any]:
        sample = self._candidate.preprocessing.sample
        return [sample(self._signature.inputs_from(each), batch_trees.as_tensors(each[TARGET])) for each in examples]

    def _is_due(self) -> bool:
        return self._count(self._untried()) >= self._learning_options.every

    def _untried(self) -> list[int]:
        return [each for each in self._examples.numbers() if each > self._progress["tried"]]

    def _waiting(self) -> list[int]:
        return self._within(self._progress["waiting"]) + self._untried()

    def _within(self, spans: Spans) -> list[int]:
        return [each for each in self._examples.numbers() if any(first <= each <= last for first, last in spans)]

    def _count(self, numbers: list[int]) -> int:
        return sum(self._examples.counts[each] for each in numbers)

    def _note(self, round_: dict[str, Any]) -> None:
        last, rounds = round_["files"][1], [*self._progress["rounds"], round_][-_ROUNDS_KEPT:]
        waiting = self._progress["waiting"]  # Those are not to blame if the round is set aside.
        if round_["verdict"] == gate.LIVE:
            waiting = []
        elif round_["verdict"] == gate.WAITING:
            waiting = [*waiting, round_["files"]][-_MOST_WAITING:]
        progress = {"outsize.learning": FORMAT_VERSION, "tried": last, "waiting": waiting, "rounds": rounds}
        self._place.write(_PROGRESS, json.dumps(progress).encode())
        self._progress = progress
        self._metrics.rounds.labels(round_["verdict"]).inc()


def read_progress(place: Place) -> dict[str, Any]:
    found = {"outsize.learning": FORMAT_VERSION, "tried": 0, "waiting": [], "rounds": []}
    with suppress(FileNotFoundError):
        try:
            found = json.loads(place.read(_PROGRESS, 2**24))
        except ValueError:
            raise ExchangeError(f"{_PROGRESS} in {place} is damaged. Delete it to judge all examples anew.") from None
    if found.get("outsize.learning") != FORMAT_VERSION:
        raise ExchangeError(f"{_PROGRESS} in {place} is of another version. Upgrade outsize to read it.")
    return found
