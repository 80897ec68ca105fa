"""Pairing the layers of two traces by what they give, so that neither names, layouts nor fused layers matter."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from outsize.serving.closeness import gaps, relative_gap, scale_of
from outsize.serving.comparing.sides import Activation, Trace


def laid_out_as(own: Tensor, other: Tensor) -> Tensor | None:
    """The other with its channels where they fit best, or `None` if its size is another."""
    if own.numel() != other.numel():
        return None
    turned = [other, *([other.movedim(1, -1), other.movedim(-1, 1)] if other.dim() > 2 else [])]
    fitting = [each for each in turned if each.shape == own.shape] or [each.reshape(own.shape) for each in turned]
    return min(fitting, key=lambda each: float(gaps(own, each).sum())) if len(fitting) > 1 else fitting[0]


def distance(own: Tensor, other: Tensor) -> float:
    return math.inf if (same := laid_out_as(own, other)) is None else relative_gap(own, same)


def outputs_agree(own: list[Tensor], other: list[Tensor], tolerance: float) -> bool:
    return len(own) == len(other) and all(distance(*pair) <= tolerance for pair in zip(own, other, strict=True))


class Index:
    """Finds a trace's layers that give some value."""

    def __init__(self, layers: list[Activation], tolerance: float) -> None:
        self._tolerance, self._by_size = tolerance, defaultdict(list)
        for layer in layers:
            self._by_size[layer.value.numel()].append((scale_of(layer.value), layer))

    def find(self, value: Tensor) -> list[Activation]:
        scale, candidates = scale_of(value), self._by_size[value.numel()]
        near = (layer for own, layer in candidates if abs(own - scale) <= self._tolerance * max(own, scale))
        return [layer for layer in near if distance(value, layer.value) <= self._tolerance]


@dataclass
class Parting:
    """Where one trace leaves the other.

    Attributes:
        partners: For each layer, the other's that gives the same.
        suspects: The first layer that gives something new, and those that follow straight from it.
    """

    partners: list[Activation | None]
    suspects: list[Activation]
    idle_before: list[Activation]


def parting(own: Trace, other: Trace, tolerance: float) -> Parting:
    index, layers, used = Index(other.layers, tolerance), own.layers, set[Activation]()
    partners: list[Activation | None] = []
    for layer in layers:
        found = sorted(index.find(layer.value), key=lambda each: (each in used, each.name != layer.name))
        if found and found[0] in used and not _is_idle(layers, len(partners)):
            found = []  # It nearly passes its input on, as a norm with fresh statistics does.
        partners.append(next(iter(found), None))
        used.update(found[:1])
    # A layer that the other side has fused into the next one has no partner, and yet is right.
    is_right = [each is not None for each in partners]
    for at in reversed(range(len(layers) - 1)):
        is_right[at] |= is_right[at + 1] and layers[at + 1].source in (at, None)
    first = next((at for at in range(len(layers)) if not is_right[at] and not _is_idle(layers, at)), None)
    if first is None:
        return Parting(partners, [], [])
    last = first
    while last + 1 < len(layers) and last - first < 3 and layers[last + 1].source in (last, None):
        last += 1
    idle = [layers[at] for at in range(max(0, first - 2), first) if _is_idle(layers, at)]
    return Parting(partners, layers[first : last + 1], idle)


def _is_idle(layers: list[Activation], at: int) -> bool:
    """It only passes its input on, perhaps in another shape."""
    if layers[at].kind in ("Transpose", "Permute", "Flatten", "Reshape", "Identity"):
        return True
    source = layers[at].source if layers[at].kind else at - 1  # A dump does not tell.
    return (
        source is not None and source >= 0 and torch.equal(layers[source].value.flatten(), layers[at].value.flatten())
    )
