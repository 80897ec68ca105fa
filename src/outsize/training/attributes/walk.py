"""Walking from a job's objects to all the attributes that its code can reach."""

import io
import queue
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.runtime.frameworks import framework_of, hidden_layers
from outsize.training.attributes.holders import GradientsHolder, Holder, OwnOptimizerHolder, holder_for, unwrapped
from outsize.training.attributes.values import CONTAINERS, is_data
from outsize.training.job import Job

# A container that starts out longer holds samples, and no state.
_LONGEST, _LONGEST_IN_THE_DATA, _MOST_OBJECTS = 2**17, 2**10, 20_000
DATA, SCHEDULER = "data", "scheduler"


class Address(NamedTuple):
    """Where an attribute is: the way from the job to what has it, and its name there."""

    way: str
    key: Any

    def __str__(self) -> str:
        return f"{self.way}.{self.key}" if isinstance(self.key, str) else f"{self.way}[{self.key}]"

    @property
    def is_in_the_model(self) -> bool:
        """And not in one of its classes or functions, which other models share."""
        return self.way.startswith("model") and "<" not in self.way

    @property
    def is_in_the_data(self) -> bool:
        return self.way.startswith(DATA)


@dataclass
class Walk:
    """The objects that a walk has found, and their attributes.

    Attributes:
        holders: By their ways.
        data: The attributes that are plain data.
        others: The rest.
        weights: The model's own, and Keras's seeds.
        unseen: By their `id`s, what is not looked into: the weights, and the samples.
    """

    holders: dict[str, Holder] = field(default_factory=dict)
    data: dict[Address, Any] = field(default_factory=dict)
    others: dict[Address, Any] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)
    unseen: dict[int, Any] = field(default_factory=dict)


def weights_in(model: nn.Module) -> list[Tensor]:
    """All that a checkpoint has of the model itself, in an order that is the same in every process."""
    if not (framework := framework_of(model)).is_plain_torch:
        return framework.state(model)
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    return [*model.parameters(), *(each for each in model.buffers() if id(each) in saved)]


def is_used_up_by_reading(value: Any) -> bool:
    return isinstance(value, Iterator | queue.Queue | queue.SimpleQueue) and not isinstance(value, io.IOBase)


def walk(
    job: Job | None, model: nn.Module, earlier: Walk | None = None, *, optimizer: Any = None, scheduler: Any = None
) -> Walk:
    """The model, the loss, the step and the batch transform first, and then the data's own code.

    Args:
        earlier: What was found then keeps its way, and what has grown since is still looked into.
        optimizer: The job's own. What its `state_dict` has is left out.
        scheduler: Likewise.
    """
    loading = [each for each in job.loading if each] if job and job.data is not None else []
    weights = weights_in(model) + framework_of(model).seeds(model)
    found = Walk(weights=weights, unseen={id(each): each for each in (*weights, optimizer)})
    for source in (each.samples.source for each in loading if not each.samples.is_foreign and not each.samples.stream):
        found.unseen |= {id(each): each for each in (source, *getattr(source, "arrays", ()))}
    found.unseen |= (
        {key: each for key, each in earlier.unseen.items() if isinstance(each, CONTAINERS)} if earlier else {}
    )
    # Keras's names for its layers depend on what the process has built before.
    roots: dict[str, Any] = {"model": model} | {f"model.layers[{at}]": v for at, v in enumerate(hidden_layers(model))}
    if job:
        transform = loading[0].batch_transform if loading else job.batch_transform
        roots |= {"loss": job.loss, "step": job.step, "batch_transform": transform, SCHEDULER: scheduler}
    of_data = {
        f"{DATA}[{at}].{name}": code
        for at, each in enumerate(loading)
        for name, code in [("source", each.samples.source), ("transform", each.transform), ("collate", each.collate_fn)]
    }
    walker = _Walker(found, earlier, {id(each) for name, each in of_data.items() if name.endswith("source")})
    walker.visit(roots, _LONGEST)
    walker.sources.clear()
    walker.visit(of_data, _LONGEST_IN_THE_DATA)
    schedulers = {
        way for way, each in found.holders.items() if way.startswith(SCHEDULER) and hasattr(each.thing, "last_epoch")
    }
    found.data = {address: each for address, each in found.data.items() if address.way not in schedulers}
    more: dict[str, Holder] = {"model.parameters": GradientsHolder(model)} if framework_of(model).is_plain_torch else {}
    more |= {"optimizer": OwnOptimizerHolder(optimizer)} if isinstance(optimizer, Optimizer) else {}
    found.holders |= more
    found.data |= {
        Address(way, key): each
        for way, holder in more.items()
        for key, each in holder.read().items()
        if is_data(each, found.unseen)
    }
    return found


class _Walker:
    """A walk under way. It is breadth first, so that each object has its shortest way."""

    def __init__(self, found: Walk, earlier: Walk | None, sources: set[int]) -> None:
        self._found, self._is_first, self.sources = found, earlier is None, sources
        self._ways = {id(holder.thing): way for way, holder in reversed(earlier.holders.items())} if earlier else {}
        self._seen: set[int] = set()
        self._waiting: deque[tuple[str, Holder]] = deque()

    def visit(self, roots: Mapping[str, Any], longest: int) -> None:
        for way, root in roots.items():
            self._enter(way, root)
        while self._waiting:
            way, holder = self._waiting.popleft()
            for key, value in holder.read().items():
                self._sort(Address(way, key), value, longest)
            for at, code in enumerate(holder.code()):
                self._enter(f"{way}.<{code.__name__ if holder.thing.__class__ is type else at}>", code)

    def _sort(self, address: Address, value: Any, longest: int) -> None:
        found = self._found
        if self._is_first and isinstance(value, CONTAINERS) and len(value) > longest:
            found.unseen[id(value)] = value
        if id(value) not in self.sources and is_data(value, found.unseen):
            found.data[address] = value
        else:
            found.others[address] = value
            self._enter(str(address), value)

    def _enter(self, way: str, thing: Any) -> None:
        key = id(thing := unwrapped(thing))
        if key in self._seen or key in self._found.unseen or key in self.sources:
            return
        if (len(self._seen) < _MOST_OBJECTS or isinstance(thing, nn.Module)) and (holder := holder_for(thing)):
            self._seen.add(key)
            self._found.holders[way := self._ways.get(key, way)] = holder
            self._waiting.append((way, holder))
