"""What differs between the frameworks that a model may be written in, behind one interface.

`Framework` answers for plain torch, and `outsize.keras_adapter` for Keras. Code asks `framework_of(thing)`, and
never which one that is.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.runtime.optimizers import OptimizerAdapter

# Adapters build on the rest of outsize, so they are plugged in by name.
_ADAPTERS = ("outsize.keras_adapter.framework",)


class Framework:
    """How to run, inspect and store the models of a framework. This class is torch's.

    Attributes:
        channels_last: Channels come last in its data, and a kernel's outputs last in its weight.
        is_plain_torch: Its models are no more than modules. They follow `train()` and `eval()`, name their tensors
            alike in every process, and can be copied, traced and run on fake tensors.
        model_file: The name of a whole model in its own format, in a run folder.
        suffixes: Of the files in its own formats.
    """

    channels_last = False
    is_plain_torch = True
    model_file: str | None = None
    suffixes: tuple[str, ...] = ()

    def owns(self, thing: object) -> bool:
        """Whether it is one of its models, layers, losses, metrics, optimizers or variables."""
        return True

    def kind_of(self, thing: object) -> str | None:
        """`"metric"`, `"optimizer"`, `"variable"` or `"generator"`, where torch has no type that tells."""
        return None

    # Running

    def call(self, model: Any, inputs: Any, training: bool | None = None) -> Any:
        """Without `training`, in the model's own mode. A module of torch knows no other."""
        return model(inputs)

    def is_built(self, model: Any) -> bool:
        """False if it has no weights until it has seen a batch."""
        return True

    def compiled(self, model: Any) -> Any:
        """The model, if it has been given a loss, metrics and an optimizer of its own."""
        return None

    def own_loss(self, model: Any, input: Any) -> Callable[..., Any]:
        """That of a compiled model, as a function of the output, the target and any weight."""
        raise NotImplementedError

    def labels_counted(self, loss: Any, output: Any, target: Any) -> Tensor | None:
        """What one of its losses is a mean over, if that leaves some labels out."""
        return None

    def loss_reads_input(self, model: Any) -> bool:
        return False

    def penalties(self, model: Any) -> list[Tensor]:
        """The terms that its layers have added to the loss in the last forward pass."""
        return []

    def as_loss(self, loss: Any) -> Callable[..., Any]:
        """As a function of the output, the target and any weight."""
        return loss

    def takes_target_first(self, function: object) -> bool:
        return False

    def adapter_for(self, optimizer: Any, model: Any, *, fresh: bool = False) -> OptimizerAdapter:
        """`fresh` asks for a new optimizer like that one, where it can be made from the settings alone."""
        return OptimizerAdapter(optimizer)

    # Tensors

    def named_weights(self, model: Any) -> dict[str, Tensor]:
        """By names that are the same in every process. Of a module of torch, its parameters."""
        return dict(model.named_parameters())

    def state(self, model: Any) -> list[Tensor]:
        """Its weights and buffers, in an order that is the same in every process."""
        return [*model.parameters(), *model.buffers()]

    def trainable(self, model: Any) -> list[tuple[str, Tensor]]:
        """In the order of their layers."""
        return [(name, each) for name, each in model.named_parameters() if each.requires_grad]

    def own_parameters(self, layer: Any) -> list[Tensor]:
        return list(layer.parameters(recurse=False))

    def buffers(self, layer: Any) -> list[Tensor]:
        return list(layer.buffers())

    def seeds(self, model: Any) -> list[Tensor]:
        """The states of its random layers."""
        return []

    def global_seeds(self) -> list[Tensor]:
        """The states behind draws that have no seed, besides torch's generators."""
        return []

    # Layers

    def hidden_layers(self, model: Any) -> list[Any]:
        """Its layers in any model, if `modules()` does not show them all."""
        return []

    def layer_name(self, layer: Any) -> str | None:
        """If the layer carries one."""
        return None

    def layer_settings(self, layer: Any) -> dict[str, Any] | None:
        """If it is one of the framework's built-in layers."""
        if not str(type(layer).__module__).startswith("torch.nn.modules.") or hasattr(layer, "cls_to_become"):
            return None
        return {name: getattr(layer, name, None) for name in getattr(layer, "__constants__", ())}

    def kernel(self, layer: Any) -> Any:
        return getattr(layer, "weight", None)

    def has_channels_last(self, model: Any) -> bool:
        """`channels_last`, unless this model is set otherwise."""
        return False

    def declared_input(self, model: Any) -> tuple[tuple[int | None, ...], torch.dtype] | None:
        return None

    def is_recurrent(self, layer: Any) -> bool:
        return isinstance(layer, nn.RNNBase | nn.RNNCellBase)

    def recurrent_weights(self, layer: Any, features: int) -> Any:
        """As a `Recurrent`, for a recurrent layer that is not torch's."""
        return None

    def updates_statistics(self, layer: Any) -> bool:
        """Whether it is a batch norm that training would update."""
        return getattr(layer, "running_var", None) is not None and layer.training and hasattr(layer, "momentum")

    def momentum(self, share: float) -> float:
        """The momentum at which a batch has that share in a norm's running statistics, and the other way round."""
        return share

    def moments_by(self, model: Any, moments: Callable[..., Any]) -> AbstractContextManager[None]:
        """Batch norms that bypass torch's kernel take their statistics from `moments(usual, inputs, mask)`."""
        return nullcontext()

    # Files

    def save(self, model: Any, path: Path) -> None:
        raise NotImplementedError

    def load_weights(self, model: Any, path: Path, *, strict: bool) -> dict[str, str]:
        """Gives what was skipped, and why."""
        raise NotImplementedError

    def load_model(self, path: Path) -> nn.Module:
        raise NotImplementedError

    # The process

    def on_torch(self) -> AbstractContextManager[None]:
        """See that it computes with torch in the block, or raise."""
        return nullcontext()

    def new_global_seeds(self) -> AbstractContextManager[None]:
        """In the block, `global_seeds` are made anew. The caller's own are back afterwards."""
        return nullcontext()

    def refusing_variables(self, refusal: type[BaseException]) -> AbstractContextManager[Any]:
        """Raise that before it makes a variable, which could outlive the block."""
        return nullcontext()

    def picks_a_gpu(self) -> bool:
        """Whether it puts models on a GPU, if there is one, without being asked."""
        return False

    def environment(self, device: torch.device | None) -> dict[str, str]:
        """What makes another process use it as this one does, and on that device if one is named."""
        return {}

    def global_settings(self) -> Callable[[], None] | None:
        """A function that can be pickled, and that gives another process the present settings."""
        return None

    def reduce(self, value: Any) -> Any:
        """As `__reduce__`, for a model that would not reach another process whole."""
        return None

    def share_own_fits(self, *rank: Any) -> None:
        """From now on, its own training loop is shared among the ranks."""


_TORCH = Framework()


@functools.cache
def installed() -> tuple[Framework, ...]:
    """Torch comes last, since it owns whatever the others do not."""
    return *(importlib.import_module(name).FRAMEWORK for name in _ADAPTERS), _TORCH


def framework_of(thing: object) -> Framework:
    return next(each for each in installed() if each.owns(thing))


def framework_of_file(path: Path) -> Framework | None:
    return next((each for each in installed() if path.name.lower().endswith(each.suffixes)), None)


def framework_of_function(function: object) -> Framework:
    """Of a loss or a metric, which may be a bare function."""
    return next((each for each in installed() if each.takes_target_first(function)), _TORCH)


def hidden_layers(model: Any) -> list[Any]:
    return [layer for each in installed() for layer in each.hidden_layers(model)]


def environment(device: torch.device | None = None) -> dict[str, str]:
    return {name: value for each in installed() for name, value in each.environment(device).items()}


def moments_by(model: Any, moments: Callable[..., Any]) -> AbstractContextManager[None]:
    return in_all(lambda each: each.moments_by(model, moments))


@contextmanager
def in_all(block: Callable[[Framework], AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in installed():
            stack.enter_context(block(each))
        yield
