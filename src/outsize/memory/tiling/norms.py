"""Batch, instance, group, layer and RMS norm, as a reduction pass and then a pointwise pass.

Statistics taken slab by slab would leave seams, so they are always the whole tensor's. The first four
differ only in how the input is viewed, and in the shapes of the statistics and of the weight.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, from_schema
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import CannotTile, TilePlan
from outsize.runtime.private import suggested_format


class _Norm(NamedTuple):
    """One of the norms, with its tensors shaped to broadcast."""

    view: Callable[[Tensor], Tensor]
    dims: list[int]
    statistics_shape: list[int]
    weight_shape: list[int]

    def statistic(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.statistics_shape)

    def parameter(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.view(self.weight_shape)


def _describe(call: Call) -> _Norm:
    shape = list(call["input"].shape)
    if not math.prod(shape):
        raise CannotTile
    if "normalized_shape" in call.op.positions:
        dims = list(range(len(shape) - len(call["normalized_shape"]), len(shape)))
        return _Norm(lambda tensor: tensor, dims, passes.kept_shape(shape, dims), list(call["normalized_shape"]))
    ones = [1] * (len(shape) - 2)
    if groups := call.get("group"):
        dims = list(range(2, len(shape) + 1))
        statistics_shape, weight_shape = [shape[0], groups, 1, *ones], [groups, shape[1] // groups, *ones]
        return _Norm(lambda tensor: tensor.unflatten(1, (groups, -1)), dims, statistics_shape, weight_shape)
    # Instance norm arrives as batch norm, with the batch folded into the channels.
    return _Norm(lambda tensor: tensor, [0, *range(2, len(shape))], [1, shape[1], *ones], [shape[1], *ones])


def _statistics_dtype(call: Call) -> torch.dtype:
    """That of the parameters. On a GPU they are at least fp32, but for group norm's."""
    parameters = [call.get(name) for name in ("weight", "bias", "running_mean")]
    dtype: torch.dtype = next((each for each in parameters if each is not None), call["input"]).dtype
    return dtype if call["input"].is_cpu or call.get("group") else torch.promote_types(dtype, torch.float32)


def library_forward(plan: TilePlan, call: Call) -> tuple[Tensor, ...]:
    """Batch norm as cuDNN and MIOpen take it. It differs only in its names, and in a reserve that can be empty."""
    given = [call[name] for name in call.op.positions]
    native = replace(from_schema(torch.ops.aten.native_batch_norm.default), written=call.op.written)
    results = forward(plan, Call(native, given, {}))
    return (*results, plan.empty([0], torch.uint8))[: len(plan.expected.results)]


def library_backward(plan: TilePlan, call: Call) -> tuple[Tensor | None, ...]:
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    given = [*(call[name] for name in names), True, call["epsilon"], [True] * 3]
    return backward(plan, Call(from_schema(torch.ops.aten.native_batch_norm_backward.default), given, {}))


