"""`Callback`: code of the user's that hears how a run goes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from outsize.data.errors import some
from outsize.data.wrappers import classes_of
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.training.stopping import Stopping
from outsize.training.unchanged import unchanged


@dataclass
class Progress:
    """What a callback is told.

    Attributes:
        model: With `shard` or `stages`, it has only this process's part of the weights.
        step: The steps that were taken, over all calls of `fit`.
        epoch: The epochs that have ended.
        run_dir: As `fit` was given it.
        classes: The names of the targets 0, 1, 2 and so on, if the data has them.
        should_stop: Set it to end the run, as Ctrl-C would. Several processes may take one more step.
    """

    model: nn.Module = field(repr=False)
    step: int
    epoch: int
    run_dir: Path | None
    classes: list[str] | None = None
    should_stop: bool = False


class Callback:
    """The base of the `callbacks` of `fit`.

    Of several processes, only the first one calls them. It has a copy, and none of the caller's global state,
    and must not change the model. If one calls `model.eval()`, that lasts until it returns.

    ```python
    class ToMlflow(outsize.Callback):
        def __init__(self):
            self.run_id = mlflow.active_run().info.run_id

        def on_train_batch_end(self, progress, logs):
            mlflow.log_metrics(logs, progress.step, run_id=self.run_id)
    ```
    """

    def on_train_begin(self, progress: Progress) -> None:
        """In each call of `fit`, once it has resumed."""

    def on_train_batch_end(self, progress: Progress, logs: dict[str, float]) -> None:
        """After each step, with its `loss`, that loss's parts, and the `learning_rate` of the next."""

    def on_epoch_end(self, progress: Progress, logs: dict[str, float]) -> None:
        """With the epoch's mean `loss`. Its validation comes afterwards."""

    def on_validation_batch_end(self, progress: Progress, input: Any, output: Any, target: Any) -> None:
        """For each batch that the first process validates on. What a `step` does not return is `None`."""

    def on_validation_end(self, progress: Progress, logs: dict[str, float]) -> None:
        """With the loss and the metrics, whose names begin with `val_`."""

    def on_train_end(self, progress: Progress) -> None:
        """After the last checkpoint."""


def checked(callbacks: Any) -> tuple[Callback, ...]:
    if not isinstance(callbacks, list | tuple) or not all(isinstance(each, Callback) for each in callbacks):
        raise TypeError(
            f"`callbacks` is a list of outsize.Callback, not {callbacks!r:.80}. Those of Keras or Lightning need "
            "their own loops, which run inside a budget too."
        )
    return tuple(callbacks)


class Callbacks:
    """Calls those of a run. The random numbers that they draw do not change the training's."""

    def __init__(
        self, callbacks: Sequence[Callback], learner: Learner, stopping: Stopping, run_dir: Path | None
    ) -> None:
        self._callbacks = () if learner.strategy.rank else callbacks
        self._learner, self._stopping, self._run_dir = learner, stopping, run_dir
        model, trained = learner.model, set(map(id, learner.parameters))
        named = model.named_parameters() if self._callbacks else ()
        self._frozen = {name: each for name, each in named if not each.requires_grad and id(each) not in trained}
        self._classes = classes_of(learner.job.loading[0].samples.source) if self._callbacks else None

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, event: str, history: History, *arguments: Any) -> None:
        listening = [each for each in self._callbacks if getattr(type(each), event) is not getattr(Callback, event)]
        for callback in listening:
            progress = Progress(self._learner.model, history.step, history.epochs, self._run_dir, self._classes)
            is_shared = self._learner.strategy.size > 1 and event != "on_train_end"
            with (
                self._learner.random_numbers_apart(f"{event},{history.step}"),
                unchanged(progress.model, type(callback).__name__) if is_shared else nullcontext(),
                _in_the_same_mode(progress.model),
            ):
                getattr(callback, event)(progress, *arguments)
            self._stopping.is_interrupted |= progress.should_stop
            thawed = [name for name, each in self._frozen.items() if each.requires_grad]
            if thawed and event != "on_train_end":
                raise ValueError(
                    f"{type(callback).__name__} has unfrozen {some(thawed)}, which the optimizer does not have. "
                    "Call `fit` once for each phase, and unfreeze between the calls."
                )


@contextmanager
def _in_the_same_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards, if the whole model was switched, as for generating a sample. A single layer may be frozen so."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, was_training in modes.items() if model.training != modes[model] else ():
            module.train(was_training)
