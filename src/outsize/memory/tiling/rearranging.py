"""Operations that only put values in other places: joining, padding, flipping, rolling, and their gradients."""

from dataclasses import dataclass

from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box, Window

_LINES_PER_SLAB = 16


def concatenate(plan: TilePlan, call: Call) -> Tensor:
    result: Tensor = plan.empty_results()
    dim, start = call["dim"], 0
    for part in call["tensors"]:
        if call.op.name == "stack":
            part = part.unsqueeze(dim)
        if part.numel():
            passes.copy(plan, result.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return result


def constant_pad(plan: TilePlan, call: Call) -> Tensor:
    result: Tensor = plan.empty_results()
    source, middle, pad = call["self"], result, call["pad"]
    if any(width > 0 for width in pad):
        passes.fill(plan, result, call["value"])
    for dim, before, after in zip(range(-1, -source.dim() - 1, -1), pad[::2], pad[1::2], strict=False):
        length = source.shape[dim] + min(before, 0) + min(after, 0)  # A negative width crops.
        if length <= 0:
            return result
        source, middle = source.narrow(dim, max(-before, 0), length), middle.narrow(dim, max(before, 0), length)
    passes.copy(plan, middle, source)
    return result


def slice_backward(plan: TilePlan, call: Call) -> Tensor:
    """The gradient of `slice` or `select`."""
    result = passes.fill(plan, plan.empty_results(), 0)
    where = call["index"] if "index" in call.op.positions else slice(call["start"], call["end"], call["step"])
    passes.copy(plan, result[(slice(None),) * (call["dim"] % result.dim()) + (where,)], call["grad_output"])
    return result


@dataclass(frozen=True)
class _Mirrored:
    """The cut of a dimension that is flipped."""

    size: int

    def __call__(self, stretch: range) -> range:
        return range(self.size - stretch.stop, self.size - stretch.start)


def flip(plan: TilePlan, call: Call) -> Tensor:
    source, result = call["self"], plan.empty_results()
    dims = [dim % max(source.dim(), 1) for dim in call["dims"]]
    cuts = [Window(dim, _Mirrored(size)) if dim in dims else dim for dim, size in enumerate(source.shape)]
    operands = [Operand(source, cuts), Operand(result, range(source.dim()), Access.WRITE)]
    plan.add_pass(source.shape, operands, lambda _, piece, out: out.copy_(piece.flip(dims)))
    return result


def roll(plan: TilePlan, call: Call) -> Tensor:
    source, dims = call["self"], call["dims"]
    if not dims or not source.numel() or not source.dim() or len({dim % source.dim() for dim in dims}) < len(dims):
        raise CannotTile
    # Short dimensions are rolled inside a slab, since their parts would be read with all that lies between them.
    shifts = {dim % source.dim(): shift for dim, shift in zip(dims, call["shifts"], strict=True)}
    spans = {dim: source.shape[dim] * source.stride(dim) * source.itemsize for dim in shifts}
    short = {dim: shifts.pop(dim) for dim, span in spans.items() if 0 < _LINES_PER_SLAB * span <= plan.slab_bytes}
    parts = [(result := plan.empty_results(), source)]
    for dim, shift in shifts.items():
        lengths = [moved := shift % source.shape[dim], source.shape[dim] - moved]
        splits = (zip(to.split(lengths, dim), of.split(lengths[::-1], dim)[::-1], strict=True) for to, of in parts)
        parts = [pair for each in splits for pair in each]

    def kernel(piece: Tensor, out: Tensor) -> None:
        out.copy_(piece.roll([*short.values()], [*short]) if short else piece)

    for target, part in parts:
        passes.elementwise(plan, kernel, [part], [target], whole_dims=[*short])
    return result


def triangle(plan: TilePlan, call: Call) -> Tensor:
    """`tril` and `triu`, in place or not."""
    source, axes, cut_off = call["self"], range(call["self"].dim()), getattr(Tensor, call.op.name.strip("_") + "_")

    def kernel(box: Box, *pieces: Tensor) -> None:
        out = pieces[0] if call.op.written else pieces[1].copy_(pieces[0])
        cut_off(out, call["diagonal"] + box[-2].start - box[-1].start)

    result = source if call.op.written else plan.empty_results()
    reads = [] if call.op.written else [Operand(source, axes)]
    plan.add_pass(source.shape, [*reads, Operand(result, axes, Access.WRITE if reads else Access.UPDATE)], kernel)
    return result
