"""Recognising Keras's objects without importing it, and their variables in an order that is the same everywhere."""

from typing import Any

from torch import Tensor


def is_keras(thing: object, kind: str = "Layer") -> bool:
    return any(each.__name__ == kind and each.__module__.startswith("keras.") for each in type(thing).__mro__)


def weights_of(model: Any) -> dict[str, Tensor]:
    """By position. A `state_dict` has names such as `dense_7`, which depend on what the process has built before."""
    return {f"{at} ({weight.name})": weight.value for at, weight in enumerate(model.weights)}


def seeds_of(model: Any) -> list[Tensor]:
    """The states of its random layers, which are not among its weights."""
    weights = set(map(id, model.weights))
    return [each.value for each in model.variables if id(each) not in weights and "seed_generator" in each.path]
