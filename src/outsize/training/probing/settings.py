"""The settings of the layers and the schedules that torch and Keras bring, as text."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from outsize.runtime.frameworks import framework_of
from outsize.training.attributes.walk import Walk

_UNIMPORTANT = ("inplace", "name", "seed", "trainable")
_STEPS = (0, 1, 2, 3, 5, *(factor * 10**power for power in range(1, 6) for factor in (1, 3)))


def layer_settings(found: Walk) -> dict[str, dict[str, str]]:
    """By each layer's way. They show what a few samples may not, such as the bound of a `ReLU6`."""
    layers = {}
    for way, layer in ((way, holder.thing) for way, holder in found.holders.items()):
        if (settings := framework_of(layer).layer_settings(layer)) is None:
            continue
        plain = {name: each for name, each in settings.items() if isinstance(each, int | float | str | tuple)}
        texts = {name: _text(each) for name, each in plain.items() if name not in _UNIMPORTANT}
        layers[way] = {"class": type(layer).__name__} | texts
    return layers


def differing_layers(was: dict[str, dict[str, str]], now: dict[str, dict[str, str]]) -> Iterator[str]:
    """Among those that both have."""
    for way, before, after in ((way, was[way], now[way]) for way in now if way in was):
        if before["class"] != after["class"]:
            if not {"Sequential", "ModuleList"} & {before["class"], after["class"]}:
                yield f"{way} was {before['class']} and is {after['class']}"
        else:
            changed = (name for name in after if before.get(name, after[name]) != after[name])
            yield from (f"{way}.{name} was {before[name]} and is {after[name]}" for name in changed)


def schedule_of(scheduler: Any) -> list[float]:
    """What its functions give at some steps. Its `state_dict` has the rest."""
    inner = [each for value in vars(scheduler).values() if isinstance(value, list | tuple) for each in value]
    found = [factor for each in inner if hasattr(each, "last_epoch") for factor in schedule_of(each)]
    for function in filter(callable, getattr(scheduler, "lr_lambdas", ())):
        with suppress(Exception):  # The schedule has ended.
            found += (float(f"{function(step):.6g}") for step in _STEPS)
    return found


def _text(value: Any) -> str:
    return f"{value:.9g}" if type(value) in (int, float) else repr(value)
