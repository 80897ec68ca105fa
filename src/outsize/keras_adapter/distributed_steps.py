"""A Keras model's own `train_step` and `test_step`, on batches that several processes share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outsize.data.loading.sharding import LocalBatch
from outsize.data.samples import rows_of
from outsize.keras_adapter.models import is_built_in, overriding, reads_input, seeds_of
from outsize.memory.budget import Budget
from outsize.parallel.all_gather import NotConcatenable, all_gather
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.local_batches import LocalBatches
from outsize.parallel.data_parallel.replica import InDoubt, Replica
from outsize.parallel.data_parallel.step_modes import StepMode, StepModeChooser, has_per_sample_loss
from outsize.parallel.data_parallel.strategy import seed_per_rank
from outsize.parallel.rank_times import RankTimes
from outsize.parallel.separability.job_trials import JobState
from outsize.parallel.separability.trial import Trial
from outsize.parallel.separability.verdict import Separability, tried
from outsize.parallel.strategy import broadcast_from_first, weights_and_buffers
from outsize.runtime import trees
from outsize.runtime.log import logger
from outsize.runtime.rng import Generators
from outsize.runtime.trees import moved

Step = Callable[[Any], Any]


class SharedSteps:
    """The steps of one call of `fit`. Every process gets the same logs, so that its callbacks decide alike."""

    def __init__(self, group: Communicator, model: Any, scope: Budget) -> None:
        self._group, self._model, self._parts = group, model, LocalBatches(None, group)
        self._gpu = scope.device if scope.device.type != "cpu" else None
        if self._gpu:
            group.use_gpu(self._gpu)
        self.accounts, self._generators = RankTimes(group, scope, self._gpu), Generators()
        self._key = group.announce([torch.initial_seed(), int(model.optimizer.iterations) if model.optimizer else 0], 0)
        self._chooser = StepModeChooser(group, is_per_sample=_needs_no_gathering(model), say=self._say)
        self._replica: Replica | None = None
        self._taken, self._state = 0, JobState(None, model)

    @contextmanager
    def installed(self) -> Iterator[None]:
        train = functools.partial(self._train, self._model.train_step)
        test = functools.partial(self._test, self._model.test_step)
        with overriding(
            self._model, train_step=train, test_step=test, train_function=None, test_function=None, _jit_compile=False
        ):
            yield

    def _say(self, note: str) -> None:
        if not self._group.rank:
            logger.warning(note)

    def _train(self, step: Step, data: Any) -> Any:
        if self._replica is None:  # The model may have been built only now.
            broadcast_from_first(self._group, weights_and_buffers(self._model))
            self._replica = Replica(self._group, self._model, [each.value for each in self._model.trainable_variables])
            self.accounts.figures()
        self._begin(data)
        self._taken += 1
        if self._taken == 1 and not is_built_in(self._model, "train_step"):  # It shows how many losses there are.
            return self._step(self._replica, step, StepMode.WHOLE)
        if self._chooser.is_due(self._taken):
            self._try(step)
        go_back = self._state.saved()
        with suppress(InDoubt, NotConcatenable):
            return self._step(self._replica, step, self._chooser.way)
        go_back()
        self._try(step, is_in_doubt=True)
        return self._step(self._replica, step, StepMode.WHOLE)

    def _test(self, step: Step, data: Any) -> Any:
        self._begin(data)
        found = self._chooser.found
        if found and found.dims and not found.model_fault and is_built_in(self._model, "test_step"):
            with suppress(NotConcatenable):
                return self._logs_of(step, self._parts.own(checks=False), StepMode.GATHERED)
        return self._logs_of(step, self._whole(), StepMode.WHOLE)

    def _begin(self, data: Any) -> None:
        """With the first process's batch. The script may well have shuffled or split the data otherwise in each."""
        self._parts.begin(moved(self._group.share(data, 0), self._gpu), (0, 0))

    def _whole(self) -> LocalBatch:
        return LocalBatch(whole := self._parts.whole(), rows_of(whole))

    def _try(self, step: Step, *, is_in_doubt: bool = False) -> None:
        def forward(batch: Any, trial: Trial) -> tuple[Tensor, Any]:
            def stop(loss: Tensor, **_: Any) -> None:
                raise _AtBackward(loss)

            try:
                with self._taking_the_loss_on(trial.note_arguments), _OnBackward(stop):
                    step(batch)
            except _AtBackward as reached:
                return reached.args[0], None
            raise TypeError(_NO_BACKWARD)

        @contextmanager
        def apart() -> Iterator[Callable[[], None]]:
            with self._generators.seeded(f"{self._key},trial,{self._taken}"), self._state.left_as_it_is():
                yield lambda: seed_per_rank("again", [torch.default_generator], seeds_of(self._model))

        found = tried(forward, [self._model], self._parts.for_a_trial(self._parts.own(checks=False)), apart)
        self._chooser.learn(found, self._taken, is_in_doubt=is_in_doubt)

    def _step(self, replica: Replica, step: Step, way: StepMode) -> Any:
        own, found, passes = (
            self._whole() if way is StepMode.WHOLE else self._parts.own(checks=False),
            self._chooser.found,
            0,
        )

        def backward(loss: Tensor, **options: Any) -> None:
            nonlocal passes
            if (passes := passes + 1) > 1 and way is not StepMode.WHOLE:
                raise TypeError(
                    "To train on several processes, every `train_step` has to take as many losses as the first."
                )
            rule = found if found and way is StepMode.PARTS else replica.even_shares
            loss.data.fill_(replica.backward(loss, rule, samples=own.samples, **options).loss)  # For logging it next.

        key, rank = f"{self._key},{self._taken}", self._group.rank * (way is not StepMode.WHOLE)
        with (
            self._generators.seeded(key),
            replica.stepping(None if way is StepMode.WHOLE else own.samples),
            _OnBackward(backward),
        ):
            seed_per_rank(f"{key},rank {rank}", [torch.default_generator], seeds_of(self._model))
            logs = self._logs_of(step, own, way)
        if not passes and self._model.trainable_variables:
            raise TypeError(_NO_BACKWARD)
        if passes > 1 and self._taken == 1:
            self._chooser.learn(Separability(model_fault="its `train_step` takes several losses"), self._taken)
        self.accounts.samples += own.samples
        return logs

    @contextmanager
    def _taking_the_loss_on(self, join: Callable[[Any], Any]) -> Iterator[None]:
        """What `join` makes of the loss's arguments goes to the loss and to the metrics."""
        model, joined, compute_loss = self._model, list[Any](), self._model._compute_loss
        compute_metrics = model.compute_metrics

        def loss(x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **options: Any) -> Any:
            seen, *others = join([x if reads_input(model) else None, y, y_pred, sample_weight])
            joined[:] = x if seen is None else seen, *others
            return compute_loss(*joined, **options)

        def metrics(*_: Any, **__: Any) -> Any:
            before = self._metric_values()
            logs = compute_metrics(*joined)
            if self._group.rank:  # All have the same, which counts once.
                self._set_metrics(before)
            return logs

        is_usual = is_built_in(model, "train_step")
        with overriding(model, **{"_compute_loss": loss, "compute_metrics": metrics} if is_usual else {}):
            yield

    def _logs_of(self, step: Step, own: LocalBatch, way: StepMode) -> Any:
        def join(arguments: Any) -> Any:
            assert self._chooser.found
            return all_gather(arguments, self._chooser.found.dims or [], self._group, own.samples, None)

        before = self._metric_values()
        try:
            with self._taking_the_loss_on(join) if way is StepMode.GATHERED else ExitStack():
                logs = step(own.batch)
        except (InDoubt, NotConcatenable):
            self._set_metrics(before)
            raise
        tracked = self._model.get_metrics_result()
        others = {name: float(each) for name, each in logs.items() if name not in tracked or tracked[name] != each}
        self._reduce_metrics(before, own, way)
        shown = {name: value for name, value in self._model.get_metrics_result().items() if name in logs}
        return shown | self._group.announce(others, 0)

    def _reduce_metrics(self, before: dict[int, Tensor], own: LocalBatch, way: StepMode) -> None:
        if not (variables := self._model.metrics_variables):
            return
        changes = {id(each): (each.value.detach() - before.get(id(each), 0)).double() for each in variables}
        if way is StepMode.PARTS and self._replica and own.samples and is_built_in(self._model, "train_step"):
            weight = self._replica.share * rows_of(self._parts.whole()) / own.samples  # Keras has weighed by samples.
            for tracker in [self._model._loss_tracker, *getattr(self._model._compile_loss, "metrics", ())]:
                changes[id(tracker.total)] = changes[id(tracker.total)].nan_to_num() * weight
        counts = not self._group.rank if way is StepMode.WHOLE else bool(own.samples)
        total = torch.cat([each.view(-1) for each in changes.values()])
        self._group.all_reduce([total if counts else total.zero_()])
        for variable, change in zip(variables, total.split([each.numel() for each in changes.values()]), strict=True):
            variable.assign(change.view(variable.value.shape) + before.get(id(variable), 0))

    def _metric_values(self) -> dict[int, Tensor]:
        return {id(each): each.value.detach().clone() for each in self._model.metrics_variables}

    def _set_metrics(self, values: dict[int, Tensor]) -> None:
        for each in self._model.metrics_variables:
            each.assign(values.get(id(each), torch.zeros_like(each.value)))


_NO_BACKWARD = "To train on several processes, the model's `train_step` has to call `loss.backward()`."


class _AtBackward(Exception):
    """Ends a trial's step, with its loss."""


class _OnBackward(TorchFunctionMode):
    """A mode under which `loss.backward()` calls something else."""

    def __init__(self, backward: Callable[..., None]) -> None:
        super().__init__()
        self._backward = backward

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not Tensor.backward:
            return func(*args, **kwargs or {})
        options = dict(kwargs or {})
        return self._backward(args[0], grad_tensors=options.pop("gradient", None), **options)


def _needs_no_gathering(model: Any) -> bool:
    """A metric of the user's may compare samples too."""
    metrics = trees.leaves(getattr(getattr(model, "_compile_metrics", None), "_user_metrics", None))
    are_usual = all(each is None or isinstance(each, str) or each.__module__.startswith("keras.") for each in metrics)
    return are_usual and has_per_sample_loss(model)
