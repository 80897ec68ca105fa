"""Random fills, which draw in slabs the very numbers that they would draw whole."""

from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops import packing
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.geometry import is_dense
from outsize.memory.tiling import philox
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Batches, Box, Window

# `normal_` makes its numbers sixteen at a time, and redraws the last sixteen if some are left over.
_BATCH = 16


def draw(plan: TilePlan, call: Call) -> Any:
    """Any operator that draws for each element in turn, with parameters that are numbers or of the results' shape."""
    if plan.expected.device.type != "cpu":
        return philox.draw(plan, call)
    metas, written = tensors_in(plan.expected.results), call.written()
    tensors = call.read() + metas
    if metas[0].numel() < _BATCH or len(written) > 1:
        raise CannotTile
    is_in_storage_order = (
        len(tensors) <= 1 + len(written) and "normal" not in call.op.name and "randn" not in call.op.name
    )
    if not all(
        t.shape == metas[0].shape and (t.is_contiguous() or (is_in_storage_order and is_dense(t))) for t in tensors
    ):
        raise CannotTile
    if (written and len(set(map(id, call.tensors))) < len(call.tensors)) or not _draws_alike_in_pieces(call):
        raise CannotTile
    results, count = call["self"] if written else plan.empty_results(), metas[0].numel()
    reads = [each for each in call.read() if not any(each is target for target in written)]

    def kernel(_: Box, *pieces: Tensor) -> None:
        outs = pieces[len(reads) :]
        given = [*outs[: len(written)], *pieces[: len(reads)]]
        for out, drawn in zip(outs, call.run_flat(given, len(outs[0])), strict=True):
            out.copy_(drawn)

    accesses = [(each, Access.READ) for each in reads] + [(each, Access.WRITE) for each in tensors_in(results)]
    operands = [
        Operand(t.as_strided([count], [1]), [Window(0, Batches(count, _BATCH))], access) for t, access in accesses
    ]
    plan.add_pass([count // _BATCH], operands, kernel, scratch=2)
    return results


def packed_mask(plan: TilePlan, call: Call) -> Tensor:
    """What `bernoulli_` would leave in its target: drawn at once, kept as a bit for each value, and unpacked."""
    target: Tensor = call["self"]
    if len(call.tensors) > 1 or not target.is_contiguous() or not target.dim():
        raise CannotTile
    if plan.expected.device.type != "cpu" or target.numel() < _BATCH or not _draws_alike_in_pieces(call, first=7):
        raise CannotTile
    width, rows = target.shape[-1], target.numel() // target.shape[-1]
    bits, result = plan.empty([*target.shape[:-1], -(-width // 8)], torch.uint8), plan.empty(target.shape, target.dtype)

    def pack(_: Box, out: Tensor) -> None:
        out.copy_(packing.pack_bits(call.run(self=out.new_empty(len(out), width, dtype=target.dtype)) != 0))

    def unpack(box: Box, bits: Tensor, out: Tensor) -> None:
        out.copy_(packing.unpack_bits(bits, out.dtype)[..., box[-1].start % 8 :][..., : out.shape[-1]])

    plan.add_pass(
        [rows], [Operand(bits.view(rows, -1), [0, None], Access.WRITE)], pack, scratch=4 * (target.itemsize + 2)
    )
    axes = list(range(target.dim()))
    operands = [Operand(bits, [*axes[:-1], Window(axes[-1], _bytes_of)]), Operand(result, axes, Access.WRITE)]
    plan.add_pass(target.shape, operands, unpack, scratch=1.5)
    return result


def _bytes_of(bits: range) -> range:
    return range(bits.start // 8, -(-bits.stop // 8))


def _draws_alike_in_pieces(call: Call, first: int = 23 * _BATCH) -> bool:
    """Tried and not assumed, since it depends on the build: MKL's `bernoulli_` takes a new seed at each call."""
    generator = call.get("generator") or torch.default_generator
    state, total = generator.get_state(), 64 * _BATCH + 5

    def in_pieces(*lengths: int) -> list[Tensor]:
        try:
            found = [
                call.run_flat(
                    [each.new_ones(n) / 2 if each.is_floating_point() else each.new_ones(n) for each in call.read()],
                    n,
                )
                for n in lengths
            ]
            return [*map(torch.cat, zip(*found, strict=True)), generator.get_state()]
        finally:
            generator.set_state(state)

    return all(map(torch.equal, in_pieces(total), in_pieces(first, total - first)))
