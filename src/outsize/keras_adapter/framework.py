"""Keras 3 on the torch backend, as a `Framework`. Keras itself is imported only by the user, or to read its files."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outsize.keras_adapter import backend, files, models, pickling, recurrent
from outsize.keras_adapter.models import is_keras
from outsize.keras_adapter.optimizer import KerasOptimizerAdapter
from outsize.runtime.frameworks import Framework
from outsize.runtime.optimizers import OptimizerAdapter
from outsize.weights import run_folder

_KINDS = {"Metric": "metric", "BaseOptimizer": "optimizer", "Variable": "variable", "SeedGenerator": "generator"}
_DEVICE = "KERAS_TORCH_DEVICE"


class Keras(Framework):
    """The `Framework` of Keras. Its methods are explained there."""

    channels_last, is_plain_torch = True, False
    model_file, suffixes = run_folder.KERAS, (".keras", ".h5", ".hdf5", ".weights.json")

    def owns(self, thing: object) -> bool:
        return "keras" in sys.modules and any(str(each.__module__).startswith("keras.") for each in type(thing).__mro__)

    def kind_of(self, thing: object) -> str | None:
        return next((kind for name, kind in _KINDS.items() if is_keras(thing, name)), None)

    # Running

    def call(self, model: Any, inputs: Any, training: bool | None = None) -> Any:
        return model(inputs, training=model.training if training is None else training)

    def is_built(self, model: Any) -> bool:
        return bool(model.built)

    def compiled(self, model: Any) -> Any:
        return model if is_keras(model, "Model") and getattr(model, "compiled", False) else None

    def own_loss(self, model: Any, input: Any) -> Callable[..., Any]:
        if not models.is_built_in(model, "train_step"):
            raise TypeError("The Keras model has a `train_step` of its own. Give the job that loss as its `step`.")
        options = {"training": model.training} if "training" in inspect.signature(model.compute_loss).parameters else {}
        return lambda output, target, weight=None: model.compute_loss(input, target, output, weight, **options)

    def labels_counted(self, loss: Any, output: Any, target: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            return None
        counts = getattr(output, "_keras_mask", None)
        if (ignored := loss.get_config().get("ignore_class") if is_keras(loss, "Loss") else None) is not None:
            is_kept = (target != ignored).reshape(-1)
            counts = is_kept if counts is None else is_kept & counts.reshape(-1).bool()
        return None if counts is None else counts.sum()

    def loss_reads_input(self, model: Any) -> bool:
        return models.reads_input(model)

    def penalties(self, model: Any) -> list[Tensor]:
        return model.losses

    def as_loss(self, loss: Any) -> Callable[..., Any]:
        if is_keras(loss, "Loss"):
            return lambda output, target, *weight: loss(target, output, *weight)
        if self.takes_target_first(loss):
            return lambda output, target, weight=1: (loss(target, output).movedim(0, -1) * weight).mean()
        return loss

    def takes_target_first(self, function: object) -> bool:
        return is_keras(function, "Loss") or str(getattr(function, "__module__", "")).startswith("keras.")

    def adapter_for(self, optimizer: Any, model: Any, *, fresh: bool = False) -> OptimizerAdapter:
        return KerasOptimizerAdapter(optimizer, model, fresh=fresh)

    # Tensors

    def named_weights(self, model: Any) -> dict[str, Tensor]:
        return models.weights_of(model)

    def state(self, model: Any) -> list[Tensor]:
        return [each.value for each in model.weights]

    def trainable(self, model: Any) -> list[tuple[str, Tensor]]:
        """Its `parameters()` come in the order of their names, which differ from process to process."""
        return [(each.path, each.value) for each in model.trainable_variables]

    def own_parameters(self, layer: Any) -> list[Tensor]:
        return [each.value for each in layer.trainable_weights]

    def buffers(self, layer: Any) -> list[Tensor]:
        return [each.value for each in layer.non_trainable_weights]

    def seeds(self, model: Any) -> list[Tensor]:
        return models.seeds_of(model)

    def global_seeds(self) -> list[Tensor]:
        return [models.global_seed()]

    # Layers

    def hidden_layers(self, model: Any) -> list[Any]:
        return models.layers_of(model) if "keras" in sys.modules else []

    def layer_name(self, layer: Any) -> str | None:
        return layer.name

    def layer_settings(self, layer: Any) -> dict[str, Any] | None:
        if not type(layer).__module__.startswith("keras.") or not is_keras(layer) or is_keras(layer, "Model"):
            return None
        with suppress(Exception):
            return {} if "Lambda" in type(layer).__name__ else layer.get_config()
        return {}

    def kernel(self, layer: Any) -> Any:
        return getattr(getattr(layer, "kernel", None), "value", None)

    def has_channels_last(self, model: Any) -> bool:
        formats = [each.data_format for each in models.layers_of(model) if hasattr(each, "data_format")]
        return (formats[-1] if formats else sys.modules["keras"].config.image_data_format()) == "channels_last"

    def declared_input(self, model: Any) -> tuple[tuple[int | None, ...], torch.dtype] | None:
        shape = getattr(model, "input_shape", None)
        return (shape, getattr(torch, model.inputs[0].dtype, torch.float32)) if isinstance(shape, tuple) else None

    def is_recurrent(self, layer: Any) -> bool:
        return is_keras(layer, "RNN") or is_keras(layer, "Bidirectional")

    def recurrent_weights(self, layer: Any, features: int) -> Any:
        return recurrent.weights_of(layer, features)

    def updates_statistics(self, layer: Any) -> bool:
        return is_keras(layer, "BatchNormalization") and layer.trainable

    def momentum(self, share: float) -> float:
        return 1 - share

    def moments_by(self, model: Any, moments: Callable[..., Any]) -> AbstractContextManager[None]:
        return models.moments_by(model, moments)

    # Files

    def save(self, model: Any, path: Path) -> None:
        files.save(model, path)

    def load_weights(self, model: Any, path: Path, *, strict: bool) -> dict[str, str]:
        return files.load(model, path, strict=strict)

    def load_model(self, path: Path) -> nn.Module:
        return files.load_model(path)

    # The process

    def on_torch(self) -> AbstractContextManager[None]:
        return backend.keras_on_torch()

    def new_global_seeds(self) -> AbstractContextManager[None]:
        return models.new_global_seed()

    def refusing_variables(self, refusal: type[BaseException]) -> AbstractContextManager[Any]:
        return _RefusingVariables(refusal) if "keras" in sys.modules else nullcontext()

    def picks_a_gpu(self) -> bool:
        return "keras" in sys.modules and os.environ.get(_DEVICE, "cuda").startswith("cuda")

    def environment(self, device: torch.device | None) -> dict[str, str]:
        own = getattr(sys.modules.get("keras"), "backend", None)
        return ({"KERAS_BACKEND": own.backend()} if own else {}) | ({_DEVICE: str(device)} if device else {})

    def global_settings(self) -> Callable[[], None] | None:
        return pickling.global_settings()

    def reduce(self, value: Any) -> Any:
        return pickling.reduce(value) if is_keras(value, "Model") else None

    def share_own_fits(self, *rank: Any) -> None:
        from outsize.keras_adapter.distributed_fit import share_keras_fits  # It brings in all of `parallel`.

        share_keras_fits(*rank)


class _RefusingVariables(TorchFunctionMode):
    """A mode that raises once Keras calls torch to fill a new variable."""

    def __init__(self, refusal: type[BaseException]) -> None:
        super().__init__()
        self._refusal, self._code = refusal, sys.modules["keras"].Variable.__init__.__code__
        self._deferred = sys.modules["keras"].Variable._deferred_initialize.__code__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(frame.f_code in (self._code, self._deferred) for frame, _ in traceback.walk_stack(None)):
            raise self._refusal
        return func(*args, **kwargs or {})


FRAMEWORK = Keras()
