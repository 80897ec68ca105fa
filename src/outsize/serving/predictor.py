"""`Predictor`: any model behind one face."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outsize.data.moving import moved
from outsize.nn.keras_models import is_keras
from outsize.serving import trees
from outsize.serving.foreign import ExportedProgram, OnnxModel
from outsize.serving.preprocessing import Preprocessing
from outsize.training.card import Card
from outsize.training.job import Job
from outsize.training.validating import evaluating

_CPU = torch.device("cpu")


class Predictor:
    """A model that stays in memory, with its preprocessing. `load` makes one, and calling it is `predict`.

    Attributes:
        model: The module or the function, without the preprocessing.
        classes: Their names, if the data had any.
        version: The step of the weights, if they tell.
        device: Where the batches go. `None` leaves them where they are.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        card: Card | None = None,
        job: Job | None = None,
        device: torch.device | None = None,
        version: str = "1",
    ) -> None:
        self.model, self.card, self.job, self.device, self.version = model, card or Card(), job, device, version
        self.classes = self.card.classes
        self.preprocessing = Preprocessing(job) if job and self.card.has_transform else None
        self.has_channels_last = bool(self.card.opening.get("channels_last", is_keras(model)))

    def __repr__(self) -> str:
        return f"<Predictor: {type(self.model).__name__}, version {self.version}>"

    def __call__(
        self, inputs: Any, *, out: str | os.PathLike[str] | None = None, labels: bool = False, **options: Any
    ) -> Any:
        from outsize.serving.predicting.predict import predict

        return predict(self, inputs, out=out, labels=labels, **options)

    def example(self) -> Any:
        """A batch of one input, if the job or the model tells what one is like."""
        if self.job and self.job.data is not None:
            return (self.preprocessing or Preprocessing(self.job)).example()
        shape = getattr(self.model, "input_shape", None) if is_keras(self.model) else None
        if isinstance(shape, tuple) and None not in shape[1:]:
            return torch.zeros(1, *shape[1:], dtype=getattr(torch, self.model.inputs[0].dtype))  # type: ignore[attr-defined]
        return self.model.example() if isinstance(self.model, OnnxModel) else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        is_fixed = isinstance(self.model, ExportedProgram)
        with nullcontext() if is_fixed else evaluating(self.model), torch.no_grad():
            yield

    def prepared(self, inputs: Any) -> Any:
        """What the model itself gets."""
        return self.preprocessing(inputs, self.device) if self.preprocessing else moved(inputs, self.device)

    def forward(self, inputs: Any) -> Any:
        """One batch, from the host to the host. Padding is added, and cut off again."""
        inputs, spatial = self.prepared(inputs), slice(1, -1) if self.has_channels_last else slice(2, None)
        multiple = self.card.opening.get("pad") if isinstance(inputs, Tensor) else None
        if not multiple or not any(size % multiple for size in inputs.shape[spatial]):
            return trees.map_tensors(lambda each: each.to(_CPU), call(self.model, inputs))
        own, ends = inputs.shape[spatial], [0, 0] * self.has_channels_last
        inputs = F.pad(inputs, ends + [each for size in reversed(own) for each in (0, -size % multiple)])
        inside = (slice(None),) * spatial.start + tuple(map(slice, own))
        return trees.map_tensors(
            lambda each: (each[inside] if each.shape[spatial] == inputs.shape[spatial] else each).to(_CPU),
            call(self.model, inputs),
        )


def call(model: Any, inputs: Any) -> Any:
    if is_keras(model):
        return model(inputs, training=model.training)
    arguments, by_name = arguments_for(model, inputs)
    return model(*arguments, **by_name)


def arguments_for(model: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A job gives its model one argument. A model that takes several gets the parts of a tuple or a dict."""
    if isinstance(inputs, Tensor) or is_keras(model):
        return (inputs,), {}
    parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    if len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return (inputs,), {}
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def module_of(predictor: Predictor, purpose: str) -> nn.Module:
    if not isinstance(model := predictor.model, nn.Module) or isinstance(model, ExportedProgram):
        raise TypeError(f"{purpose} needs a torch module or a Keras model, and not a function or an exported file.")
    return model
