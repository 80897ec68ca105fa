"""`Predictor`: any model behind one face."""

import inspect
import os
import warnings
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
        self._spatial = slice(1, -1) if self.has_channels_last else slice(2, None)
        dtypes = {each.dtype for each in model.parameters()} if isinstance(model, nn.Module) else set()
        is_onnx_single = isinstance(model, OnnxModel) and set(model.dtypes.values()) == {"float32"}
        self._is_single = is_onnx_single or (torch.float32 in dtypes and torch.float64 not in dtypes)

    def __repr__(self) -> str:
        return f"<Predictor: {type(self.model).__name__}, version {self.version}>"

    def __call__(
        self, inputs: Any, *, out: str | os.PathLike[str] | None = None, labels: bool = False, **options: Any
    ) -> Any:
        """Predict. The arguments and the result are those of `predict`."""
        from outsize.serving.predicting.predict import predict

        return predict(self, inputs, out=out, labels=labels, **options)

    def example(self) -> Any:
        """A batch of one input, if the job or the model tells what one is like."""
        if self.job and self.job.data is not None:
            return (self.preprocessing or Preprocessing(self.job)).example()
        shape = getattr(self.model, "input_shape", None) if is_keras(self.model) else None
        if isinstance(shape, tuple) and None not in shape[1:]:
            return torch.zeros(1, *shape[1:], dtype=getattr(torch, self.model.inputs[0].dtype))  # type: ignore[attr-defined]
        return self.model.example() if isinstance(self.model, OnnxModel | ExportedProgram) else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients, for a block. The model then gets its own mode back."""
        is_fixed = isinstance(self.model, ExportedProgram)
        with nullcontext() if is_fixed else evaluating(self.model), torch.no_grad():
            yield

    def warn_if_unprepared(self) -> None:
        """Warn if the model was trained with a transform that this predictor lacks."""
        if self.card.has_transform and not self.preprocessing:
            advice = "Give the `job` (--job), or apply it to the inputs yourself."
            warnings.warn(f"The model was trained with a transform, which is not here. {advice}", stacklevel=3)

    def prepared(self, inputs: Any) -> Any:
        """A batch as the model itself gets it: transformed, padded and on its device."""
        return self._padded(self._transformed(inputs))

    def forward(self, inputs: Any) -> Any:
        """Run one batch from the host to the host, and cut any padding off again. Call it inside `evaluating`."""
        outputs, spatial = call(self.model, padded := self._padded(own := self._transformed(inputs))), self._spatial

        def finished(output: Tensor) -> Tensor:
            if padded is not own and output.shape[spatial] == padded.shape[spatial]:
                output = output[(slice(None),) * spatial.start + tuple(map(slice, own.shape[spatial]))]
            return output.to(_CPU)

        return trees.map_tensors(finished, outputs)

    def _transformed(self, inputs: Any) -> Any:
        inputs = self.preprocessing(inputs, self.device) if self.preprocessing else moved(inputs, self.device)
        is_double = isinstance(inputs, Tensor) and inputs.dtype == torch.float64  # As NumPy makes them.
        return inputs.float() if is_double and self._is_single else inputs

    def _padded(self, inputs: Any) -> Any:
        multiple = self.card.opening.get("pad") if isinstance(inputs, Tensor) else None
        if not multiple or not any(size % multiple for size in inputs.shape[self._spatial]):
            return inputs
        ends = [each for size in reversed(inputs.shape[self._spatial]) for each in (0, -size % multiple)]
        return F.pad(inputs, [0, 0] * self.has_channels_last + ends)


def call(model: Any, inputs: Any) -> Any:
    """A job gives its model one argument. A model that takes several gets the parts of a tuple or a dict."""
    if is_keras(model):
        return model(inputs, training=model.training)
    if isinstance(inputs, Tensor) or _takes_one_argument(model):
        return model(inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def _takes_one_argument(model: Any) -> bool:
    parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    return len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD


def module_of(predictor: Predictor, purpose: str) -> nn.Module:
    if not isinstance(model := predictor.model, nn.Module) or isinstance(model, ExportedProgram):
        raise TypeError(f"{purpose} needs a torch module or a Keras model, and not a function or an exported file.")
    return model
