"""Confirming a cut on a miniature of the call, and measuring there what the kernel allocates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.sizes import MIB
from outsize.memory.tiling import layouts
from outsize.memory.tiling.axes import Axis
from outsize.runtime import private, trees
from outsize.runtime.log import ignoring_warnings

# A norm that is clipped only above some bound looks like a copy below it.
_MAGNITUDES = (1.0, 1e3)
# One line's results are taken to show the kernel's workspace from this size on.
_TELLING_BYTES = MIB // 8
# Of shorter lines, so many are tried, since two could agree by chance.
_SHORT_LINES = 9
_UNMEASURED_SCRATCH = 3


class Trial(NamedTuple):
    """What the miniatures showed.

    Attributes:
        axes: The confirmed ones.
        results: Meta tensors with the real kernel's layouts.
        scratch: The most that it allocates, as a multiple of its arguments and results.
    """

    axes: list[Axis]
    results: list[Tensor]
    scratch: float


def line_bytes(call: Call, outputs: list[Tensor], axes: Sequence[Axis]) -> int:
    """Of the arguments and results at one position of all axes."""
    tensors, shapes = call.tensors + outputs, _shapes(call, outputs, axes, [1] * len(axes))
    return sum(torch.Size(shape).numel() * tensor.itemsize for tensor, shape in zip(tensors, shapes, strict=True))


def run_trial(call: Call, outputs: list[Tensor], axes: list[Axis], *, is_trusted: bool) -> Trial:
    """Only the axes shrink, so that the call's other arguments stay valid.

    Args:
        call: With the real sizes.
        outputs: Its results, as meta tensors.
        axes: The candidates.
        is_trusted: An axis holds if the kernel refuses made-up data, as one for positive matrices does.
    """
    gpus = {each.device.index for each in call.tensors if each.is_cuda}
    with ignoring_warnings(), torch.random.fork_rng(gpus):
        verdicts = [[_holds(call, outputs, axes, axis, each) for each in _MAGNITUDES] for axis in axes]
        pairs = zip(axes, verdicts, strict=True)
        confirmed = [axis for axis, found in pairs if all(is_trusted if each is None else each for each in found)]
        if not confirmed or any(None in found for axis, found in zip(axes, verdicts, strict=True) if axis in confirmed):
            return Trial(confirmed, outputs, _UNMEASURED_SCRATCH)
        lengths = [1] * len(axes)
        for at, axis in enumerate(axes):
            if axis in confirmed and line_bytes(call, outputs, axes) * torch.Size(lengths).numel() <= _TELLING_BYTES:
                lengths[at] = 2
        arguments = _miniatures(call, _shapes(call, outputs, axes, lengths), 1.0)
        results, peak = private.peak_allocation(lambda: tensors_in(call.with_tensors(arguments).run()))
    both = zip(results, outputs, strict=True)
    laid_out = [layouts.laid_out_like(got, meta) if _same_long_dims(got, meta) else meta for got, meta in both]
    return Trial(confirmed, laid_out, peak / max(sum(each.nbytes for each in arguments + results), _TELLING_BYTES))


def _same_long_dims(a: Tensor, b: Tensor) -> bool:
    return [size > 1 for size in a.shape] == [size > 1 for size in b.shape]


def _holds(call: Call, outputs: list[Tensor], axes: list[Axis], axis: Axis, magnitude: float) -> bool | None:
    """`None` if the kernel refuses the miniature."""
    length = _SHORT_LINES if line_bytes(call, outputs, axes) < _TELLING_BYTES else 2
    shapes = _shapes(call, outputs, axes, [length if each is axis else 1 for each in axes])
    arguments = _miniatures(call, shapes, magnitude)

    def run(at: int | None) -> list[Tensor]:
        pairs = zip(arguments, axis.arguments, strict=True)
        pieces = [t if dim is None or at is None else t.narrow(dim, at, 1) for t, dim in pairs]
        return tensors_in(call.with_tensors([each.clone() for each in pieces] if call.op.written else pieces).run())

    try:
        whole = run(None)
    except Exception:
        return None
    try:
        wanted = [(shape, meta.dtype) for shape, meta in zip(shapes[len(arguments) :], outputs, strict=True)]
        if [(list(each.shape), each.dtype) for each in whole] != wanted:
            return False
        sums = {nth: torch.zeros_like(whole[nth]) for nth, dim in enumerate(axis.results) if dim is None}
        for at in range(length):
            for nth, (part, dim) in enumerate(zip(run(at), axis.results, strict=True)):
                if dim is None:
                    sums[nth] += part
                elif not _are_close(part, whole[nth].narrow(dim, at, 1)):
                    return False
        return all(_are_close(total, whole[nth]) for nth, total in sums.items())
    except Exception:  # A piece makes no sense to it.
        return False


def _are_close(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape or not (want.is_floating_point() or want.is_complex()) or not want.numel():
        return torch.equal(got, want)
    # `allclose` would take several times their memory.
    error, scale = (float(each.nan_to_num_(0, 0).max()) for each in map(torch.abs, (got - want, want)))
    return error <= torch.finfo(want.dtype).eps ** 0.5 * scale and torch.equal(got.isfinite(), want.isfinite())


def _shapes(call: Call, outputs: list[Tensor], axes: Sequence[Axis], lengths: Sequence[int]) -> list[list[int]]:
    shapes = [list(tensor.shape) for tensor in call.tensors + outputs]
    for axis, length in zip(axes, lengths, strict=True):
        for shape, dim in zip(shapes, axis.arguments + axis.results, strict=True):
            if dim is not None:
                shape[dim] = length
    return shapes


def _miniatures(call: Call, shapes: list[list[int]], magnitude: float) -> list[Tensor]:
    """Random numbers in the arguments' layouts. An integer may be an index, a length or a pivot, so it is 0 or 1."""

    def made_up(tensor: Tensor, shape: list[int]) -> Any:
        made = torch.empty_permuted(shape, layouts.order(tensor), dtype=tensor.dtype, device=tensor.device)
        is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        if is_exact and tensor.dtype != torch.bool and call.op.func.namespace == "aten":  # LAPACK counts from 1.
            return made.fill_(1)
        values = torch.randn(shape, generator=generator, dtype=torch.cfloat if tensor.is_complex() else torch.float)
        return made.copy_(values > 0 if is_exact else values.mul_(magnitude))

    generator = torch.Generator().manual_seed(int(magnitude))
    return trees.tensors([made_up(tensor, shape) for tensor, shape in zip(call.tensors, shapes, strict=False)])
