"""Naming the layer at which two models part, and the likely cause."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.frameworks import framework_of
from outsize.serving.closeness import gaps, scale_of
from outsize.serving.comparing.experiments import experiments
from outsize.serving.comparing.matching import Index, Parting, distance, laid_out_as, outputs_agree, parting
from outsize.serving.comparing.sides import Activation, Side, Trace

_UNRELATED = 0.5


@dataclass
class Diagnosis:
    """The layer at which two models part, and the cause."""

    cause: str | None
    text: str
    layer: Activation | None
    counterpart: Activation | None


class Inquiry:
    """The search for a cause.

    The first side is the one whose layers are named.
    """

    def __init__(self, sides: dict[str, Side], inputs: Any, tolerance: float) -> None:
        self._sides, self._inputs, self._tolerance = sides, inputs, tolerance
        self.traces = {name: side.trace(inputs) for name, side in sides.items()}
        self.names = self._own, self._other = sorted(sides, key=lambda name: not self.traces[name].layers)
        own, other = (self.traces[name] for name in self.names)
        self.partings = {self._own: parting(own, other, tolerance), self._other: parting(other, own, tolerance)}

    def finding(self) -> Diagnosis:
        layer, counterpart = self._culprits()
        if found := self._of_the_outputs():
            last = [next(reversed(self.traces[name].layers), None) for name in self.names]
            return Diagnosis(*found, *last)
        if dropout := self._dropout():
            return dropout
        for name, other in (self.names, self.names[::-1]):
            if found_by_trying := self._by_experiment(name, self.traces[other], self.partings[other]):
                return found_by_trying
        cause, text = (layer and counterpart and self._by_looks(layer, counterpart)) or (None, "")
        return Diagnosis(cause, text, layer, counterpart)

    def _culprits(self) -> tuple[Activation | None, Activation | None]:
        if not self.traces[self._other].layers:
            return None, None
        own, others = (self.partings[name].suspects for name in self.names)
        if not own:  # The other has a layer more.
            return next(reversed(self.traces[self._own].layers), None), next(iter(others), None)
        alike = [each for each in others if each.value.numel() == own[0].value.numel()] or others
        return own[0], min(alike, key=lambda each: each.name != own[0].name, default=None)

    def _of_the_outputs(self) -> tuple[str, str] | None:
        own, other = (self.traces[name].outputs[0] for name in self.names)
        if not own.is_floating_point() and own.shape == other.shape and gaps(own, other).unique().tolist() == [1]:
            return "labels-off-by-one", "The labels differ by exactly 1."
        if own.dim() < 2 or own.dim() != other.dim() or not own.is_floating_point():
            return None
        for axis in {1, own.dim() - 1}:
            common = min(own.shape[axis], other.shape[axis])
            for names, (early, late) in ((self.names, (own, other)), (self.names[::-1], (other, own))):
                count = min(early.shape[axis], late.shape[axis] - 1)
                if common > 1 and self._agree(early.narrow(axis, 0, count), late.narrow(axis, 1, count)):
                    return "labels-off-by-one", f"Class 0 of {names[0]} is class 1 of {names[1]}, and so on."
                if any(
                    self._agree(each, late) for each in (early.softmax(axis), early.log_softmax(axis), early.sigmoid())
                ):
                    return "last-activation", f"{names[1]} ends in a softmax or a sigmoid, and {names[0]} gives logits."
        return None

    def _dropout(self) -> Diagnosis | None:
        """No experiment repeats another's random numbers, but the zeros and the scaling show."""
        for name, other in (self.names, self.names[::-1]):
            layers, suspects = self.traces[name].layers, self.partings[name].suspects
            if suspects and (at := layers.index(suspects[0])) and _is_dropped(layers[at - 1].value, layers[at].value):
                idle = [each for each in self.partings[other].idle_before if "drop" in each.kind.lower()]
                pair = {name: layers[at], other: idle[-1] if idle else None}
                text = f"{name} drops values at random there, so it is in training mode."
                return Diagnosis("training-mode", text, pair[self._own] or layers[at], pair[self._other])
        return None

    def _by_experiment(self, name: str, other: Trace, others: Parting) -> Diagnosis | None:
        side, suspects = self._sides[name], self.partings[name].suspects
        wanted, places = Index(others.suspects, self._tolerance), [self.traces[name].layers.index(s) for s in suspects]
        layer, counterpart = self._culprits()
        for experiment in experiments(side, suspects, self._inputs):
            with suppress(RuntimeError, ValueError), experiment.change():
                trace = side.trace(experiment.convert(self._inputs))
                met = [each for at in places if at < len(trace.layers) for each in wanted.find(trace.layers[at].value)]
                if met or outputs_agree(trace.outputs, other.outputs, self._tolerance):
                    if experiment.layer and name == self._own:
                        layer = experiment.layer
                    return Diagnosis(experiment.cause, f"{name} {experiment.text}.", layer, counterpart)
        return None

    def _by_looks(self, layer: Activation, counterpart: Activation) -> tuple[str, str] | None:
        for name, each in zip(self.names, (layer, counterpart), strict=True):
            if _has_fresh_statistics(each.layer) and not all(
                _has_fresh_statistics(x.layer) for x in (layer, counterpart)
            ):
                return "weights-not-loaded", f"In {name}, that norm's statistics are still zeros and ones."
        before = self.traces[self._own].layers[layer.source] if layer.source not in (None, -1) else None
        if before and "norm" in layer.kind.lower() and self._agree(before.value, counterpart.value):
            return "weights-not-loaded", f"In {self._other}, that norm changes nothing, as before any training."
        own, others = (self.partings[name].suspects for name in self.names)
        for mine, theirs in ((mine, theirs) for mine in own[:3] for theirs in others[:2]):
            if _differ_at_the_border(mine.value, theirs.value, self._tolerance):
                return (
                    "padding",
                    "The values are the same inside, and differ, are missing or are shifted at the border.",
                )
        if self._pads_otherwise():
            return (
                "padding",
                "It matches inside once the input is shifted, as between `same` in Keras and padding in torch.",
            )
        if (same := laid_out_as(layer.value, counterpart.value)) is not None and _are_unrelated(layer.value, same):
            return "weights-not-loaded", "The two get the same input, and their outputs have nothing in common."
        return None

    def _pads_otherwise(self) -> bool:
        """With a stride, other padding takes other windows, so no value is the same."""
        for name, other in (self.names, self.names[::-1]):
            suspects, layers = self.partings[name].suspects, self.traces[name].layers
            if not suspects or (layer := suspects[0].layer) is None or suspects[0].value.dim() < 3:
                continue
            for shift in (1, -1, 2, -2, 3, -3):

                def shifted(module: Any, arguments: Any, shift: int = shift) -> Any:
                    dims = (
                        range(1, arguments[0].dim() - 1)
                        if framework_of(module).channels_last
                        else range(2, arguments[0].dim())
                    )
                    return arguments[0].roll([shift] * len(dims), list(dims)), *arguments[1:]

                with layer.register_forward_pre_hook(shifted):
                    found = self._sides[name].trace(self._inputs).layers[layers.index(suspects[0]) :][:3]
                pairs = ((mine.value, theirs.value) for mine in found for theirs in self.partings[other].suspects[:2])
                if any(_differ_at_the_border(*pair, self._tolerance) for pair in pairs):
                    return True
        return False

    def _agree(self, own: Tensor, other: Tensor) -> bool:
        return distance(own, other) <= self._tolerance


