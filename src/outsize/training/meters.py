"""One interface for each kind of metric: functions, and the objects of TorchMetrics, Keras and MONAI."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from outsize.data.samples import copied
from outsize.runtime.frameworks import framework_of_function
from outsize.runtime.reachable import is_users_code
from outsize.runtime.trees import moved
from outsize.training.metric_inputs import refuse


class Meter(Protocol):
    """One metric over one validation."""

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None: ...

    def state(self) -> Any:
        """Tensors and plain data, for another process's meter to `absorb`."""

    def absorb(self, states: list[Any]) -> None: ...

    def result(self) -> Any:
        """A number, a vector or a dict. The user's object is left empty."""


class Mean:
    """A running weighted mean."""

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


class NamedMeans(dict[str, Mean]):
    """Several running means, by name."""

    def add(self, name: str, mean: Any, count: Any) -> None:
        self.setdefault(name, Mean()).add(mean, count)

    def state(self) -> dict[str, list[float]]:
        return {name: mean.state for name, mean in self.items()}

    def absorb(self, states: list[dict[str, list[float]]]) -> None:
        for name, (total, count) in (item for state in states for item in state.items()):
            self.add(name, total / (count or 1), count)

    def result(self) -> dict[str, float]:
        return {name: mean.value for name, mean in self.items()}


class FunctionMeter:
    """The mean of what a function returns for each batch."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._means, self._takes_weight = function, NamedMeans(), _takes_weight(function)
        first = [parameter.name for parameter in _positional(function)[:1]]
        self._is_target_first = framework_of_function(function).takes_target_first(function) or first == ["y_true"]
        self._is_monais = str(getattr(getattr(function, "func", function), "__module__", "")).startswith(
            "monai.metrics"
        )

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None:
        if self._is_monais and isinstance(output, Tensor) and (output != output.round()).any():
            refuse("it is a function of MONAI, and the output has scores. Its class, such as `DiceMetric()`, works")
        pair = (target, output) if self._is_target_first else (output, target)
        self._average("", self._function(*pair, *[weight] * (self._takes_weight and weight is not None)), samples)

    def _average(self, name: str, found: Any, samples: int) -> None:
        if isinstance(found, Mapping):
            for key, each in found.items():
                self._average(f"{name}.{key}" if name else str(key), each, samples)
            return
        values = torch.as_tensor(found[0] if isinstance(found, tuple) else found).cpu().double()
        count = found[1] if isinstance(found, tuple) else values.numel() if values.dim() else samples
        self._means.add(name, values.mean(), count)

    def state(self) -> Any:
        return self._means.state()

    def absorb(self, states: list[Any]) -> None:
        self._means.absorb(states)

    def result(self) -> Any:
        return (found := self._means.result()).get("", found)


class KerasMeter:
    """As one of the `metrics` of Keras's `compile`, which get no weights."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        metric.reset_state()

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None:
        self._metric.update_state(target, output)

    def state(self) -> Any:
        return [variable.value for variable in self._metric.variables]

    def absorb(self, states: list[Any]) -> None:
        add_to_variables(self._metric.variables, states)

    def result(self) -> Any:
        found = copied(self._metric.result())  # It may be a view of a variable.
        self._metric.reset_state()
        return found


def add_to_variables(variables: list[Any], states: list[list[Tensor]]) -> None:
    for state in states:
        for variable, value in zip(variables, state, strict=True):
            variable.assign_add(value)


class StatefulMeter:
    """An object with `update`, `compute` and `reset`. Only those of TorchMetrics can be merged."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._takes_weight = metric, _takes_weight(metric.update)
        metric.reset()

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None:
        self._metric.update(output, target, *[weight] * (self._takes_weight and weight is not None))

    def state(self) -> Any:
        return [each.metric_state for each in torchmetrics_in(self._metric)]

    def absorb(self, states: list[Any]) -> None:
        for at, metric in enumerate(torchmetrics_in(self._metric)):
            for name, own in metric.metric_state.items():
                theirs = [moved(state[at][name], metric.device) for state in states]
                setattr(metric, name, _combined(metric._reductions[name], [own, *theirs]))

    def result(self) -> Any:
        found = self._metric.compute()
        self._metric.reset()
        return found


def torchmetrics_in(metric: Any) -> list[Any]:
    modules = metric.modules() if isinstance(metric, nn.Module) else []
    return [each for each in modules if hasattr(each, "_reductions")]


def _combined(reduce: Any, states: list[Any]) -> Any:
    return [item for state in states for item in state] if isinstance(states[0], list) else reduce(torch.stack(states))


class MonaiMeter:
    """One of MONAI's cumulative metrics: it keeps rows for each sample, and `aggregate` reduces them."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._rows = copy.deepcopy(metric), list[list[Tensor]]()

    def update(self, output: Any, target: Any, weight: Any, samples: int) -> None:
        self._metric.reset()
        rows = self._metric(output, target)
        parts = rows if isinstance(rows, list | tuple) else [rows]
        self._rows.append([each.as_subclass(Tensor).to("cpu", copy=True) for each in parts])

    def state(self) -> Any:
        return [torch.cat(column) for column in zip(*self._rows, strict=True)]

    def absorb(self, states: list[Any]) -> None:
        self._rows += filter(None, states)

    def result(self) -> Any:
        if not self._rows:
            return float("nan")
        self._metric.reset()
        self._metric.extend(*(state := self.state()))
        found = self._metric.aggregate()
        if not isinstance(found, list):
            is_by_class = getattr(self._metric, "reduction", None) == "mean_batch" and state[0].dim() == 2
            return _nan_where(state[0].isnan().all(0), self._value(found)) if is_by_class else self._value(found)
        values, names = list(map(self._value, found)), getattr(self._metric, "metric_name", range(len(found)))
        return values[0] if len(values) == 1 else dict(zip(names, values, strict=True))

    def _value(self, found: Any) -> Any:
        found = found[0] if isinstance(found, tuple) and getattr(self._metric, "get_not_nans", False) else found
        return found.item() if isinstance(found, Tensor) and found.numel() == 1 else found


def _nan_where(is_absent: Tensor, by_class: Any) -> Any:
    """MONAI gives 0 for a class that no sample has, which would read as the worst score or the best distance."""
    if isinstance(by_class, dict) and len(by_class) == len(is_absent):
        return {name: math.nan if absent else by_class[name] for name, absent in zip(by_class, is_absent, strict=True)}
    is_vector = isinstance(by_class, Tensor) and by_class.shape == is_absent.shape
    return by_class.masked_fill(is_absent, math.nan) if is_vector else by_class


def _positional(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # It is written in C.
        return []
    return [each for each in parameters.values() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _takes_weight(function: Any) -> bool:
    """In a library's function, an optional `weight` may be that of the classes, as in `cross_entropy`."""
    if len(parameters := _positional(function)) < 3:
        return False
    code = inspect.unwrap(function.forward if isinstance(function, nn.Module) else function)
    is_named = parameters[2].name in ("weight", "weights", "sample_weight")
    return parameters[2].default is inspect.Parameter.empty or (
        is_named and is_users_code(getattr(code, "__func__", code))
    )
