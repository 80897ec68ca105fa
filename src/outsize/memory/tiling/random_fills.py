"""Random fills, which draw in slabs the very numbers that they would draw whole."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops import packing
from outsize.memory.ops.calls import Call
from outsize.memory.ops.geometry import is_dense
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box, Window

# `normal_` makes its numbers sixteen at a time, and redraws the last sixteen if some are left over.
_BATCH = 16
_FILL_OF_FACTORY = {"rand": "uniform_", "randn": "normal_", "rand_like": "uniform_", "randn_like": "normal_"}


@dataclass(frozen=True)
class _Batches:
    """Stretches of whole batches. The last one takes the remainder along."""

    numel: int

    def __call__(self, batches: range) -> range:
        is_last = batches.stop == self.numel // _BATCH
        return range(batches.start * _BATCH, self.numel if is_last else batches.stop * _BATCH)


def fill(plan: TilePlan, call: Call) -> Tensor:
    target: Tensor = call["self"]
    if len(call.tensors) > 1:
        raise CannotTile
    _check(plan, call.op.name, target)
    return _draw(plan, target, lambda piece: call.run(self=piece))


def factory(plan: TilePlan, call: Call) -> Tensor:
    method = _FILL_OF_FACTORY[call.op.name]
    _check(plan, method, plan.expected.results)
    return _draw(plan, plan.empty_results(), lambda piece: getattr(piece, method)(generator=call.get("generator")))


def packed_mask(plan: TilePlan, call: Call) -> Tensor:
    """What `bernoulli_` would leave in its target: drawn at once, kept as a bit for each value, and unpacked."""
    target: Tensor = call["self"]
    if len(call.tensors) > 1 or not target.is_contiguous() or not target.dim():
        raise CannotTile
    _check(plan, call.op.name, target)
    if not _draws_alike_in_pieces(call.op.name, target.dtype, first=7):
        raise CannotTile
    width, rows = target.shape[-1], target.numel() // target.shape[-1]
    bits, result = plan.empty([*target.shape[:-1], -(-width // 8)], torch.uint8), plan.empty(target.shape, target.dtype)

    def draw(_: Box, out: Tensor) -> None:
        out.copy_(packing.pack_bits(call.run(self=out.new_empty(len(out), width, dtype=target.dtype)) != 0))

    def unpack(box: Box, bits: Tensor, out: Tensor) -> None:
        out.copy_(packing.unpack_bits(bits, out.dtype)[..., box[-1].start % 8 :][..., : out.shape[-1]])

    plan.add_pass(
        [rows], [Operand(bits.view(rows, -1), [0, None], Access.WRITE)], draw, scratch=4 * (target.itemsize + 2)
    )
    axes = list(range(target.dim()))
    operands = [Operand(bits, [*axes[:-1], Window(axes[-1], _bytes_of)]), Operand(result, axes, Access.WRITE)]
    plan.add_pass(target.shape, operands, unpack, scratch=1.5)
    return result


def _bytes_of(bits: range) -> range:
    return range(bits.start // 8, -(-bits.stop // 8))


def _check(plan: TilePlan, method: str, target: Tensor) -> None:
    in_storage_order = target.is_contiguous() or (method != "normal_" and is_dense(target))
    if plan.expected.device.type != "cpu" or target.numel() < _BATCH or not in_storage_order:
        raise CannotTile
    if not _draws_alike_in_pieces(method, target.dtype):
        raise CannotTile


def _draw(plan: TilePlan, target: Tensor, draw: Callable[[Tensor], Any]) -> Tensor:
    flat = Operand(target.as_strided([target.numel()], [1]), [Window(0, _Batches(target.numel()))], Access.WRITE)
    plan.add_pass([target.numel() // _BATCH], [flat], lambda _, piece: draw(piece))
    return target


@functools.cache
def _draws_alike_in_pieces(method: str, dtype: torch.dtype, first: int = 23 * _BATCH) -> bool:
    """Tried and not assumed, since it depends on the build: MKL's `bernoulli_` takes a new seed at each call."""

    def draw(*lengths: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        pieces = [getattr(torch.empty(n, dtype=dtype, device="cpu"), method)(generator=generator) for n in lengths]
        return torch.cat(pieces), generator.get_state()

    return all(map(torch.equal, draw(64 * _BATCH + 5), draw(first, 64 * _BATCH + 5 - first)))
