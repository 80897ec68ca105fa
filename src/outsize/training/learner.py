"""A model with its optimizer: one step, and all that the next step depends on."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS
from torch.optim.lr_scheduler import ReduceLROnPlateau

from outsize.memory import room
from outsize.runtime import frameworks
from outsize.runtime.frameworks import framework_of, hidden_layers
from outsize.runtime.reachable import reachable
from outsize.runtime.rng import Generators
from outsize.training.accumulation import accumulated
from outsize.training.history import Monitor
from outsize.training.job import Job
from outsize.training.losses import Outcome, outcome_of
from outsize.training.strategy import StepResult, Strategy
from outsize.weights.model_state import Weights

_COPIES_IN_AN_UPDATE = 12


class Learner:
    """A model with its optimizer. It takes a job's steps, and leaves to its strategy how ranks share them.

    Attributes:
        generators: The global ones, and those that the model and the loss hold.
    """

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        gpu: torch.device | None,
        *,
        apart: bool = False,
        strategy: Strategy | None = None,
    ) -> None:
        """With `apart`, a compiled Keras model's own optimizer is left untouched."""
        self.job, self.model, self.gpu, self.strategy = job, model, gpu, strategy or Strategy()
        self.adapter, self.scheduler = job.adapted_optimizer(model, apart=apart)
        self._device_type = gpu.type if gpu else "cpu"
        self._scaler = torch.GradScaler(self._device_type, enabled=job.precision == "float16")
        own = {}
        if gpu and gpu.type == "cuda" and torch.cuda.is_initialized():
            own["gpu"] = torch.cuda.default_generators[gpu.index or 0]
        if not framework_of(model).is_plain_torch:
            self.generators = Generators(besides=own | _held_by_hidden_layers(model, job))
        else:
            self.generators = Generators((model, job.loss, job.step), besides=own)
        self._global_seeds = [
            seed for each in frameworks.installed() if each.hidden_layers(model) for seed in each.global_seeds()
        ]
        self.torch_generators = [torch.default_generator, *own.values()]
        self._random_before: list[Tensor] = []

    @property
    def learning_rate(self) -> float | None:
        return self.adapter.learning_rate

    @property
    def optimizer(self) -> Any:
        return self.adapter.optimizer

    @property
    def parameters(self) -> list[Tensor]:
        return self.adapter.parameters

    def drop_schedule(self) -> None:
        self.adapter, self.scheduler = self.adapter.without_schedule(), None

    def precision(self) -> AbstractContextManager[Any]:
        named = self.job.precision
        return torch.autocast(self._device_type, getattr(torch, named)) if named else nullcontext()

    def evaluate(self, batch: Any) -> Outcome:
        return self.strategy.evaluate(self, batch)

    def evaluate_alone(self, batch: Any) -> Outcome:
        with self.precision():
            return outcome_of(self.job, self.model, batch)

    def step(self, *batches: Any) -> StepResult:
        room.store_deferred()
        if isinstance(self.optimizer, LBFGS):  # It evaluates the loss several times in one step.
            loss = float(self.optimizer.step(lambda: self.differentiate(*batches).loss))
            stepped, is_taken = StepResult(loss, {}, math.isfinite(loss)), True
        else:
            stepped, scale = self.differentiate(*batches), self._scaler.get_scale()
            if not (stepped.is_finite and self._clip()):
                return stepped._replace(is_finite=False)
            with self._for_the_update():
                self._scaler.step(self.optimizer)
            self._scaler.update()
            self.strategy.after_update()
            is_taken = self._scaler.get_scale() >= scale  # A step whose gradients overflow is skipped.
        if isinstance(self.scheduler, ReduceLROnPlateau):
            # A step without labels has a loss of 0, which no later one could beat.
            if self.job.validation is None and not self.adapter.is_scheduled_by_epoch and stepped.terms != 0:
                self.scheduler.step(stepped.loss)
        elif self.scheduler and is_taken and not self.adapter.is_scheduled_by_epoch:
            self.scheduler.step()
        return stepped

    def after_epoch(self, mean_loss: float) -> None:
        if not self.scheduler or not self.adapter.is_scheduled_by_epoch:
            return
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        elif self.job.validation is None:
            self.scheduler.step(mean_loss)

    def differentiate(self, *batches: Any) -> StepResult:
        if self.job.gradient_accumulation_steps == 1:
            return self._differentiate(batches[0], 0)
        return accumulated(self._differentiate, batches, self.parameters)

    def _differentiate(self, batch: Any, number: int) -> StepResult:
        self.strategy.batch_in_step = number
        self._random_before = [generator.get_state() for generator in self.torch_generators]
        self.optimizer.zero_grad()
        return self.strategy.differentiate(self, batch)

    def differentiate_alone(self, batch: Any) -> StepResult:
        outcome = self.evaluate_alone(batch)
        loss, parts, count = outcome.required_loss(), outcome.detached_parts(), outcome.terms
        del outcome  # Or the output would stay through the backward pass.
        self.scaled(loss).backward()
        return StepResult(value := float(loss.detach()), parts, math.isfinite(value), count)

    def scaled(self, loss: Tensor) -> Tensor:
        scale = self.adapter.loss_scale
        return self._scaler.scale(loss * scale if scale else loss)

    def _for_the_update(self) -> AbstractContextManager[None]:
        """Only for torch's own optimizers is it known what an update takes."""
        parameters = self.parameters
        is_known = type(self.optimizer).__module__.startswith("torch.optim.") and not self.gpu
        if not is_known or any(type(each) is not nn.Parameter or not each.is_cpu for each in parameters):
            return nullcontext()
        return room.unwatched_if_it_fits(_COPIES_IN_AN_UPDATE * sum(each.nbytes for each in parameters))

    def _clip(self) -> bool:
        """False if a gradient is not finite, which clipping would spread over all. A scaler expects that, and skips."""
        if not self.job.clip_norm:
            return True
        self._scaler.unscale_(self.optimizer)
        norm = self.strategy.total_norm([each.grad for each in self.parameters if each.grad is not None])
        if is_sound := self.scales_loss or math.isfinite(float(norm)):
            nn.utils.clip_grads_with_norm_(self.parameters, self.job.clip_norm * (self.adapter.loss_scale or 1), norm)
        return is_sound

    @property
    def scales_loss(self) -> bool:
        return self._scaler.is_enabled() or self.adapter.loss_scale is not None

    @contextmanager
    def random_numbers_apart(self, key: str) -> Iterator[None]:
        """What is drawn in the block follows from the key, and the training's own numbers go on afterwards."""
        seeds = [(seed, seed.detach().clone()) for seed in self.framework_seeds()]
        try:
            with self.generators.seeded(key):
                yield
        finally:
            for seed, before in seeds:
                seed.detach().copy_(before)

    def rewind_random_numbers(self) -> None:
        """To those of the last step, as far as they are torch's."""
        for generator, state in zip(self.torch_generators, self._random_before, strict=True):
            generator.set_state(state)

    def after_validation(self, validation: dict[str, float], watched: Monitor) -> None:
        """A scheduler that waits for a plateau gets a figure that improves in its own direction."""
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            return
        if (self.scheduler.mode == "max") == watched.is_maximized:
            self.scheduler.step(validation[watched.name])
        else:
            opposite = -validation[watched.name]
            self.scheduler.step(validation.get("loss", opposite) if watched.is_maximized else opposite)

    def weights(self, step: int) -> Weights:
        """Those to save and to predict with: where the optimizer keeps moving averages, these."""
        own, averages = (
            Weights.of(self.model, step),
            {id(weight): average for weight, average in self.adapter.averages()},
        )
        return Weights({name: averages.get(id(each), each) for name, each in own.tensors.items()}, own.metadata)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """In the block, the model has those weights."""
        before = [(weight, weight.data, average) for weight, average in self.adapter.averages()]
        try:
            for weight, _, average in before:
                weight.data = average.data
            yield
        finally:
            for weight, values, _ in before:
                weight.data = values

    def keep_averages(self) -> None:
        """No step follows, so the model gets those weights for good, as after Keras's own `fit`."""
        for weight, average in self.adapter.averages():
            weight.detach().copy_(average.detach())

    def state_dict(self) -> dict[str, Any]:
        """All but the `weights`. What another process has is missing, or `None`."""

        def held(tensors: list[Tensor]) -> list[Tensor | None]:
            return [each if self.strategy.holds(each) else None for each in tensors]

        return {
            "optimizer": self.adapter.state_dict(self.strategy.holds),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scaler": self._scaler.state_dict(),
            "random": self.generators.state_dict(),
            "other_tensors": held(self._other_tensors()),
            "unaveraged": [weight for weight, _ in self.adapter.averages()],
            **self.strategy.state_dict(),
        }

    def state_of_others(self) -> list[str]:
        """The paths in `state_dict` that this process has no use for."""
        return [
            f"optimizer/{path}" for path in self.adapter.state_of_others(self.strategy.holds, self.strategy.updates)
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_state_dict(state)
        self.adapter.load_state_dict(state["optimizer"], self.strategy.updates)
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.generators.load_state_dict(state["random"])
        for tensor, values in zip(self._other_tensors(), state["other_tensors"], strict=False):
            if self.strategy.holds(tensor) and values.shape == tensor.shape:  # It may be another job's.
                tensor.detach().copy_(values)
        if len(unaveraged := state.get("unaveraged", ())) == len(self.parameters):
            for weight, values in zip(self.parameters, unaveraged, strict=True):
                weight.detach().copy_(values)

    def _other_tensors(self) -> list[Tensor]:
        """What is trained outside the model, such as a loss's own parameters, and Keras's seeds."""
        in_model = set(map(id, framework_of(self.model).named_weights(self.model).values()))
        return [parameter for parameter in self.parameters if id(parameter) not in in_model] + self.framework_seeds()

    def framework_seeds(self) -> list[Tensor]:
        return framework_of(self.model).seeds(self.model) + self._global_seeds


def _held_by_hidden_layers(model: nn.Module, job: Job) -> dict[str, Any]:
    """What may be a generator, by a name that is the same in every process. Keras's own are among its variables."""
    layers = {f"layer {at}": vars(layer) for at, layer in enumerate(hidden_layers(model))}
    found = {f"{way}.{name}": each for way, attributes in layers.items() for name, each in attributes.items()}
    found |= dict(reachable((None, job.loss, job.step)))
    return {way: each for way, each in found.items() if framework_of(each).kind_of(each) != "generator"}
