"""The order and the place of an optimizer's update, so that weights and state cross the link as seldom as they can."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from outsize.memory.dispatch import foreach
from outsize.memory.dispatch.engine import CPU, Engine
from outsize.memory.ops.geometry import Geometry
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.threads import membership
from outsize.memory.tiers.gpu import Gpu
from outsize.runtime import private
from outsize.runtime.private import OptimizerGroup

# A part that stays in a CPU's cache from one kernel of the update to the next.
_PART = 4 * MIB
# State lives on the host if it takes this share of a GPU's limit, together with the weights and the gradients.
_SHARE_THAT_CANNOT_STAY = 0.75
# With fewer, the bus moves the state up and down again sooner than the host can update it.
LEAST_HOST_THREADS = 8


class OptimizerSteps:
    """Regroups the tensors of `foreach` and fused optimizers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # For each step count on a GPU, its version and a copy. Reading it would wait for the whole backward pass.
        self._counts: WeakIdKeyDictionary = WeakIdKeyDictionary()
        private.regroup_optimizers(self._regroup)

    def _regroup(self, group: OptimizerGroup, must_stay: bool) -> Iterator[OptimizerGroup]:
        engine, ((device, _), (lists, _)) = self._engine, group
        tensors = [each for own in lists for each in own if each is not None]
        if device not in engine.tilings or engine.is_inherited or not membership.is_member():
            yield group
        elif not must_stay and self._lives_on_the_host(device, lists):
            yield from self._on_the_host(group)
        elif engine.pagers.are_all_resident() or self._fits(device, lists[0], tensors):
            yield group
        else:
            tiling = engine.tilings[device]
            part_bytes = max(_PART, tiling.slab_bytes // 8) if tiling and device != CPU else _PART
            yield from (_subgroup(group, part) for part in _parts(lists[0], range(len(lists[0])), part_bytes))

    def _fits(self, device: torch.device, weights: list[Tensor], tensors: list[Tensor]) -> bool:
        pagers = self._engine.pagers
        if not all(map(private.is_ordinary, tensors)) or not foreach.are_resident(tensors, pagers):
            return False
        return pagers[device].free_bytes() >= 2 * sum(each.nbytes for each in weights)

    def _lives_on_the_host(self, device: torch.device, lists: list[list[Any]]) -> bool:
        """By sizes alone, since a CPU's kernels round in another way."""
        if device == CPU or not self._engine.tilings[device] or torch.get_num_threads() < LEAST_HOST_THREADS:
            return False
        if not all(each is not None and private.is_ordinary(each) for own in lists for each in own):
            return False
        sizes = [sum(each.nbytes for each in own) for own in lists]
        has_state = max(sizes[2:], default=0) >= sizes[0]
        return has_state and sum(sizes) > _SHARE_THAT_CANNOT_STAY * self._engine.pagers[device].tier.limit_bytes

    def _on_the_host(self, group: OptimizerGroup) -> Iterator[OptimizerGroup]:
        """The host is ahead of the GPU, so it updates the last layers while backward is still at the first."""
        (device, dtype), (lists, _) = group
        large = [at for at, each in enumerate(lists[0]) if each.nbytes >= SMALLEST_BLOCK][::-1]
        staying = sorted(set(range(len(lists[0]))) - set(large))
        with self._engine.exclusively():
            for at in large:
                self._evict([own[at] for own in lists if own])
        for part in _parts(lists[0], large, _PART):
            own, indices = _subgroup(group, part)[1]
            with self._engine.exclusively():
                twins = [[self._twin(each) for each in tensors] for tensors in own]
            if any(twin is None for each in twins for twin in each):  # Some of it has gone on to the disk.
                del twins
                yield (device, dtype), (own, indices)
                continue
            yield (CPU, dtype), (twins, indices)
            for tensors, updated in zip(own, twins, strict=True):
                for tensor, twin in zip(tensors, updated, strict=True):
                    self._note_update(tensor, twin)
        if staying:
            yield _subgroup(group, staying)

    def _evict(self, tensors: list[Tensor]) -> None:
        engine = self._engine
        for tensor in tensors:
            engine.recomputer.compute(tensor.untyped_storage())
            for block in engine.pagers.use([tensor]):
                if not block.is_offloaded and engine.pagers[block.device].tier.can_move(block):
                    engine.pagers[block.device].evict(block)

    def _twin(self, tensor: Tensor) -> Tensor | None:
        """A CPU tensor on the same pinned bytes. For a step count, a copy."""
        engine = self._engine
        if tensor.is_cpu:
            return tensor
        if not tensor.dim():
            version, count = self._counts.get(tensor, (None, None))
            return count if version == private.version(tensor) else tensor.cpu()
        engine.prepare_to_write(tensor)
        block, tier = engine.pagers.find(tensor), engine.pagers[tensor.device].tier
        assert isinstance(tier, Gpu)
        if not block or not block.is_offloaded or (storage := tier.on_the_host(block)) is None:
            return None
        block.loans[id(storage)] = _WhileAlive(storage)
        twin = Geometry.of(tensor).on(storage)
        for own in engine.pagers.use([twin]):
            engine.host_pager.leave_in_place(own)
        return twin

    def _note_update(self, tensor: Tensor, twin: Any) -> None:
        if not tensor.is_cpu and not tensor.dim():
            tensor.fill_(twin.item())
            self._counts[tensor] = private.version(tensor), twin
        elif twin is not tensor:
            torch.autograd.graph.increment_version(tensor)


class _WhileAlive:
    """A `Loan` that lasts as long as a storage."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = weakref.ref(storage)

    def expired(self) -> bool:
        return self._storage() is None


def _parts(weights: list[Tensor], order: Any, part_bytes: int) -> Iterator[list[int]]:
    part, nbytes = list[int](), 0
    for at in order:
        part.append(at)
        if (nbytes := nbytes + weights[at].numel() * weights[at].itemsize) >= part_bytes or at == order[-1]:
            yield part
            part, nbytes = [], 0


def _subgroup(group: OptimizerGroup, part: list[int]) -> OptimizerGroup:
    key, (lists, indices) = group
    return key, ([own and [own[at] for at in part] for own in lists], indices and [indices[at] for at in part])
