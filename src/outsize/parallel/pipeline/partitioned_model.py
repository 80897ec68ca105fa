"""A model whose weights and operations are partitioned among processes."""

import bisect
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outsize.memory.ops.geometry import bytes_of, new_storage
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.ownership import Ownership, separable
from outsize.parallel.pipeline import balancing
from outsize.parallel.pipeline.remote_ops import Location, RemoteOps, location
from outsize.parallel.pipeline.units import Units
from outsize.runtime import private, trees

# These read a tensor's memory with no operation.
_READERS = {
    "tolist",
    "numpy",
    "__array__",
    "__repr__",
    "__str__",
    "__format__",
    "__dlpack__",
    "__reduce_ex__",
    "__deepcopy__",
}


class PartitionedModel:
    """Decides which rank has each weight and runs each operation. `RemoteOps` carries that out.

    Args:
        is_concurrent: The processes can compute at the same time, so their times count as well as their memory.
    """

    def __init__(self, group: Communicator, ownership: Ownership, units: Units, *, is_concurrent: bool) -> None:
        self._group, self._ownership, self._units, self._is_concurrent = group, ownership, units, is_concurrent
        self._remote_ops = RemoteOps(group, self._route, is_concurrent=is_concurrent)
        self._weights: list[Tensor] = []
        self._ranks: dict[str, int] = {}
        self._readers: list[list[int]] = []
        self._last_rank, self._node_numbers, self._node_ranks = 0, list[int](), list[int]()

    def partition(self, tensors: list[Tensor], forward: Callable[[], object], copies: Mapping[int, int]) -> None:
        """All run `forward`, so that whatever it changes is changed alike. The first one's measurements hold.

        Args:
            copies: By `id`, how many times its size a tensor takes in training.
        """
        self._weights, plan = separable(tensors), None
        if self._group.rank:
            balancing.measure(forward, self._units, self._weights)
        else:
            plan = self._plan(
                forward,
                [balancing.WeightBytes(each.nbytes * copies.get(id(each), 1), each.nbytes) for each in self._weights],
            )
        self._ranks, self._readers = self._group.announce(plan, 0)
        for number, (weight, readers) in enumerate(zip(self._weights, self._readers, strict=True)):
            self._ownership.give(weight, readers[0] if readers else number % self._group.size)

    def _plan(
        self, forward: Callable[[], object], weight_bytes: list[balancing.WeightBytes]
    ) -> tuple[dict[str, int], list[list[int]]]:
        costs, size = balancing.measure(forward, self._units, self._weights), self._group.size
        if len(costs) <= size:
            raise ValueError(
                f"The model's {len(costs) - 1} {self._units.what} are too few for {size} processes. Ask for fewer."
            )
        ranks = balancing.balanced(costs, weight_bytes, size, weighs_time=self._is_concurrent)
        readers = defaultdict(set)
        for unit, cost in costs.items():
            for number in cost.weights:
                readers[number].add(ranks[unit])
        return ranks, [sorted(readers[number]) for number in range(len(self._weights))]

    @contextmanager
    def with_placeholders(self) -> Iterator[None]:
        """For one step or prediction. What it writes to a weight or a buffer goes back to that one's holder."""
        self._node_numbers, self._node_ranks = [], []
        with self._ownership.as_placeholders(set(map(id, self._weights))) as placeholders:
            for number, (weight, holder, values) in enumerate(placeholders):
                self._remote_ops.make_placeholder(weight, Location({holder}, values, weight=number))
                for rank in self._readers[number] if self._is_concurrent else ():  # Later, its holder would be busy.
                    self._remote_ops.at(weight, rank)
            yield
            for weight, holder, values in placeholders:
                latest = self._remote_ops.at(weight, holder)
                if (
                    values is not None
                    and latest is not None
                    and latest.untyped_storage() is not values.untyped_storage()
                ):
                    values.copy_(latest)

    @contextmanager
    def running_remotely(self) -> Iterator[None]:
        """Autograd keeps to one thread, so that its order is the same everywhere."""
        with torch.autograd.set_multithreading_enabled(False), self._remote_ops, _Reading(self.everywhere):
            yield

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._last_rank = 0
        with self.running_remotely(), self._units.during_a_pass(self.everywhere):
            yield

    def everywhere(self, tree: Any) -> Any:
        """With values in place of its placeholders."""
        if not any(isinstance(leaf, Tensor) and location(leaf) for leaf in trees.leaves(tree)):
            return tree
        with ExitStack() as outside:
            if private.is_active(RemoteOps):
                outside.enter_context(private.without_the_innermost_mode())
            return trees.map_leaves(
                lambda leaf: self._remote_ops.everywhere(leaf) if isinstance(leaf, Tensor) else leaf,
                tree,
                lambda _: False,
            )

    def at(self, tensor: Tensor, rank: int) -> Tensor | None:
        return self._remote_ops.at(tensor, rank)

    def install_placeholders(self) -> None:
        """The model may have kept some, such as its last attention. Each gets its values, in every process."""
        gc.collect()
        kept, memories = dict(self._remote_ops.placeholders), []
        common = set(kept).intersection(*self._group.gather(list(kept), "ending"))
        for number in sorted(kept):
            with private.without_modes():
                blank = bytes_of(kept[number])
            values = self._remote_ops.everywhere(blank) if number in common else None
            with private.without_modes():  # The engine must not know the memory by another storage.
                own = bytes_of(new_storage(len(blank), blank.device))
                own.zero_() if values is None else own.copy_(values)
            memories.append(own.untyped_storage())
        for number, memory in zip(sorted(kept), memories, strict=True):
            private.swap_memory(kept[number], memory)
            vars(kept[number]).clear()
        self._remote_ops.placeholders.clear()

    def _route(self, places: list[Location]) -> int:
        """An operation of the backward pass runs where its forward one did."""
        if (running := private.running_node_number()) is None:
            unit = self._units.of([place.weight for place in places if place.weight is not None])
            if (rank := self._ranks.get(unit)) is None:
                rank = self._units.rank_of_new(unit, self._last_rank, self._group.size)
            self._last_rank = rank
        elif (at := bisect.bisect_left(self._node_numbers, running)) < len(self._node_numbers):
            rank = self._node_ranks[at]
        else:
            rank = next((min(place.holders) for place in places if place.holders), 0)
        if self._node_numbers[-1:] != [newest := private.newest_node_number()]:
            self._node_numbers.append(newest)
            self._node_ranks.append(rank)
        return rank


class _Reading(TorchFunctionMode):
    """The mode that fetches a placeholder's values when Python reads them."""

    def __init__(self, everywhere: Callable[[Any], Any]) -> None:
        super().__init__()
        self._everywhere = everywhere

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_read = name in _READERS or (
            name in ("tensor", "as_tensor") and bool(args) and isinstance(args[0], list | tuple)
        )
        return func(*self._everywhere(args) if is_read else args, **kwargs or {})
