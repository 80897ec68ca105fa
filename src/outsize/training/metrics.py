"""A job's metrics over a whole validation: functions, TorchMetrics objects and Keras's, behind one face."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.moving import moved
from outsize.nn.extents import without_padding
from outsize.nn.keras_models import is_keras
from outsize.training.losses import Outcome, kind_of, takes_target_first

Metrics = Mapping[str, Any] | Sequence[Any] | Any
_LONGEST_VECTOR = 100


def named_metrics(metrics: Metrics | None) -> dict[str, Any]:
    if isinstance(metrics, Mapping) and not _is_stateful(metrics):
        named = {str(name): metric for name, metric in metrics.items()}
    else:
        listed = [] if metrics is None else metrics if isinstance(metrics, list | tuple) else [metrics]
        named = {_name_of(metric): metric for metric in listed}
        if len(named) < len(listed):
            raise ValueError("Two of the `metrics` have one name. Give them as a dict, by name.")
    for name, metric in named.items():
        if not (callable(metric) or _is_stateful(metric)) or isinstance(metric, type):
            raise TypeError(
                f"The metric {name!r} is {kind_of(metric)}. It has to be a function of the output and the target, "
                "or an object of TorchMetrics or Keras."
            )
    if "loss" in named:
        raise ValueError('No metric can be named "loss".')
    return named


def _name_of(metric: Any) -> str:
    return getattr(metric, "__name__", None) or (metric.name if is_keras(metric, "Metric") else type(metric).__name__)


def _is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))


def can_be_merged(metrics: dict[str, Any]) -> bool:
    """Whether several processes may each tally some of the batches."""
    stateful = [metric for metric in metrics.values() if _is_stateful(metric)]
    states = [(each, *state) for each in _torchmetrics_in(metrics) for state in each.metric_state.items()]
    are_known = all(isinstance(value, list) or each._reductions[name] for each, name, value in states)
    return are_known and all(_torchmetrics_in({"": metric}) for metric in stateful)


def _torchmetrics_in(metrics: dict[str, Any]) -> list[Any]:
    modules = [each for metric in metrics.values() if isinstance(metric, nn.Module) for each in metric.modules()]
    return [each for each in modules if hasattr(each, "_reductions")]


def _combined(reduce: Any, states: list[Any]) -> Any:
    return [item for state in states for item in state] if isinstance(states[0], list) else reduce(torch.stack(states))


class Mean:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0.0

    def add(self, mean: Any, count: Any) -> None:
        if count := float(count):  # The mean of nothing is NaN.
            self._total, self._count = self._total + float(mean) * count, self._count + count

    @property
    def state(self) -> list[float]:
        return [self._total, self._count]

    @property
    def value(self) -> float:
        return self._total / self._count if self._count else float("nan")


class Tally:
    """The loss, its parts and the metrics."""

    def __init__(self, metrics: dict[str, Any], model: nn.Module, gpu: torch.device | None) -> None:
        self._metrics, self._means, self.samples = metrics, dict[str, Mean](), 0
        self._compiled: Any = model if is_keras(model, "Model") and getattr(model, "compiled", False) else None
        for metric in metrics.values():
            if gpu and isinstance(metric, nn.Module):
                metric.to(gpu)
        self._reset()

    def add(self, outcome: Outcome, samples: int) -> None:
        self.samples += samples
        losses = ({} if outcome.loss is None else {"loss": outcome.loss}) | outcome.parts
        for name, loss in losses.items():
            self._means.setdefault(name, Mean()).add(loss, samples if outcome.count is None else outcome.count)
        if outcome.output is None:
            if self._metrics:
                raise TypeError(
                    'For `metrics`, `step` has to return a dict with "output" and "target" beside the loss.'
                )
            return
        weight = [] if outcome.weight is None else [outcome.weight]
        if not outcome.padding:
            return self._measure(outcome.input, samples, outcome.output, outcome.target, *weight)
        is_last = outcome.padding.channels_last
        for _, own in without_padding(outcome.output, outcome.target, *weight, channels_last=is_last):
            self._measure(outcome.input, 1, *own)

    def result(self) -> dict[str, float]:
        found: dict[str, Any] = {name: mean.value for name, mean in self._means.items()}
        if self._compiled:
            found = found | self._compiled.get_metrics_result() | {"loss": found.get("loss")}
        for name, metric in self._metrics.items():
            if is_keras(metric, "Metric") or _is_stateful(metric):
                found[name] = metric.result() if is_keras(metric, "Metric") else metric.compute()
        self._reset()
        return dict(_numbers("", found))

    def state(self) -> dict[str, Any]:
        """For another process's tally to `absorb`."""
        return {
            "means": {name: mean.state for name, mean in self._means.items()},
            "keras": [variable.value for variable in self._keras_variables()],
            "torchmetrics": [each.metric_state for each in _torchmetrics_in(self._metrics)],
        }

    def absorb(self, others: list[dict[str, Any]]) -> None:
        for state in others:
            for name, (total, count) in state["means"].items():
                self._means.setdefault(name, Mean()).add(total / (count or 1), count)
            for variable, value in zip(self._keras_variables(), state["keras"], strict=True):
                variable.assign_add(value)
        for at, metric in enumerate(_torchmetrics_in(self._metrics)):
            for name, own in metric.metric_state.items():
                theirs = [moved(state["torchmetrics"][at][name], metric.device) for state in others]
                setattr(metric, name, _combined(metric._reductions[name], [own, *theirs]))

    def _keras_variables(self) -> list[Any]:
        own = [variable for each in self._metrics.values() if is_keras(each, "Metric") for variable in each.variables]
        return own + (self._compiled.metrics_variables if self._compiled else [])

    def _measure(self, input: Any, samples: int, output: Any, target: Any, weight: Any = None) -> None:
        if self._compiled:
            self._compiled.compute_metrics(input, target, output, weight)
        for name, metric in self._metrics.items():
            if is_keras(metric, "Metric"):
                metric.update_state(target, output)
            elif _is_stateful(metric):
                metric.update(output, target)
            else:
                found = metric(target, output) if takes_target_first(metric) else metric(output, target)
                self._average(name, found, samples)

    def _average(self, name: str, found: Any, samples: int) -> None:
        if isinstance(found, Mapping):
            for key, each in found.items():
                self._average(f"{name}.{key}", each, samples)
            return
        values = torch.as_tensor(found[0] if isinstance(found, tuple) else found).cpu().double()
        count = found[1] if isinstance(found, tuple) else values.numel() if values.dim() else samples
        self._means.setdefault(name, Mean()).add(values.mean(), count)

    def _reset(self) -> None:
        if self._compiled:
            self._compiled.reset_metrics()
        for metric in self._metrics.values():
            if is_keras(metric, "Metric") or _is_stateful(metric):
                metric.reset_state() if is_keras(metric, "Metric") else metric.reset()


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
