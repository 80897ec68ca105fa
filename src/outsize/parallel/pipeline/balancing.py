"""Measuring one forward pass, and cutting it into runs of units that cost about the same."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call, tensors_in
from outsize.parallel.pipeline.units import TRUNK, Units
from outsize.runtime import private

# At work in the backward pass, beside what was kept: an operation's two gradients and its workspace.
_TRANSIENT_COPIES = 3
_HALVINGS = 40


@dataclass
class Cost:
    """What one unit takes in one forward pass.

    Attributes:
        kept_bytes: Its results that the backward pass needs.
        first_input_bytes: What is copied if a stage begins here.
        weights: The numbers of those that it reads.
        new_weights: Those that no earlier unit has read. Its process holds them.
    """

    seconds: float = 0.0
    kept_bytes: int = 0
    first_input_bytes: int = 0
    largest_bytes: int = 0
    weights: set[int] = field(default_factory=set)
    new_weights: set[int] = field(default_factory=set)


class WeightBytes(NamedTuple):
    """What a weight takes in its holder, with the optimizer's state, and in another process that reads it."""

    held: int
    borrowed: int


class _Needed(Exception):
    """The forward pass takes a gradient of its own."""


class _Profiler(private.Mode):
    """The mode that measures each unit."""

    def __init__(self, units: Units, weights: list[Tensor]) -> None:
        super().__init__()
        self.costs, self._units = defaultdict[str, Cost](Cost, {TRUNK: Cost()}), units
        self._seen: set[int] = set()
        self._numbers = {private.storage_id(each.untyped_storage()): at for at, each in enumerate(weights)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (
            isinstance(func, private.HigherOrderOperator)
            or (call := Call(describe(func), args, kwargs or {})).op.is_view
        ):
            return func(*args, **kwargs or {})
        numbers = [self._numbers.get(private.storage_id(each.untyped_storage())) for each in call.tensors]
        weights = [number for number in numbers if number is not None]
        if (unit := self._units.of(weights)) not in self.costs:
            inputs = [each for each, number in zip(call.tensors, numbers, strict=True) if number is None]
            self.costs[unit].first_input_bytes = sum(each.nbytes for each in inputs)
        cost, started = self.costs[unit], time.perf_counter()
        results = call.run()
        for result in tensors_in(results):
            if result.is_cuda:
                torch.cuda.synchronize()
            if private.storage_id(result.untyped_storage()) not in self._numbers:
                vars(result.untyped_storage()).setdefault("made_by", cost)
        cost.seconds += time.perf_counter() - started
        cost.largest_bytes = max([cost.largest_bytes, *(each.nbytes for each in (*call.tensors, *tensors_in(results)))])
        cost.weights.update(weights)
        cost.new_weights.update(set(weights) - self._seen)
        self._seen.update(weights)
        return results

    def note_kept(self, tensor: Tensor) -> None:
        if private.has_plain_storage(tensor) and (cost := vars(tensor.untyped_storage()).get("made_by")):
            cost.kept_bytes += tensor.untyped_storage().nbytes()
            vars(tensor.untyped_storage())["made_by"] = None


def measure(forward: Callable[[], object], units: Units, weights: list[Tensor]) -> dict[str, Cost]:
    """What autograd would keep is only counted, so the pass takes no more memory than a prediction."""

    def attempt(*, keeps: bool) -> dict[str, Cost]:
        def pack(tensor: Tensor) -> Tensor | None:
            meter.note_kept(tensor)
            return tensor.detach() if keeps else None

        def unpack(tensor: Tensor | None) -> Tensor:
            if tensor is None:
                raise _Needed
            return tensor

        with (
            units.during_a_pass(lambda _: None),
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
            _Profiler(units, weights) as meter,
        ):
            forward()
        return dict(meter.costs)

    with suppress(_Needed):
        return attempt(keeps=False)
    return attempt(keeps=True)


def balanced(
    costs: dict[str, Cost], weight_bytes: list[WeightBytes], size: int, *, weighs_time: bool
) -> dict[str, int]:
    """The process of each unit, such that the largest share of memory, or of memory and time, is least."""

    def runs(most: float) -> list[list[str]]:
        found, stage = [[TRUNK]], _Stage(costs[TRUNK], weight_bytes)
        for left, (unit, cost) in zip(range(len(costs) - 1, 0, -1), list(costs.items())[1:], strict=True):
            stage.add(cost)
            is_over = max(stage.nbytes / whole.nbytes, weighs_time * stage.seconds / whole.seconds) > most
            if (is_over or left <= size - len(found)) and found != [[TRUNK]]:
                found.append([])
                stage = _Stage(cost, weight_bytes)
            found[-1].append(unit)
        return found

    whole = _Stage(Cost(seconds=1e-9, kept_bytes=1), weight_bytes)
    for cost in costs.values():
        whole.add(cost)
    low, high = 0.0, 2.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if len(runs(middle)) <= size else (middle, high)
    return {unit: rank for rank, run in enumerate(runs(high)) for unit in run}


class _Stage:
    """A run of units, and what it takes."""

    def __init__(self, first: Cost, weight_bytes: list[WeightBytes]) -> None:
        self.seconds, self._held_bytes, self._largest_bytes = 0.0, first.first_input_bytes, 0
        self._weights, self._weight_bytes = set[int](), weight_bytes
        self.add(first)

    def add(self, cost: Cost) -> None:
        self.seconds += cost.seconds
        for number in cost.weights - self._weights:
            self._held_bytes += (
                self._weight_bytes[number].held if number in cost.new_weights else self._weight_bytes[number].borrowed
            )
        self._held_bytes += cost.kept_bytes
        self._largest_bytes = max(self._largest_bytes, cost.largest_bytes)
        self._weights |= cost.weights

    @property
    def nbytes(self) -> int:
        return self._held_bytes + _TRANSIENT_COPIES * self._largest_bytes
