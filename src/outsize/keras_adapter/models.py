"""Recognising Keras's objects without importing it, and their variables by names that are the same everywhere."""

import functools
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


def is_keras(thing: object, kind: str = "Layer") -> bool:
    return any(each.__name__ == kind and each.__module__.startswith("keras.") for each in type(thing).__mro__)


def layers_of(model: Any) -> list[Any]:
    """It and all the Keras layers inside. Keras does not register them as torch's submodules."""
    roots = [model] if is_keras(model) else [module for module in model.modules() if is_keras(module)]
    return list({id(layer): layer for root in roots for layer in root._flatten_layers()}.values())


def weights_of(model: Any) -> dict[str, Tensor]:
    """As `dense/kernel #2`. Keras's own names, such as `dense_7`, depend on what the process has built before."""
    found, counts = {}, Counter[str]()
    for weight in model.weights:
        kind = re.sub(r"_\d+(?=/|$)", "", "/".join(weight.path.split("/")[-2:]))
        counts[kind] += 1
        found[f"{kind} #{counts[kind]}"] = weight.value
    return found


def seeds_of(model: Any) -> list[Tensor]:
    """The states of its random layers, which are not among its weights."""
    weights = set(map(id, model.weights))
    return [each.value for each in model.variables if id(each) not in weights and "seed_generator" in each.path]


def global_seed() -> Tensor:
    """The state behind a `keras.random` call that has no seed. Keras makes it on first use, from Python's `random`."""
    before = random.getstate()
    try:
        return sys.modules["keras.src.random.seed_generator"].global_seed_generator().state.value
    finally:
        random.setstate(before)


@contextmanager
def new_global_seed() -> Iterator[None]:
    """In the block, Keras makes its `global_seed` anew. The caller's own is back afterwards."""
    if (state := sys.modules.get("keras.src.backend.common.global_state")) is None:
        yield
        return
    before = state.get_global_attribute(name := "global_seed_generator")
    state.set_global_attribute(name, None)
    try:
        yield
    finally:
        state.set_global_attribute(name, before)


@contextmanager
def moments_by(model: nn.Module, moments: Callable[..., Any]) -> Iterator[None]:
    """In the block, each of Keras's batch norms takes its statistics from `moments(usual, inputs, mask)`."""
    with ExitStack() as stack:
        for layer in layers_of(model):
            if is_keras(layer, "BatchNormalization"):
                stack.enter_context(overriding(layer, _moments=functools.partial(moments, layer._moments)))
        yield


@contextmanager
def overriding(thing: object, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes for the block, past the `__setattr__` with which Keras tracks them."""
    own = vars(thing)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def is_built_in(model: Any, method: str) -> bool:
    """Whether that method is Keras's own, and not the user's."""
    return getattr(type(model), method).__module__.startswith("keras.")


def reads_input(model: Any) -> bool:
    """Whether it has a `compute_loss` of its own, which is given the input too."""
    return is_keras(model, "Model") and not is_built_in(model, "compute_loss")
