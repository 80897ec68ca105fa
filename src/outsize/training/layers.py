"""Watching a model's layers as they run, by the names that its author knows them by."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from outsize.data.samples import leaves
from outsize.runtime.frameworks import framework_of


class Layers:
    """A model's layers: their names, and which of them are running.

    Attributes:
        running: From the outermost to the innermost, while `watched`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._names = model, {id(module): name for name, module in model.named_modules()}
        self.running: list[nn.Module] = []

    def name(self, layer: nn.Module) -> str:
        own = framework_of(layer).layer_name(layer) or self._names.get(id(layer))
        return f"{own!r} ({type(layer).__name__})" if own else type(layer).__name__

    @property
    def innermost(self) -> nn.Module:
        """Of those that are running, or else the model."""
        return self.running[-1] if self.running else self._model

    @property
    def is_in_model(self) -> bool:
        return any(id(layer) in self._names for layer in self.running)

    def is_outermost(self, layer: nn.Module) -> bool:
        """Whether it is the model's, and no other layer of the model has called it."""
        return [each for each in self.running if id(each) in self._names] == [layer]

    @contextmanager
    def watched(self, after: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
        """The hooks are torch's global ones, since Keras does not register its layers as submodules."""
        thread = threading.get_ident()

        def enter(layer: nn.Module, inputs: Any) -> None:
            if threading.get_ident() == thread:
                self.running.append(layer)

        def leave(layer: nn.Module, inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                after(layer, inputs, output)
                self.running.pop()

        self.running = []
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
            yield


def named_weights(model: Any) -> dict[str, Tensor]:
    """Those that are trained, in the order of their layers."""
    return {name: each for name, each in framework_of(model).trainable(model) if not nn.parameter.is_lazy(each)}


def floats_in(tree: Any) -> list[Tensor]:
    found = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return [leaf for leaf in found if not leaf.is_nested]