def _is_dropped(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape or not after.is_floating_point() or not (kept := (after != 0) & (before != 0)).any():
        return False
    ratios = after[kept] / before[kept]
    return bool(ratios.max() - ratios.min() < 1e-3 and ratios.min() > 1.001 and kept.sum() < (before != 0).sum())


def _has_fresh_statistics(layer: Any) -> bool:
    variance = getattr(getattr(layer, "moving_variance", None), "value", getattr(layer, "running_var", None))
    return isinstance(variance, Tensor) and bool((variance == 1).all())


def _differ_at_the_border(own: Tensor, other: Tensor, tolerance: float) -> bool:
    if own.dim() < 3 or own.dim() != other.dim() or not own.is_floating_point():
        return False
    ends = [
        (own, other),
        (own, other.movedim(-1, 1)),
        (own.movedim(-1, 1), other),
        (own.movedim(-1, 1), other.movedim(-1, 1)),
    ]
    for first, second in (pair for pair in ends if pair[0].shape[:2] == pair[1].shape[:2]):
        sizes = [min(pair) for pair in zip(first.shape[2:], second.shape[2:], strict=True)]
        for shift in range(-3, 4):
            spans = [(max(1, size // 3), size - max(1, size // 3)) for size in sizes]
            inner = first[:, :, *(slice(start, stop) for start, stop in spans)]
            moved = second[:, :, *(slice(max(0, start + shift), stop + shift) for start, stop in spans)]
            is_telling = inner.shape == moved.shape and inner.numel() > 0 and bool(inner.any())
            if is_telling and float(gaps(inner, moved).max()) <= tolerance * scale_of(first):
                return True
    return False


def _are_unrelated(own: Tensor, other: Tensor) -> bool:
    """In how they vary between samples, since their means may be alike by chance."""
    if len(own) > 1:
        own, other = own.double() - own.double().mean(0), other.double() - other.double().mean(0)
    correlation = torch.stack([own.flatten(), other.flatten()]).double().corrcoef()[0, 1]
    return bool(correlation.abs() < _UNRELATED)
