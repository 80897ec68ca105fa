"""What each metric of MONAI and TorchMetrics takes, and meters that give it that.

MONAI's take decisions or probabilities and check neither. Those of TorchMetrics guess in each batch whether it has
logits. Here a metric is tallied under each interpretation that no batch has ruled out, and the end decides.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.runtime.frameworks import framework_of
from outsize.training.meters import FunctionMeter, KerasMeter, Meter, MonaiMeter, StatefulMeter, torchmetrics_in
from outsize.training.metric_inputs import (
    Interpretation,
    channels_first,
    class_channels,
    is_one_hot,
    may_be_probabilities,
    refuse,
)

_MONAI_DECISIONS = frozenset(
    "AbsoluteVolumeDifferenceMetric ConfusionMatrixMetric DiceMetric FBetaScore GeneralizedDiceScore "
    "HausdorffDistanceMetric MeanIoU MetricsReloadedWrapper SurfaceDiceMetric SurfaceDistanceMetric".split()
)
_MONAI_RANKINGS = frozenset({"AveragePrecisionMetric", "ROCAUCMetric"})
_MONAI_PROBABILITIES = _MONAI_RANKINGS | {"CalibrationErrorMetric"}
# The first that is left at the end counts.
_ALL = [Interpretation(is_exclusive, are_logits) for is_exclusive in (True, False) for are_logits in (False, True)]

# For each interpretation that a batch allows, a function that gives the metric's two arguments.
Arguments = dict[Interpretation, Callable[[], tuple[Any, Any]]]


def is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))


def monai_classes(metric: Any) -> set[str]:
    return {each.__name__ for each in type(metric).__mro__ if each.__module__.startswith("monai.metrics")}


def meter_for(metric: Any, *, channels_last: bool, are_logits: bool) -> Meter:
    """With `are_logits`, the loss has shown that the output is not probabilities."""
    if framework_of(metric).kind_of(metric) == "metric":
        return KerasMeter(metric)
    if "CumulativeIterationMetric" in monai_classes(metric):
        arguments = _for_monai
        make: Callable[[], Meter] = lambda: MonaiMeter(metric)  # noqa: E731
    elif not is_stateful(metric):
        return FunctionMeter(metric)
    elif family := _torchmetrics_family(metric):
        arguments = _for_segmentation if family == "segmentation" else _for_classification
        make = lambda: StatefulMeter(copy.deepcopy(metric))  # noqa: E731
    else:
        return StatefulMeter(metric)
    allowed = [each for each in _ALL if each.are_logits or each.is_exclusive or not are_logits]
    return _Interpreting(make, lambda output, target: arguments(metric, output, target, channels_last), allowed)


class _Interpreting:
    """A meter for each interpretation that all batches so far allow."""

    def __init__(
        self, make: Callable[[], Meter], arguments: Callable[[Any, Any], Arguments], allowed: list[Interpretation]
    ) -> None:
        self._make, self._arguments = make, arguments
        self._meters: dict[Interpretation, Meter | None] = dict.fromkeys(allowed)

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None:
        self._keep_only(arguments := self._arguments(output, target))
        for each in self._meters:
            self._meter(each).update(*arguments[each](), weight, samples)

    def state(self) -> Any:
        return [[_ALL.index(each), meter and meter.state()] for each, meter in self._meters.items()]

    def absorb(self, states: list[Any]) -> None:
        others = [{_ALL[at]: state for at, state in each} for each in states]
        for other in others:
            self._keep_only(other)
        first = next(iter(self._meters))
        self._meter(first).absorb([other[first] for other in others if other[first] is not None])

    def result(self) -> Any:
        return self._meter(next(iter(self._meters))).result()

    def _meter(self, interpretation: Interpretation) -> Meter:
        self._meters[interpretation] = meter = self._meters[interpretation] or self._make()
        return meter

    def _keep_only(self, allowed: dict[Interpretation, Any]) -> None:
        self._meters = {each: meter for each, meter in self._meters.items() if each in allowed}
        if not self._meters:
            refuse("some targets have exactly one class at every point, and others have several or none")


def _as_given(output: Any, target: Any) -> Arguments:
    return {_ALL[0]: lambda: (output, target)}


def _for_monai(metric: Any, output: Any, target: Any, channels_last: bool) -> Arguments:
    kinds = monai_classes(metric)
    if "RegressionMetric" in kinds and isinstance(output, Tensor):
        return _as_given(*channels_first(output, target, channels_last=channels_last))
    is_decided = not output.is_floating_point() if isinstance(output, Tensor) else isinstance(output, list)
    if not kinds & (_MONAI_DECISIONS | _MONAI_PROBABILITIES) or (is_decided and isinstance(target, list)):
        return _as_given(output, target)
    output, target = channels_first(output, target, channels_last=channels_last)
    classes = getattr(metric, "num_classes", None) or 1
    if (
        output.shape[1] == 1
        and classes > 1
        and torch.equal(output, output.long().clamp(0, classes - 1).to(output.dtype))
    ):
        return dict.fromkeys(_ALL, lambda: (output, target))  # It has class numbers, which this metric can take.
    if is_decided and not may_be_probabilities(output):
        refuse("the output has class numbers. Give it the scores, or one channel for each class")
    ignored, is_ranking = getattr(metric, "ignore_index", None), bool(kinds & _MONAI_RANKINGS)
    found = _of_classes(output, target, ignored, takes_decisions=bool(kinds & _MONAI_DECISIONS))

    def as_rows(arguments: Callable[[], tuple[Any, Any]]) -> Callable[[], tuple[Any, Any]]:
        return lambda: tuple(each.movedim(1, -1).flatten(0, -2) for each in arguments())

    return {each: as_rows(arguments) for each, arguments in found.items()} if is_ranking else found


def _of_classes(output: Tensor, target: Tensor, ignored: int | None, *, takes_decisions: bool) -> Arguments:
    """Both have their channels first, and the metric takes a channel for each class."""
    channels, output = class_channels(output, target, ignored), output if output.is_floating_point() else output.float()
    has_numbers = target.shape[1] < output.shape[1]
    may_be_exclusive = has_numbers or is_one_hot(channels)
    # A few samples may each have one label by chance. The many points of a mask do not.
    must_be_exclusive = has_numbers or (may_be_exclusive and channels.dim() > 2)
    is_in_range = may_be_probabilities(output)

    def is_allowed(each: Interpretation) -> bool:
        if each.is_exclusive and takes_decisions:  # The largest is the same for both.
            return may_be_exclusive and not each.are_logits
        return (may_be_exclusive if each.is_exclusive else not must_be_exclusive) and (each.are_logits or is_in_range)

    def arguments(each: Interpretation) -> Callable[[], tuple[Any, Any]]:
        return lambda: (each.decisions(output) if takes_decisions else each.probabilities(output), channels)

    return {each: arguments(each) for each in _ALL if is_allowed(each)}


def _torchmetrics_family(metric: Any) -> str | None:
    """That of all its parts, if they are of one. A wrapper or a collection passes its arguments on."""
    families = set[str | None]()
    for part in torchmetrics_in(metric):
        home = next(each for each in type(part).__mro__ if each.__module__.startswith("torchmetrics."))
        if home is not type(part) and type(part).update is not home.update:  # type: ignore[attr-defined]
            return None
        if home.__module__.startswith("torchmetrics.segmentation"):
            families.add("segmentation" if part is metric else None)
        elif home.__module__.startswith("torchmetrics.classification"):
            task = next((each for each in ("Binary", "Multilabel", "Multiclass") if each in home.__name__), None)
            families.add(task)
        elif home.__name__ not in ("ClasswiseWrapper", "CompositionalMetric"):
            families.add(None)
    return families.pop() if len(families) == 1 else None


def _for_classification(metric: Any, output: Any, target: Any, channels_last: bool) -> Arguments:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.is_floating_point()):
        return _as_given(output, target)
    is_exclusive = (family := _torchmetrics_family(metric)) == "Multiclass"
    if is_exclusive and output.dim() != target.dim() + 1:
        if (output % 1).any():
            refuse(f"the output is {list(output.shape)} and the target {list(target.shape)}, not one class number each")
        return dict.fromkeys(_ALL, lambda: (output, target))
    if channels_last and family != "Binary":
        output, target = output.movedim(-1, 1), target if is_exclusive else target.movedim(-1, 1)
    output = output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    logits = Interpretation(is_exclusive, are_logits=True)
    found: Arguments = {logits: lambda: (logits.probabilities(output), target)}
    return found | ({Interpretation(is_exclusive): lambda: (output, target)} if may_be_probabilities(output) else {})


def _for_segmentation(metric: Any, output: Any, target: Any, channels_last: bool) -> Arguments:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return _as_given(output, target)
    output, target = channels_first(output, target, channels_last=channels_last)
    form = getattr(metric, "input_format", "one-hot")

    def in_its_form(arguments: Callable[[], tuple[Any, Any]]) -> Callable[[], tuple[Any, Any]]:
        def converted() -> tuple[Any, Any]:
            decided, channels = (part.long() for part in arguments())
            if form == "one-hot":
                return decided, channels
            if output.shape[1] == 1:
                decided, channels = (torch.cat([1 - part, part], 1) for part in (decided, channels))
            return decided.argmax(1) if form == "index" else decided, channels.argmax(1)

        return converted

    found = _of_classes(output, target, None, takes_decisions=True)
    if form != "one-hot" and output.shape[1] > 1:
        found = {each: arguments for each, arguments in found.items() if each.is_exclusive}
    return {each: in_its_form(arguments) for each, arguments in found.items()}
