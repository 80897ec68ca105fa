"""Likely causes, each as a change to one side that would make it give what the other gives."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.frameworks import framework_of
from outsize.serving.comparing.sides import Activation, Module, Side

_EPSILONS = (1e-3, 1e-5, 1e-6, 1e-4, 2e-5, 1.001e-5, 1e-7, 1e-8, 1e-12, 1e-2, 0.1)
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@dataclass
class Intervention:
    """A change to one side, or to its input.

    Attributes:
        text: What the side that is changed does, once the experiment has worked.
    """

    cause: str
    text: str
    change: Callable[[], AbstractContextManager[Any]] = nullcontext
    convert: Callable[[Any], Any] = field(default=lambda inputs: inputs)
    layer: Activation | None = None


def experiments(side: Side, suspects: list[Activation], inputs: Any) -> Iterator[Intervention]:
    if isinstance(side, Module):
        yield from _of_the_mode(side)
    if side.can_run and isinstance(inputs, Tensor) and inputs.is_floating_point():
        yield from _of_the_input(inputs)
    for suspect in (each for each in suspects if each.layer is not None):
        yield from _of_epsilon(suspect)
    for suspect, kernel in [(each, kernel) for each in suspects if (kernel := _kernel_of(each.layer)) is not None][:1]:
        yield from _of_the_kernel(suspect, kernel)


def _of_the_mode(side: Module) -> Iterator[Intervention]:
    @contextmanager
    def flipped() -> Iterator[None]:
        modes = [(each, each.training) for each in side.module.modules()]
        side.module.train(not trains)
        side.is_told_to_train = not trains
        try:
            yield
        finally:
            side.is_told_to_train = False
            for module, mode in modes:
                module.training = mode

    trains = framework_of(side.module).is_plain_torch and any(each.training for each in side.module.modules())
    text = (
        "is in training mode: call `eval()` on it"
        if trains
        else "matches in training mode, so the other is in that mode"
    )
    yield Intervention("training-mode", text, flipped)


def _of_the_input(inputs: Tensor) -> Iterator[Intervention]:
    scalings: dict[str, Callable[[Tensor], Tensor]] = {
        "times 255": lambda x: x * 255,
        "divided by 255": lambda x: x / 255,
        "as 2 x - 1": lambda x: 2 * x - 1,
        "as (x + 1) / 2": lambda x: (x + 1) / 2,
        "as x / 127.5 - 1": lambda x: x / 127.5 - 1,
        "as (x + 1) * 127.5": lambda x: (x + 1) * 127.5,
    }
    for name, convert in scalings.items():
        yield Intervention("input-scale", f"matches if it gets the input {name}", convert=convert)
    if inputs.dim() < 3:
        return
    for axis in (axis for axis in (1, inputs.dim() - 1) if 1 < inputs.shape[axis] <= 4):
        yield from _of_colours(inputs, axis)
    for ends in ((1, -1), (-1, 1)):
        text = "matches if the input's channels are moved to the other end, and not only reshaped"
        yield Intervention("channel-order", text, convert=lambda x, e=ends: x.movedim(*e).reshape(x.shape))  # type: ignore[misc]
        turned = inputs.movedim(*ends).shape[1:]
        yield Intervention("channel-order", text, convert=functools.partial(_moved_back, shape=turned, ends=ends))


def _moved_back(inputs: Tensor, shape: torch.Size, ends: tuple[int, int]) -> Tensor:
    return inputs.reshape(-1, *shape).movedim(*ends[::-1])


def _of_colours(inputs: Tensor, axis: int) -> Iterator[Intervention]:
    text = "matches if the input's channels are reversed, as from RGB to BGR"
    yield Intervention("channel-order", text, convert=lambda x: x.flip(axis))
    if inputs.shape[axis] == 3:
        mean, std = (each.view(3, *[1] * (inputs.dim() - 1 - axis)) for each in (_IMAGENET_MEAN, _IMAGENET_STD))
        text = "matches if ImageNet's mean and deviation are"
        yield Intervention("input-scale", f"{text} taken from the input", convert=lambda x: (x - mean) / std)
        yield Intervention("input-scale", f"{text} put back into the input", convert=lambda x: x * std + mean)


def _of_epsilon(suspect: Activation) -> Iterator[Intervention]:
    @contextmanager
    def changed(value: float) -> Iterator[None]:
        setattr(suspect.layer, name, value)
        try:
            yield
        finally:
            setattr(suspect.layer, name, own)

    name = next((each for each in ("eps", "epsilon", "variance_epsilon") if hasattr(suspect.layer, each)), "")
    if isinstance(own := getattr(suspect.layer, name, None), float):
        for value in _EPSILONS:
            text = f"has an epsilon of {own:g} there, and matches with {value:g}"
            yield Intervention("epsilon", text, lambda v=value: changed(v), layer=suspect)  # type: ignore[misc]


def _kernel_of(layer: Any) -> Tensor | None:
    kernel = framework_of(layer).kernel(layer)
    return kernel if isinstance(kernel, Tensor) and 2 <= kernel.dim() <= 5 else None


def _of_the_kernel(suspect: Activation, kernel: Tensor) -> Iterator[Intervention]:
    @contextmanager
    def changed(convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        kernel.copy_(convert(own := kernel.clone()).reshape(kernel.shape))
        try:
            yield
        finally:
            kernel.copy_(own)

    def experiment(text: str, convert: Callable[[Tensor], Tensor]) -> Intervention:
        return Intervention(
            "transposed-kernel", f"matches if that kernel {text}", lambda: changed(convert), layer=suspect
        )

    dims = list(range(kernel.dim()))
    channels, window = (dims[-2:], dims[:-2]) if framework_of(suspect.layer).channels_last else (dims[:2], dims[2:])
    if window:
        yield experiment("is flipped, as in a true convolution", lambda k: k.flip(window))
    for pair, spatial in itertools.product({(*channels,), (*channels[::-1],)}, {(*window,), (*window[::-1],)}):
        for order in {(*pair, *spatial), (*spatial, *pair), (pair[0], *spatial, pair[1])} - {tuple(dims)}:
            back, shape = [order.index(dim) for dim in dims], [kernel.shape[dim] for dim in order]
            yield experiment(f"has its axes in the order {list(order)}", lambda k, o=order: k.permute(o))  # type: ignore[misc]
            yield experiment(
                f"is read as {shape} and then permuted, and not only reshaped",
                lambda k, s=shape, b=back: k.reshape(s).permute(b),  # type: ignore[misc]
            )
    if not window:
        yield from _of_flattening(suspect, kernel, changed)


def _of_flattening(suspect: Activation, kernel: Tensor, changed: Callable[..., Any]) -> Iterator[Intervention]:
    """A dense layer after a flattening sees channels first in torch, and last in Keras."""
    axis = 0 if framework_of(suspect.layer).channels_last else 1
    text = "matches if its input is flattened with the channels at the other end"
    features = kernel.shape[axis]
    for rows in (each for each in suspect.channels if 1 < each < features and features % each == 0):
        for shape in ((rows, -1), (-1, rows)):

            def convert(k: Tensor, shape: tuple[int, int] = shape) -> Tensor:
                return k.unflatten(axis, shape).transpose(axis, axis + 1)

            yield Intervention("channel-order", text, lambda c=convert: changed(c), layer=suspect)  # type: ignore[misc]
