"""Interpolation, average pooling, and reflecting or replicating padding, with their gradients.

Each is a linear map that treats one dimension after another. Along a dimension that a slab holds whole,
torch's own kernel does the work. Along one that is cut, the map is applied as a sparse matrix. That
matrix is measured from the kernel, by feeding it combs, so its coordinates are torch's to the last quirk.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, from_schema
from outsize.memory.tiling import layouts, passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box, Cut, Window
from outsize.runtime.private import OpOverload

# A longer dimension is not cut, since its matrix would take too much memory itself.
_LONGEST_CUT_DIMENSION = 2**18


@dataclass(frozen=True)
class _Map:
    """An operator's settings for each of its spatial dimensions."""

    forward: OpOverload
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]

    def only_along(self, dims: Sequence[int], sizes: Sequence[int]) -> dict[str, Any]:
        """The arguments that make the operator leave all other dimensions, of these sizes, as they are."""
        rank, arguments = len(self.inputs), dict(self.settings)

        def per_dim(values: Sequence[Any], neutral: Sequence[Any]) -> list[Any]:
            values = list(values) * rank if len(values) == 1 else values
            return [values[dim] if dim in dims else neutral[dim] for dim in range(rank)]

        if "output_size" in from_schema(self.forward).positions:
            arguments["output_size"] = per_dim(self.outputs, sizes)
            scales = [name for name in arguments if name.startswith("scales")]
            arguments |= {name: None for dim, name in enumerate(scales) if dim not in dims}
        elif "kernel_size" in arguments:
            arguments["stride"] = per_dim(arguments["stride"] or arguments["kernel_size"], [1] * rank)
            arguments["kernel_size"] = per_dim(arguments["kernel_size"], [1] * rank)
            arguments["padding"] = per_dim(arguments["padding"], [0] * rank)
            arguments["divisor_override"] = arguments["divisor_override"] and 1  # Applied once, at the end.
        else:
            widths = arguments["padding"]
            arguments["padding"] = [width * (rank - 1 - at // 2 in dims) for at, width in enumerate(widths)]
        return arguments

    def comb_period(self, dim: int) -> int:
        """More than twice the distance from the centre of an output to the farthest input that it takes."""
        name, shrink = from_schema(self.forward).name, math.ceil(self.inputs[dim] / self.outputs[dim])
        if "pad" in name or "nearest" in name:
            return 1
        if name.startswith("avg_pool"):
            return int(self.only_along([dim], self.inputs)["kernel_size"][dim]) + 1
        return shrink + 3 if "adaptive" in name else 6 * shrink + 2 if name.endswith("_aa") else 6


class _Taps:
    """A sparse matrix along one dimension. Called with a stretch of its rows, it gives the columns they use."""

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, shape: tuple[int, int]) -> None:
        order = rows.argsort(stable=True)
        self.rows, self.columns, self.weights, self.shape = rows[order], columns[order], weights[order], shape
        self._starts = torch.searchsorted(self.rows, torch.arange(shape[0] + 1, device="cpu")).numpy()
        self.only_selects = bool(len(rows) == shape[0] == len(rows.unique()) and (weights == 1).all())

    def __call__(self, rows: range) -> range:
        if len(rows) == self.shape[0]:
            return range(self.shape[1])
        columns = self.columns[self._of(rows)]
        return range(int(columns.min()), int(columns.max()) + 1) if len(columns) else range(0)

    def apply(self, piece: Tensor, dim: int, rows: range) -> Tensor:
        taps = self._of(rows)
        taken = piece.index_select(dim, (self.columns[taps] - self(rows).start).to(piece.device, non_blocking=True))
        if self.only_selects:
            return taken
        taken *= (
            self.weights[taps]
            .to(piece.dtype)
            .to(piece.device, non_blocking=True)
            .view(-1, *[1] * (piece.dim() - dim - 1))
        )
        result = piece.new_zeros(*piece.shape[:dim], len(rows), *piece.shape[dim + 1 :])
        return result.index_add_(dim, (self.rows[taps] - rows.start).to(piece.device, non_blocking=True), taken)

    def _of(self, rows: range) -> slice:
        return slice(int(self._starts[rows.start]), int(self._starts[rows.stop]))


@functools.lru_cache(maxsize=64)
def _measure(mapping: _Map, dim: int, dtype: torch.dtype, transposed: bool) -> _Taps:
    size, period = mapping.inputs[dim], mapping.comb_period(dim)
    # The other dimensions have size 2, since the antialiasing kernels go wrong on a width of 1.
    shape = [size if each == dim else 2 for each in range(len(mapping.inputs))]
    positions = torch.arange(size, device="cpu")

    def respond(signal: Tensor) -> Tensor:
        line = signal.to(dtype).view(-1, *[1] * (len(shape) - dim - 1))
        response = mapping.forward(line.expand(1, 1, *shape).contiguous(), **mapping.only_along([dim], shape))
        return response[0, 0][tuple(slice(None) if each == dim else 0 for each in range(len(shape)))]

    centres = respond(positions).double() / respond(torch.ones_like(positions))
    found = []
    for phase in range(min(period, size)):
        # Only one tooth of the comb is within an output's reach: the one nearest to its centre.
        weights = respond(positions % period == phase)
        rows = weights.nonzero().flatten()
        found.append((rows, ((centres[rows] - phase) / period).round().long() * period + phase, weights[rows]))
    rows, columns, weights = map(torch.cat, zip(*found, strict=True))
    if transposed:
        return _Taps(columns, rows, weights, (size, mapping.outputs[dim]))
    return _Taps(rows, columns, weights, (mapping.outputs[dim], size))


def resample(plan: TilePlan, call: Call) -> Tensor:
    is_backward = call.op.name.endswith("_backward")
    source, meta = call["grad_output" if is_backward else "self"], plan.expected.results
    mapping = _describe(call, *((meta, source) if is_backward else (source, meta)))
    rank, lead = len(mapping.inputs), source.dim() - len(mapping.inputs)
    cuttable = [dim for dim in range(rank) if max(mapping.inputs[dim], mapping.outputs[dim]) <= _LONGEST_CUT_DIMENSION]
    precision = torch.float64 if source.dtype == torch.float64 else torch.float32
    taps = {dim: _measure(mapping, dim, precision, is_backward) for dim in cuttable}
    if not source.is_floating_point() and not all(each.only_selects for each in taps.values()):
        raise CannotTile

    def run_kernel(dims: Sequence[int], piece: Tensor, like: Tensor) -> Tensor:
        arguments = mapping.only_along(dims, piece.shape[lead:])
        if not is_backward:
            return call.op.func(piece, **arguments)
        if "input_size" in call.op.positions:
            return call.op.func(piece, input_size=like.shape, **arguments)
        return call.op.func(
            piece, like, **{name: each for name, each in arguments.items() if name in call.op.positions}
        )

    like = call.get("self", source)
    sample = run_kernel([], layouts.miniature(source, like.shape), layouts.miniature(like))
    result = plan.empty_like(layouts.laid_out_like(sample, meta))

    def kernel(box: Box, piece: Tensor, out: Tensor) -> None:
        whole = [dim for dim in range(rank) if len(box[lead + dim]) == result.shape[lead + dim]]
        if call.op.name.endswith("_aa") and out.shape[-1] == 1:  # See `_measure`.
            whole = [dim for dim in whole if dim not in taps]
        piece = passes.widen(piece)
        for dim in sorted(set(range(rank)) - set(whole)):
            piece = taps[dim].apply(piece, lead + dim, box[lead + dim])
        if whole:
            piece = run_kernel(whole, piece, piece.new_empty(out.shape))
        out.copy_(piece / divisor if (divisor := call.get("divisor_override")) else piece)

    cuts: list[Cut] = [*range(lead), *(Window(lead + d, taps[d]) if d in taps else None for d in range(rank))]
    grains = [1] * lead + [1 if dim in taps else result.shape[lead + dim] for dim in range(rank)]
    operands = [Operand(source, cuts), Operand(result, range(result.dim()), Access.WRITE)]
    scratch = 2 + max((len(each.rows) / max(each.shape) for each in taps.values()), default=0)
    plan.add_pass(result.shape, operands, kernel, scratch=scratch, grains=grains)
    return result


def _describe(call: Call, source: Tensor, target: Tensor) -> _Map:
    if not source.numel() or not target.numel():
        raise CannotTile
    name = call.op.name.removesuffix("_backward")
    rank = int(re.findall(r"(\d)d", name)[0])
    forward = getattr(torch.ops.aten, name).default
    names = [name for name in from_schema(forward).positions if name not in ("self", "output_size")]
    settings = tuple((name, tuple(value) if isinstance(value := call[name], list) else value) for name in names)
    inputs, outputs = tuple(source.shape[-rank:]), tuple(target.shape[-rank:])
    scales = [value for name, value in settings if name.startswith("scales")]
    if any(scale not in (None, 1) and old == new for scale, old, new in zip(scales, inputs, outputs, strict=False)):
        raise CannotTile  # Where a scale leaves the size unchanged, some of torch's kernels apply it and some copy.
    return _Map(forward, inputs, outputs, settings)