def forward(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    norm, eps = _describe(call), call["eps"]
    source = norm.view(call["input"])
    output = _empty_like_input(plan, call, plan.expected.results[0])
    saved_mean, saved_rstd = (plan.empty(meta.shape, _statistics_dtype(call)) for meta in plan.expected.results[1:3])
    is_live = call.get("training", True)
    if is_live:
        mean, squares = passes.moments(plan, source, norm.dims)
        count = source.numel() // mean.numel()
    else:
        mean, squares, count = norm.statistic(call["running_mean"]), norm.statistic(call["running_var"]), 1
        saved_mean, saved_rstd = saved_mean.new_empty(0), saved_rstd.new_empty(0)

    def normalise(x: Tensor, mean: Tensor, squares: Tensor, weight: Any, bias: Any, out: Tensor) -> None:
        x = passes.widen(x)
        scale = (passes.widen(squares) / count + eps).rsqrt().to(x.dtype)
        y = torch.sub(x, mean.to(x.dtype), out=out if out.dtype == x.dtype else None)
        y *= scale if weight is None else scale * weight
        if bias is not None:
            y += bias
        out.copy_(y)

    def scale_and_shift(mean: Tensor, squares: Tensor, weight: Any, bias: Any) -> list[Tensor]:
        scale = (passes.widen(squares) / count + eps).rsqrt() * (1 if weight is None else weight)
        return [scale, (0 if bias is None else bias) - mean * scale]

    def save(mean: Tensor, squares: Tensor, saved_mean: Tensor, saved_rstd: Tensor) -> None:
        saved_mean.copy_(mean)
        saved_rstd.copy_((squares / count + eps).rsqrt())

    def update(mean: Tensor, squares: Tensor, running_mean: Any, running_var: Any) -> None:
        for running, new in ((running_mean, mean), (running_var, squares / (count - 1))):
            if running is not None:
                running.copy_(call["momentum"] * new + (1 - call["momentum"]) * running.to(new.dtype))

    parameters = [norm.parameter(call["weight"]), norm.parameter(call["bias"])]
    if source.is_cpu or "normalized_shape" in call.op.positions:
        passes.elementwise(plan, normalise, [source, mean, squares, *parameters], [norm.view(output)])
    else:
        factors = _affine_map(plan, [mean, squares, *parameters], scale_and_shift, source.dtype, 2)
        passes.elementwise(plan, _scale_and_shift, [source, *factors], [norm.view(output)], scratch=0)
    if is_live:
        passes.elementwise(plan, save, [mean, squares], [norm.statistic(saved_mean), norm.statistic(saved_rstd)])
    if is_live and call.written():
        running = [None if call[name] is None else norm.statistic(call[name]) for name in call.op.written]
        passes.elementwise(plan, update, [mean, squares], updates=running)
    return output, saved_mean, saved_rstd


def backward(plan: TilePlan, call: Call) -> tuple[Tensor | None, ...]:
    norm, wanted = _describe(call), call["output_mask"]
    source, gradient, weight = norm.view(call["input"]), norm.view(call["grad_out"]), norm.parameter(call["weight"])
    is_live = call.get("train", True)
    if is_live:
        mean, rstd = call.get("save_mean", call.get("mean")), call.get("save_invstd", call.get("rstd"))
    else:
        mean, rstd = call["running_mean"], (passes.widen(call["running_var"]) + call["eps"]).rsqrt()
    mean, rstd = norm.statistic(mean), norm.statistic(rstd)
    count = source.numel() // mean.numel()
    # Along dimensions where neither the statistics nor the weight vary, a slab can be summed at once.
    padded = [1] * (source.dim() - len(norm.weight_shape)) + norm.weight_shape
    shared = [dim for dim in norm.dims if padded[dim] == 1]

    def reduce(g: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *totals: Tensor | None) -> None:
        g = passes.widen(g)
        along = (passes.widen(x) - mean).mul_(g)
        if shared:
            g, along = g.sum(shared, keepdim=True), along.sum(shared, keepdim=True)
        along *= rstd
        weighted = [g, along] if weight is None else [g * weight, along * weight]
        for total, piece in zip(totals, [along, g, *weighted], strict=True):
            passes.add_sum(total, piece)

    def finish(g: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any) -> None:
        g_sum, along_sum, out = rest
        g, rstd = passes.widen(g), passes.widen(rstd)
        scale = rstd if weight is None else rstd * weight
        if not is_live:
            out.copy_(g * scale)
            return
        result = torch.sub(passes.widen(x), mean, out=out if out.dtype == g.dtype else None)
        result *= (along_sum * rstd * rstd / -count).to(g.dtype)
        result -= (g_sum * rstd / count).to(g.dtype)
        out.copy_(result.addcmul_(g, scale))

    def coefficients(mean: Tensor, rstd: Tensor, weight: Any, g_sum: Tensor, along_sum: Tensor) -> list[Tensor]:
        slope = along_sum * rstd * rstd / -count
        return [rstd if weight is None else rstd * weight, slope, g_sum * rstd / -count - slope * mean]

    parameter_sums = [passes.accumulator(plan, norm.weight_shape, source.dtype) if w else None for w in wanted[1:]]
    needs_sums = wanted[0] and is_live
    sums = [passes.accumulator(plan, norm.statistics_shape, source.dtype) if needs_sums else None for _ in range(2)]
    reads = [gradient, source, mean, rstd, weight]
    passes.elementwise(plan, reduce, reads, updates=[*parameter_sums, *sums], scratch=2)

    results: list[Tensor | None] = [None, None, None]
    if wanted[0]:
        results[0] = grad_input = _empty_like_input(plan, call, plan.expected.results[0])
        if source.is_cpu or "normalized_shape" in call.op.positions or not is_live or source.itemsize < 4:
            passes.elementwise(plan, finish, [*reads, *sums], [norm.view(grad_input)])
        else:
            factors = _affine_map(plan, [mean, rstd, weight, *sums], coefficients, source.dtype, 3)
            passes.elementwise(plan, _combine, [gradient, source, *factors], [norm.view(grad_input)], scratch=0)
    for position, total in enumerate(parameter_sums, 1):
        if total is not None:
            shape = call.get("normalized_shape", [total.numel()])
            results[position] = passes.copy(plan, plan.empty(shape, _parameter_dtype(call)), total.view(shape))
    return tuple(results)


def _affine_map(
    plan: TilePlan, reads: list[Tensor | None], compute: Callable[..., list[Tensor]], dtype: torch.dtype, count: int
) -> list[Tensor]:
    """Factors for each channel, so that a GPU takes one kernel for a slab, as CUDA's own group norm does."""
    shape = torch.broadcast_shapes(*(each.shape for each in reads if each is not None))
    factors = [plan.empty(shape, torch.promote_types(dtype, torch.float32)) for _ in range(count)]

    def kernel(*pieces: Any) -> None:
        for out, factor in zip(pieces[len(reads) :], compute(*pieces[: len(reads)]), strict=True):
            out.copy_(factor)

    passes.elementwise(plan, kernel, reads, factors)
    return factors


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
    torch.addcmul(shift, x, scale, out=out)


def _combine(g: Tensor, x: Tensor, scale: Tensor, slope: Tensor, shift: Tensor, out: Tensor) -> None:
    torch.addcmul(shift, x, slope, out=out).addcmul_(g, scale)


def rms_forward(plan: TilePlan, call: Call) -> tuple[Tensor, Tensor]:
    norm, source = _describe(call), call["input"]
    if not source.is_floating_point():
        raise CannotTile
    wide = torch.promote_types(source.dtype, torch.float32)
    eps, count = torch.finfo(wide).eps if call["eps"] is None else call["eps"], math.prod(norm.weight_shape)
    output, rstd = plan.empty(source.shape, source.dtype), plan.empty(norm.statistics_shape, wide)
    squares = passes.accumulator(plan, norm.statistics_shape, source.dtype)

    def normalise(x: Tensor, rstd: Tensor, weight: Any, out: Tensor) -> None:
        y = passes.widen(x) * rstd
        out.copy_(y if weight is None else y.mul_(weight))

    passes.elementwise(
        plan, lambda x, s: passes.add_sum(s, passes.widen(x).square()), [source], [], [squares], scratch=2
    )
    passes.elementwise(plan, lambda squares, out: out.copy_((squares / count + eps).rsqrt()), [squares], [rstd])
    passes.elementwise(plan, normalise, [source, rstd, call["weight"]], [output])
    return output, rstd


def rms_backward(plan: TilePlan, call: Call) -> tuple[Tensor | None, Tensor | None]:
    norm, source, weight = _describe(call), call["input"], call["weight"]
    wants_input, wants_weight = call["output_mask"][0], call["output_mask"][1] and weight is not None
    count, reads = math.prod(norm.weight_shape), [call["grad_out"], source, norm.statistic(call["rstd"]), weight]

    def reduce(g: Tensor, x: Tensor, rstd: Tensor, weight: Any, weight_sum: Any, along_sum: Any) -> None:
        along = (passes.widen(x) * rstd).mul_(g)
        passes.add_sum(weight_sum, along)
        passes.add_sum(along_sum, along if weight is None else along.mul_(weight))

    def finish(g: Tensor, x: Tensor, rstd: Tensor, weight: Any, along_sum: Tensor, out: Tensor) -> None:
        result = passes.widen(x) * (along_sum * rstd * rstd / -count).to(rstd.dtype)
        out.copy_(result.addcmul_(passes.widen(g) if weight is None else passes.widen(g) * weight, rstd))

    weight_sum = passes.accumulator(plan, norm.weight_shape, source.dtype) if wants_weight else None
    along_sum = passes.accumulator(plan, norm.statistics_shape, source.dtype) if wants_input else None
    passes.elementwise(plan, reduce, reads, updates=[weight_sum, along_sum], scratch=2)
    grad_input = plan.empty(source.shape, source.dtype) if wants_input else None
    if wants_input:
        passes.elementwise(plan, finish, [*reads, along_sum], [grad_input], scratch=2)
    if weight_sum is None:
        return grad_input, None
    return grad_input, passes.copy(plan, plan.empty(weight.shape, weight.dtype), weight_sum)


def _parameter_dtype(call: Call) -> torch.dtype:
    dtype: torch.dtype = _statistics_dtype(call) if call["weight"] is None else call["weight"].dtype
    return dtype


def _empty_like_input(plan: TilePlan, call: Call, meta: Tensor) -> Tensor:
    """Layer norm gives contiguous results, and the others keep channels-last. Their meta kernels differ."""
    source = call["input"]
    keeps_layout = "normalized_shape" not in call.op.positions and not source.is_contiguous()
    keeps_layout &= source.is_cpu or not call.get("group")  # CUDA's group norm knows only one layout.
    return plan.empty(meta.shape, source.dtype, suggested_format(source) if keeps_layout else None)
