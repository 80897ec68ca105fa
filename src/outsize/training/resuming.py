"""Going on from a checkpoint: whether it is this job's, and giving its state to the learner."""

from collections.abc import Callable
from typing import Any

from outsize.data.loading.loader import Loader
from outsize.training import inheriting
from outsize.training.attributes.tracking import Attributes, Change
from outsize.training.history import History, Monitor
from outsize.training.identity import differing_facts, differing_parameters, identity_of, is_of_the_optimizer, listed
from outsize.training.learner import Learner
from outsize.training.probing.probe import probe_differences, take_probe
from outsize.weights.checkpoints import Checkpoint
from outsize.weights.loading import load_some


class Resumption:
    """A job beside the checkpoint that it is to go on from, if there is one. It is made before the strategy begins.

    Attributes:
        identity: What the job's own checkpoints are to have.
        differences: From the checkpoint's job, in words.
        has_other_parameters: Then it cannot go on at all.
        has_other_scores: More differs than the optimizer, so the validations so far say nothing of later ones.
    """

    def __init__(
        self,
        learner: Learner,
        batches: Loader,
        watched: Monitor,
        checkpoint: Checkpoint | None,
        changes: list[Change],
        more_facts: dict[str, str] | None = None,
    ) -> None:
        """`changes` are those that the checkpoint has."""
        self._learner, self._batches, self.checkpoint, self._changes = learner, batches, checkpoint, changes
        self.identity = identity_of(learner, batches, watched)
        self.identity["facts"] |= more_facts or {}
        saved = checkpoint.read("job") if checkpoint else self.identity
        parameters, facts = differing_parameters(saved, self.identity), differing_facts(saved, self.identity)
        behaviour: dict[str, str] = {}
        if not parameters:
            self.identity["probe"] = take_probe(learner, self._changes)
            if checkpoint:
                behaviour = probe_differences(learner, saved.get("probe"), self.identity["probe"], self._changes)
        self._of_the_optimizer = set(filter(is_of_the_optimizer, facts | behaviour))
        self.differences = listed([*facts.values(), *parameters, *behaviour.values()])
        self.has_other_parameters = bool(parameters)
        self.has_other_scores = bool((facts | behaviour).keys() - self._of_the_optimizer)

    def resume(self, attributes: Attributes, say: Callable[[str], None]) -> History:
        checkpoint, learner = self.checkpoint, self._learner
        assert checkpoint
        history = History.from_state(checkpoint.read("history"))
        load_some(learner.model, checkpoint.weights_path, learner.strategy.holds)
        state: Any = checkpoint.read("learner", learner.state_dict(), without=learner.state_of_others())
        if self._of_the_optimizer:
            built = inheriting.built_before(learner, state, self._of_the_optimizer)
            inheriting.keep_own_settings(state, built, learner, history)
        learner.load_state_dict(state)
        inheriting.fit_position(history, self._batches)
        if self.has_other_scores:
            history.forget_best()
            history.is_validation_due &= learner.job.validation is not None
        if homeless := attributes.restore(self._changes, learner.gpu):
            say(f"The run has saved {', '.join(listed(list(map(str, homeless))))}, which this job no longer has.")
        self._changes = []
        return history
