"""A job's loss and metrics over a whole validation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.padding import Padding
from outsize.nn.extents import is_padding, without_padding
from outsize.runtime.frameworks import framework_of
from outsize.training.losses import Outcome, kind_of
from outsize.training.meters import NamedMeans, add_to_variables, torchmetrics_in
from outsize.training.metric_inputs import AmbiguousInput, applies_a_sigmoid
from outsize.training.metric_kinds import is_stateful, meter_for, monai_classes

Metrics = Mapping[str, Any] | Sequence[Any] | Any
_LONGEST_VECTOR = 100


def named_metrics(metrics: Metrics | None) -> dict[str, Any]:
    if isinstance(metrics, Mapping) and not is_stateful(metrics):
        named = {str(name): metric for name, metric in metrics.items()}
    else:
        listed = [] if metrics is None else metrics if isinstance(metrics, list | tuple) else [metrics]
        named = {_name_of(metric): metric for metric in listed}
        if len(named) < len(listed):
            raise ValueError("Two of the `metrics` have one name. Give them as a dict, by name.")
    for name, metric in named.items():
        if not (callable(metric) or is_stateful(metric)) or isinstance(metric, type):
            raise TypeError(
                f"The metric {name!r} is {kind_of(metric)}. It has to be a function of the output and the target, "
                "or an object of TorchMetrics, Keras or MONAI."
            )
        if (kinds := monai_classes(metric)) and "CumulativeIterationMetric" not in kinds:
            raise TypeError(
                f"The metric {name!r} is MONAI's {type(metric).__name__}, which does not add up over batches. Give a "
                "function that calls it, or an object with `update`, `compute` and `reset`."
            )
    if "loss" in named:
        raise ValueError('No metric can be named "loss".')
    return named


def _name_of(metric: Any) -> str:
    has_name = framework_of(metric).kind_of(metric) == "metric"
    return getattr(metric, "__name__", None) or (metric.name if has_name else type(metric).__name__)


def can_be_merged(metrics: dict[str, Any]) -> bool:
    """Whether several processes may each tally some of the batches."""
    parts = [each for metric in metrics.values() for each in torchmetrics_in(metric)]
    states = [(each, *state) for each in parts for state in each.metric_state.items()]
    are_known = all(isinstance(value, list) or each._reductions[name] for each, name, value in states)
    return are_known and all(torchmetrics_in(metric) for metric in metrics.values() if is_stateful(metric))


class MetricTotals:
    """A validation's running totals: the loss, its parts and the metrics.

    Args:
        loss: The job's, which may tell what the output is.
        padding: That of the batches.
    """

    def __init__(
        self,
        metrics: dict[str, Any],
        model: nn.Module,
        gpu: torch.device | None,
        loss: Any = None,
        padding: Padding | None = None,
    ) -> None:
        self._losses, self._padding, self.samples = NamedMeans(), padding, 0
        self._compiled = (framework := framework_of(model)).compiled(model)
        self._reset_compiled()
        for metric in metrics.values():
            if gpu and isinstance(metric, nn.Module):
                metric.to(gpu)
        options = {
            "channels_last": padding.channels_last if padding else framework.has_channels_last(model),
            "are_logits": applies_a_sigmoid(getattr(self._compiled, "loss", None) if loss is None else loss),
        }
        self._meters = {name: meter_for(metric, **options) for name, metric in metrics.items()}

    def add(self, outcome: Outcome, samples: int) -> None:
        self.samples += samples
        losses = ({} if outcome.loss is None else {"loss": outcome.loss}) | outcome.parts
        for name, loss in losses.items():
            self._losses.add(name, loss, samples if (terms := outcome.terms) is None else terms)
        if outcome.output is None:
            if self._meters:
                raise TypeError(
                    'For `metrics`, `step` has to return a dict with "output" and "target" beside the loss.'
                )
            return
        weight = [] if outcome.weight is None else [outcome.weight]
        if not (padding := outcome.padding or self._padding_in(outcome)):
            return self._measure(outcome.input, samples, outcome.output, outcome.target, *weight)
        for _, own in without_padding(outcome.output, outcome.target, *weight, channels_last=padding.channels_last):
            self._measure(outcome.input, 1, *own)

    def result(self) -> dict[str, float]:
        found: dict[str, Any] = self._losses.result()
        if self._compiled:
            found = found | self._compiled.get_metrics_result() | {"loss": found.get("loss")}
        self._reset_compiled()
        return dict(_numbers("", found | {name: meter.result() for name, meter in self._meters.items()}))

    def state(self) -> dict[str, Any]:
        """For another process's tally to `absorb`."""
        return {
            "losses": self._losses.state(),
            "compiled": [variable.value for variable in self._compiled_variables()],
            "meters": [meter.state() for meter in self._meters.values()],
        }

    def absorb(self, others: list[dict[str, Any]]) -> None:
        self._losses.absorb([state["losses"] for state in others])
        add_to_variables(self._compiled_variables(), [state["compiled"] for state in others])
        for at, (name, meter) in enumerate(self._meters.items()):
            with _naming(name):
                meter.absorb([state["meters"][at] for state in others])

    def _reset_compiled(self) -> None:
        if self._compiled:
            self._compiled.reset_metrics()

    def _compiled_variables(self) -> list[Any]:
        return self._compiled.metrics_variables if self._compiled else []

    def _padding_in(self, outcome: Outcome) -> Padding | None:
        """A `step` may return its output and its target with the padding still on."""
        output, target = outcome.output, outcome.target
        are_grids = all(isinstance(each, Tensor) and each.dim() > 2 for each in (output, target))
        return self._padding if self._padding and are_grids and is_padding(target).any() else None

    def _measure(self, input: Any, samples: int, output: Any, target: Any, weight: Any = None) -> None:
        if self._compiled:
            self._compiled.compute_metrics(input, target, output, weight)
        for name, meter in self._meters.items():
            with _naming(name):
                meter.update(output, target, weight, samples)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except AmbiguousInput as error:
        raise ValueError(
            f"The input of the metric {name!r} is ambiguous: {error}. Give the job a function that prepares both for "
            "it, as in `lambda output, target: metric(decided(output), target)`, or a `step` that returns them ready."
        ) from None


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A dict or a short vector gives `name.key` for each of its numbers."""
    value = value.tolist() if hasattr(value, "tolist") and not _is_large(value) else value
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}.{key}" if name else str(key), each)


def _is_large(value: Any) -> bool:
    return (value.numel() if isinstance(value, Tensor) else value.size) > _LONGEST_VECTOR
