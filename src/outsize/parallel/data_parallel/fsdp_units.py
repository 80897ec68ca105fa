"""Weights that FSDP shards, gathers and reduces, for a model of any framework and any structure.

`fully_shard` is applied to modules of our own, so the user's are left as they are. A unit is gathered when an operation
reads one of its weights, and not when a module is called, so a weight may be tied or read from anywhere.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call, tensors_in
from outsize.parallel.comm.communicator import Communicator, buffer_bytes
from outsize.runtime import private
from outsize.weights.shard_files import Shard


class _Unit(nn.Module):
    """Weights that follow each other, laid flat. A call gives FSDP their gradients."""

    def __init__(self, weights: list[Any], mesh: Any) -> None:
        super().__init__()
        self.flats = nn.ParameterList(nn.Parameter(each.detach().reshape(-1), each.requires_grad) for each in weights)
        sharded: Any = fully_shard(self, mesh=mesh, reshard_after_forward=False)
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        self([None] * len(weights))
        self.weights = weights
        self.wholes = [flat.detach().view(each.shape) for flat, each in zip(self.flats, weights, strict=True)]
        sharded.reshard()
        self.runs = [each.detach().to_local() for each in self.flats]
        for weight, run in zip(weights, self.runs, strict=True):
            weight.grad, weight.data = None, run

    def forward(self, gradients: list[Tensor | None]) -> Tensor:
        for flat, gradient in zip(self.flats, gradients, strict=True):
            flat.grad = None if gradient is None else gradient.detach().to_dense().reshape(-1)
        return self.flats[0].new_zeros(()).requires_grad_().clone()


class Units(private.Mode):
    """The mode that gathers units for the operations that read them.

    Attributes:
        shards: Each weight, with what it is a part of.
        path: A checksum of the units that were asked for so far.
    """

    def __init__(self, group: Communicator, weights: list[Tensor], device: torch.device, largest: int) -> None:
        super().__init__()
        self.path = 0
        mesh, members, most = group.mesh(device), list[list[Tensor]](), min(largest, 4 * buffer_bytes(device))
        self.shards = [(each, Shard(each.shape, each.stride(), mesh)) for each in weights]
        for weight in weights:
            if not members or members[-1][0].dtype != weight.dtype or weight.nbytes + _size(members[-1]) > most:
                members.append([])
            members[-1].append(weight)
        with group.calling():
            self._units: list[Any] = [_Unit(each, mesh) for each in members]
        self._places = {
            _key(whole): (at, n) for at, unit in enumerate(self._units) for n, whole in enumerate(unit.wholes)
        }
        self._group, self._gathered, self._coming, self._is_busy = group, list[int](), set[int](), False

    @contextmanager
    def on_demand(self) -> Iterator[None]:
        """In the block the weights have their whole shapes. Afterwards they have their parts of the gradients."""
        try:
            with ExitStack() as hooks, self:
                for at, unit in enumerate(self._units):
                    for weight, whole in zip(unit.weights, unit.wholes, strict=True):
                        weight.grad, weight.data = None, whole
                        if weight.requires_grad:
                            arrive = functools.partial(self._arrive, at)
                            hooks.enter_context(weight.register_post_accumulate_grad_hook(arrive))
                yield
            for at, unit in enumerate(self._units):
                for number, weight in enumerate(unit.weights):
                    if _key(weight) != _key(unit.wholes[number]):  # The model has assigned to its `data`.
                        self._keep_own_part(unit.runs[number], weight.detach())
                if any(each.grad is not None for each in unit.weights):
                    self._reduce(at)
            with self._calling():
                for at in sorted({*self._coming, *self._gathered}):
                    self._drop(at)
        finally:
            for unit in self._units:
                for weight, run in zip(unit.weights, unit.runs, strict=True):
                    weight.grad, weight.data = None, run
        for unit in self._units:
            for weight, flat in zip(unit.weights, unit.flats, strict=True):
                weight.grad, flat.grad = None if flat.grad is None else flat.grad.to_local(), None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = () if self._is_busy else tensors_in([*args, *(kwargs or {}).values()])
        if not (needed := [place[0] for each in tensors if (place := self._places.get(_key(each)))]):
            return func(*args, **kwargs or {})
        if not {*needed} <= {*self._gathered}:
            self._gather(list(dict.fromkeys(needed)))
        results = (call := Call(describe(func), args, kwargs or {})).run()
        for at, number in filter(None, (self._places.get(_key(each)) for each in call.written())):
            unit = self._units[at]
            self._keep_own_part(unit.runs[number], unit.wholes[number])
        return results

    def _keep_own_part(self, run: Tensor, whole: Tensor) -> None:
        run.copy_(whole.reshape(-1).chunk(self._group.size)[self._group.rank])

    def _gather(self, needed: list[int]) -> None:
        """The unit before stays, for a loop over two, and the next one is set on its way."""
        self.path = zlib.crc32(repr(needed).encode(), self.path)
        following = needed[-1] + (-1 if private.is_in_backward() else 1)
        with self._calling():
            for at in sorted({*self._gathered[:-1], *self._coming} - {*needed, following}):
                self._drop(at)
            for at in [each for each in needed if each not in self._gathered]:
                self._units[at].unshard()
                self._coming.discard(at)
                self._gathered.append(at)
                self._group.note_sum(_size(self._units[at].wholes) // 2)
            if following in range(len(self._units)) and following not in self._gathered:
                self._units[following].unshard(async_op=True)
                self._coming.add(following)

    def _drop(self, at: int) -> None:
        self._units[at].unshard()  # What is on its way would be stale after the update.
        self._units[at].reshard()
        self._forget(at)

    def _forget(self, at: int) -> None:
        self._coming.discard(at)
        self._gathered = [each for each in self._gathered if each != at]

    def _arrive(self, at: int, _: Tensor) -> None:
        if all(each.grad is not None or not each.requires_grad for each in self._units[at].weights):
            self._reduce(at)

    def _reduce(self, at: int) -> None:
        with self._calling(), torch.enable_grad():
            root = (unit := self._units[at])([each.grad for each in unit.weights])
            for weight in unit.weights:
                weight.grad = None
            root.backward()
        self._group.note_sum(_size(unit.wholes) // 2)
        self._forget(at)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._is_busy = True
        try:
            with self._group.calling(), private.without_function_modes():
                yield
        finally:
            self._is_busy = False


def _key(tensor: Tensor) -> int:
    return private.storage_id(tensor.untyped_storage())


def _size(tensors: list[Tensor]) -> int:
    return sum(each.nbytes for each in tensors)
