"""Sharding the optimizer's state among the ranks, as ZeRO 1 does, or the weights too, with FSDP."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.ownership import separable
from outsize.runtime import private
from outsize.weights.shard_files import Shard


class ShardedOptimizer(DataParallel):
    """Data parallelism in which each rank updates its own parameters, and broadcasts them."""

    def partition(self) -> None:
        loads, updaters = [0] * self.size, {}
        for parameter in sorted(self.learner.parameters, key=lambda each: -each.numel()):
            updaters[id(parameter)] = rank = loads.index(min(loads))
            loads[rank] += parameter.numel()
        self.shard_the_optimizer(updaters)


class ShardedWeights(ShardedOptimizer):
    """Data parallelism in which each rank has a run of each large weight's elements.

    Between steps, the user's parameters and their optimizer's slots are those runs. They are cut when the model first
    runs, so a checkpoint is loaded as for one process.
    """

    runs_alike = True
    _units: Any = None

    def partition(self) -> None:
        self.is_split, self._shards, self._is_due = True, dict[int, Shard](), self.learner.adapter.is_elementwise()
        if not self._is_due:
            super().partition()
            self.notes.append("Only the optimizer's state is sharded, since this optimizer needs each weight whole.")

    def with_weights(self) -> AbstractContextManager[None]:
        if self._is_due:
            self._cut()
        return self._units.on_demand() if self._units else nullcontext()

    def path_taken(self) -> int:
        return self._units.path if self._units else 0

    def _cut(self) -> None:
        from outsize.parallel.data_parallel.fsdp_units import Units  # It takes a second to import.

        self._scope.store_everything()  # A recipe would keep each weight that was gathered.
        device, adapter = self.learner.gpu or torch.device("cpu"), self.learner.adapter
        largest, self._is_due = self.group.largest_in_one_piece(device), False
        weights: list[Tensor] = [
            each for each in self.state_tensors() if isinstance(each, nn.Parameter) and each.device == device
        ]
        weights = [each for each in weights if each.is_floating_point() and not private.has_gradient_hooks(each)]
        weights = separable([each for each in weights if SMALLEST_BLOCK <= each.nbytes <= largest])
        self._units = Units(self.group, weights, device, largest)
        adapter.shard(lambda _: True)
        self._shards = {id(each): shard for each, shard in self._units.shards}
        for slot, parameter in adapter.slots():
            if (shard := self._shards.get(id(parameter))) and slot.shape == shard.shape:
                slot.data = slot.detach().reshape(-1).chunk(self.size)[self.rank].clone()
        self.replicate([each for each in self.learner.parameters if id(each) not in self._shards])

    def _sharded(self) -> list[tuple[Tensor, Shard]]:
        slots = [(slot, self._shards.get(id(each))) for slot, each in self.learner.adapter.slots() if slot.dim() == 1]
        return [(tensor, shard) for tensor, shard in [*(self._units.shards if self._units else ()), *slots] if shard]

    def shards(self) -> dict[int, Shard]:
        return {private.storage_id(tensor.untyped_storage()): shard for tensor, shard in self._sharded()}

    def total_norm(self, gradients: list[Tensor]) -> Tensor:
        if not self._units:
            return super().total_norm(gradients)
        own = [each.grad for each in self.learner.parameters if not self.rank or id(each) in self._shards]
        norm = nn.utils.get_total_norm([each for each in own if each is not None])
        return torch.tensor(self.group.gather(float(norm), "clipping"), dtype=torch.float64).norm()

    def make_whole(self) -> None:
        super().make_whole()
        for tensor, shard in self._sharded():
            whole, tensor.grad = tensor.new_empty(shard.shape), None
            for rank, run in enumerate(whole.view(-1).chunk(self.size)):
                self.group.broadcast([run.copy_(tensor.detach()) if rank == self.rank else run], rank)
            is_dense = whole.stride() == shard.strides
            tensor.data = whole if is_dense else whole.new_empty_strided(shard.shape, shard.strides).copy_(whole)
        self._units, self._shards = None, {}
