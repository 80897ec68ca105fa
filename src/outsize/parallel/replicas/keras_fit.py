"""Keras's own `fit`, in a script that several processes run, as one training."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from outsize.data.loading.dealing import Hand, Portion
from outsize.data.loading.generators import Generators
from outsize.data.moving import moved
from outsize.memory.budget import Budget
from outsize.nn.keras_models import is_keras, seeds_of
from outsize.parallel import counting
from outsize.parallel.accounts import Accounts
from outsize.parallel.portions import portion_of
from outsize.parallel.replicas.replica import Replica
from outsize.parallel.replicas.team import draw_apart
from outsize.parallel.talking.group import Group
from outsize.parallel.talking.joining import joined
from outsize.parallel.talking.seat import Seat
from outsize.parallel.together import make_equal, weights_and_buffers
from outsize.training.losses import Outcome
from outsize.training.progress import rank_lines

_WRITERS = ("CSVLogger", "TensorBoard")


def share_keras_fits(seat: Seat, scope: Budget, timeout: float) -> None:
    """From now on, and whenever the script comes to import Keras."""

    def adapt(keras: Any) -> None:
        keras.Model.fit = _shared_fit(keras.Model.fit, seat, scope, timeout)
        for name in ("save", "save_weights"):
            setattr(keras.Model, name, _whole_or_not_at_all(getattr(keras.Model, name), seat.rank))

    class AfterImport:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(name) if name == "keras" else None
            if spec:
                run = spec.loader.exec_module
                spec.loader.exec_module = lambda module: adapt(run(module) or module)
            return spec

    if "keras" in sys.modules:
        adapt(sys.modules["keras"])
    else:
        sys.meta_path.insert(0, AfterImport)


def _shared_fit(fit: Callable[..., Any], seat: Seat, scope: Budget, timeout: float) -> Callable[..., Any]:
    @functools.wraps(fit)
    def shared(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        if seat.rank and isinstance(callbacks := call.arguments.get("callbacks"), list | tuple):
            call.arguments["callbacks"] = [
                each for each in callbacks if not any(is_keras(each, kind) for kind in _WRITERS)
            ]
            for backup in [each for each in callbacks if is_keras(each, "BackupAndRestore")]:  # It still restores.
                backup._save_model = backup.on_train_end = lambda *args, **kwargs: None
        with joined(seat, timeout) as group, (steps := _Steps(group, model, scope)).installed():
            history = fit(*call.args, **call.kwargs)
            ranks = steps.accounts.ranks(group.gather(steps.accounts.figures(), "ending a fit"))
        if seat.rank == 0:
            print(*rank_lines(ranks), sep="\n", file=sys.stderr)
        return history

    return shared


def _whole_or_not_at_all(save: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Each process writes the same file, so any may load it next, and none has to wait for another."""

    @functools.wraps(save)
    def saving(model: Any, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
        is_one_file = str(filepath).endswith((".keras", ".h5")) and "://" not in str(filepath)
        if not is_one_file or not overwrite or any(args) or kwargs.get("max_shard_size"):
            return None if rank else save(model, filepath, overwrite, *args, **kwargs)
        # Processes on different machines may have the same id.
        own = Path(filepath).with_name(f".{rank}-{os.getpid()}-{Path(filepath).name}")
        try:
            save(model, str(own), overwrite, *args, **kwargs)
            own.replace(filepath)
        finally:
            own.unlink(missing_ok=True)

    return saving


class _Steps:
    """Every process gets the same logs, so that its callbacks decide alike."""

    def __init__(self, group: Group, model: Any, scope: Budget) -> None:
        self._group, self._model, self._hand = group, model, Hand(group.rank, group.size)
        self._gpu = scope.device if scope.device.type != "cpu" else None
        if self._gpu:
            group.use_gpu(self._gpu)
        self.accounts, self._generators = Accounts(group, scope, self._gpu), Generators()
        self._key = group.announce([torch.initial_seed(), int(model.optimizer.iterations) if model.optimizer else 0], 0)
        self._replica: Replica | None = None
        self._taken = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        model, own = self._model, vars(self._model)
        steps = {
            "train_step": functools.partial(self._train, model.train_step),
            "test_step": functools.partial(self._test, model.test_step),
        }
        with ExitStack() as undo:
            for name, value in {**steps, "train_function": None, "test_function": None, "_jit_compile": False}.items():
                undo.callback(own.update, {name: own[name]}) if name in own else undo.callback(own.pop, name)
                own[name] = value
            yield

    def _train(self, step: Callable[[Any], Any], data: Any) -> Any:
        if self._replica is None:  # The model may have been built only now.
            make_equal(self._group, weights_and_buffers(self._model))
            self._replica = Replica(self._group, self._model, [each.value for each in self._model.trainable_variables])
            self.accounts.figures()
        replica, own, passes = self._replica, self._own_part(data), list[Any]()
        self.accounts.samples, self._taken = self.accounts.samples + own.samples, self._taken + 1

        def backward(loss: Tensor, **options: Any) -> None:
            passes.append(replica.backward(loss, counting.count_of(Outcome(loss), own.samples, masks), {}, **options))
            loss.data.fill_(passes[-1].loss)  # For a `train_step` that logs it next.

        key = f"{self._key},{self._taken}"
        with (
            self._generators.seeded(key),
            replica.stepping(own.samples),
            counting.noting_keras_masks() as masks,
            mock.patch.object(Tensor, "backward", backward),
        ):
            draw_apart(f"{key},rank {self._group.rank}", [torch.default_generator], seeds_of(self._model))
            logs = self._with_all_metrics(step, own)
        if not passes and self._model.trainable_variables:
            raise TypeError("To train on several processes, the model's `train_step` has to call `loss.backward()`.")
        return logs

    def _test(self, step: Callable[[Any], Any], data: Any) -> Any:
        return self._with_all_metrics(step, self._own_part(data))

    def _own_part(self, data: Any) -> Portion:
        """Of the first process's batch. The script may well have shuffled or split the data otherwise in each."""
        return portion_of(moved(self._group.share(data, 0), self._gpu), self._hand)

    def _with_all_metrics(self, step: Callable[[Any], Any], own: Portion) -> Any:
        before = {id(each): each.value.detach().clone() for each in self._model.metrics_variables}
        logs = step(own.batch)
        variables = self._model.metrics_variables
        changes = [(each.value.detach() - before.get(id(each), 0)).double().view(-1) for each in variables]
        others = {name: float(value) for name, value in logs.items() if name not in self._model.get_metrics_result()}
        if variables:
            self._group.add_up([total := torch.cat(changes) * bool(own.samples)])
            for variable, change in zip(variables, total.split(list(map(len, changes))), strict=True):
                variable.assign(change.view(variable.value.shape) + before.get(id(variable), 0))
        shown = {name: value for name, value in self._model.get_metrics_result().items() if name in logs}
        return shown | (self._group.announce(others, 0) if others else {})
