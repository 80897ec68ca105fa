"""Sharding the optimizer's state among the ranks, as ZeRO 1 does, or the weights too, as ZeRO 3 does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.ops.geometry import Geometry
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.ownership import separable
from outsize.runtime import private, trees


class ShardedOptimizer(DataParallel):
    """Data parallelism in which each rank updates its own parameters, and broadcasts them."""

    def partition(self) -> None:
        loads, updaters = [0] * self.size, {}
        for parameter in sorted(self.learner.parameters, key=lambda each: -each.numel()):
            updaters[id(parameter)] = rank = loads.index(min(loads))
            loads[rank] += parameter.numel()
        self.shard_the_optimizer(updaters)


class ShardedWeights(ShardedOptimizer):
    """Data parallelism in which each weight lives on one rank.

    A large weight is sent to all for each operation that reads it, and then dropped.
    """

    runs_alike = True

    def partition(self) -> None:
        super().partition()
        self._scope.store_everything()  # A recipe would keep each weight that was fetched.
        large = separable([each for each in self.state_tensors() if each.nbytes >= SMALLEST_BLOCK])
        loads = [0] * self.size
        for tensor in large:
            if id(tensor) in self.updaters or isinstance(tensor, torch.nn.Parameter):
                self.ownership.give(tensor, rank := self.updaters.get(id(tensor), loads.index(min(loads))))
                loads[rank] += tensor.nbytes
        self._sharded = set(map(id, large))

    @contextmanager
    def with_weights(self) -> Iterator[None]:
        with self.ownership.as_placeholders(self._sharded) as placeholders, _Fetching(self.group, placeholders):
            yield


class _Fetching(private.Mode):
    """The mode that broadcasts a weight for each operation that reads it."""

    def __init__(self, group: Communicator, placeholders: list[tuple[Tensor, int, Tensor | None]]) -> None:
        super().__init__()
        self._group = group
        self._weights = {private.storage_id(each[0].untyped_storage()): each for each in placeholders}
        self._fetched: dict[int, Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(describe(func), args, kwargs or {})
        keys = [key for each in call.tensors if (key := private.storage_id(each.untyped_storage())) in self._weights]
        if not keys:
            return call.run()
        if call.op.is_view:
            with private.without_modes():
                return call.run()
        # The last operation's stay, for a loop over the same weights.
        self._fetched = {key: self._fetched[key] for key in keys if key in self._fetched}
        for key in keys:
            if key not in self._fetched:
                self._fetched[key] = self._fetch(*self._weights[key])
        originals: dict[int, Tensor] = {}

        def real(tensor: Tensor) -> Tensor:
            if (
                not private.has_plain_storage(tensor)
                or (key := private.storage_id(tensor.untyped_storage())) not in self._weights
            ):
                return tensor
            originals[id(found := Geometry.of(tensor).on(self._fetched[key].untyped_storage()))] = tensor
            return found

        real_args, real_kwargs = trees.map_only(Tensor, real, (args, call.kwargs))
        return trees.map_only(Tensor, lambda result: originals.get(id(result), result), func(*real_args, **real_kwargs))

    def _fetch(self, weight: Tensor, holder: int, values: Tensor | None) -> Tensor:
        if values is None:
            values = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
        self._group.broadcast([values], holder)
        return values
