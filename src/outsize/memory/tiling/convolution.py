"""Convolution and transposed convolution, 1D to 3D, forward and backward.

Each links a wide side to a narrow one, and each is the other's gradient. So three passes cover all:
from wide to narrow, from narrow to wide, and from both to the weight. Each slab owns its part of the
result and reads a halo around it, so no activation is summed across slabs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.ops.workspace import blocked_bytes
from outsize.memory.tiling import convolution_kernels as kernels
from outsize.memory.tiling import passes
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan, by_adding
from outsize.memory.tiling.slabs import Box, Cut, Window
from outsize.memory.tiling.windows import Slide, slides
from outsize.runtime import private

# The axes of a pass are the batch, the channels (or the groups, if there are several), and then space.
_BATCH, _CHANNELS, _SPACE = 0, 1, 2
_CHANNELS_PER_VECTOR = 16


def forward(plan: TilePlan, call: Call) -> Tensor:
    meta = plan.expected.results
    result = _empty_like(plan, meta, _result_format(call))
    if call["transposed"]:
        _Sides.of(plan, call, wide=result, narrow=call["input"]).fill_wide(call["bias"])
    else:
        _Sides.of(plan, call, wide=call["input"], narrow=result).fill_narrow(call["bias"])
    return result


def backward(plan: TilePlan, call: Call) -> tuple[Tensor | None, ...]:
    gradient, source, weight, transposed = call["grad_output"], call["input"], call["weight"], call["transposed"]
    wants_input, wants_weight, wants_bias = call["output_mask"]
    layout = _result_format(call)
    grad_input = grad_weight = grad_bias = None
    bias_sum = passes.accumulator(plan, [gradient.shape[1]], gradient.dtype) if wants_bias else None
    sums_bias_on_the_way = wants_weight and not transposed

    if wants_weight:
        wide, narrow = (gradient, source) if transposed else (source, gradient)
        total = _Sides.of(plan, call, wide, narrow).weight_gradient(bias_sum if sums_bias_on_the_way else None)
        grad_weight = passes.copy(plan, _empty_like(plan, weight, layout), total.view(weight.shape))
    if bias_sum is not None:
        if not sums_bias_on_the_way:
            per_channel = bias_sum.view(-1, *[1] * (gradient.dim() - 2))
            passes.elementwise(plan, lambda g, s: passes.add_sum(s, passes.widen(g)), [gradient], [], [per_channel])
        grad_bias = passes.copy(plan, plan.empty(bias_sum.shape, weight.dtype), bias_sum)
    if wants_input:
        grad_input = _empty_like(plan, source, layout)
        if transposed:
            _Sides.of(plan, call, wide=gradient, narrow=grad_input).fill_narrow(None)
        else:
            _Sides.of(plan, call, wide=grad_input, narrow=gradient).fill_wide(None)
    return grad_input, grad_weight, grad_bias


def factors(call: Call) -> tuple[list[Tensor], float]:
    """Those of the result, or in backward of the input's gradient."""
    weight, is_backward = call["weight"], "grad_output" in call.op.positions
    window = math.prod(weight.shape[2:])
    if call["transposed"] == is_backward:
        count = weight.shape[1] * window
    else:
        count = weight.shape[0] / call["groups"] * window / math.prod(call["stride"])
    return [call["grad_output" if is_backward else "input"], weight], count


def _result_format(call: Call) -> torch.memory_format:
    source, weight = call["input"], call["weight"]
    if not source.numel() or not source.is_floating_point() or source.dtype != weight.dtype:
        raise CannotTile
    return private.convolution_format(source, weight, *(call[name] for name in private.CONVOLUTION_SETTINGS))


def _empty_like(plan: TilePlan, like: Tensor, layout: torch.memory_format) -> Tensor:
    if like.dim() == 3:  # Torch runs 1D as 2D, so it can come out channels-last.
        return plan.empty(like.unsqueeze(2).shape, like.dtype, layout).squeeze(2)
    return plan.empty(like.shape, like.dtype, layout)


@dataclass(frozen=True)
class _Channels:
    """The channels of a stretch of groups."""

    per_group: int

    def __call__(self, groups: range) -> range:
        return range(groups.start * self.per_group, groups.stop * self.per_group)


@dataclass(frozen=True)
class _Sides:
    """Both sides of a convolution. The weight's first dimension is the narrow side's channels."""

    plan: TilePlan
    wide: Tensor
    narrow: Tensor
    weight: Tensor
    groups: int
    slides: list[Slide]

    @classmethod
    def of(cls, plan: TilePlan, call: Call, wide: Tensor, narrow: Tensor) -> "_Sides":
        weight, settings = call["weight"], [call[name] for name in ("stride", "padding", "dilation")]
        sliding = slides(wide.shape[2:], narrow.shape[2:], weight.shape[2:], *settings)
        if len(sliding) == 1:  # The fast kernels start at 2D.
            wide, narrow, weight = wide.unsqueeze(2), narrow.unsqueeze(2), weight.unsqueeze(2)
            sliding.insert(0, Slide(wide=1, narrow=1, kernel=1, stride=1, padding=0, dilation=1))
        return cls(plan, wide, narrow, weight, call["groups"], sliding)

    def fill_narrow(self, bias: Tensor | None) -> None:
        def kernel(box: Box, wide: Tensor, weight: Tensor, bias: Any, out: Tensor) -> None:
            out.copy_(kernels.narrow_from_wide(wide, weight, bias, self.slides, box[_SPACE:]))

        own = self._channels(self.narrow, is_result=True)
        operands = [self._wide_halo(), self._weight(self.weight), Operand(bias, [own])]
        self._add_pass(self.narrow, [*operands, self._tiles(self.narrow, Access.WRITE)], kernel, copies=1)

    def fill_wide(self, bias: Tensor | None) -> None:
        def kernel(box: Box, narrow: Tensor, weight: Tensor, bias: Any, out: Tensor) -> None:
            groups = len(box[_CHANNELS]) if self.groups > 1 else 1
            kernels.wide_from_narrow(narrow, weight, bias, groups, self.slides, box[_SPACE:], out)

        own, other = self._channels(self.wide, is_result=True), self._channels(self.narrow, is_result=False)
        halo = [Window(axis, slide.seeing) for axis, slide in enumerate(self.slides, _SPACE)]
        weight = Operand(self.weight, [other, own if self.groups == 1 else None, *[None] * len(halo)])
        operands = [Operand(self.narrow, [_BATCH, other, *halo]), weight, Operand(bias, [own])]
        copies = 1.25 * max(slide.dilation for slide in self.slides)  # A dilated window reaches far past a thin slab.
        self._add_pass(self.wide, [*operands, self._tiles(self.wide, Access.WRITE)], kernel, copies=copies)

    def weight_gradient(self, bias_sum: Tensor | None) -> Tensor:
        def kernel(box: Box, wide: Tensor, narrow: Tensor, total: Tensor, bias_sum: Any) -> None:
            total += kernels.weight_from_both(wide, narrow, total.shape, self.slides, box[_SPACE:])
            if bias_sum is not None:
                bias_sum += passes.widen(narrow).sum([0, *range(2, narrow.dim())])

        total = passes.accumulator(self.plan, self.weight.shape, self.weight.dtype)
        sums = [
            self._weight(total)._replace(access=Access.UPDATE),
            Operand(bias_sum, [self._channels(self.narrow, is_result=True)], Access.UPDATE),
        ]
        self._add_pass(self.narrow, [self._wide_halo(), self._tiles(self.narrow, Access.READ), *sums], kernel, copies=2)
        return total

    def _channels(self, side: Tensor, *, is_result: bool) -> Cut:
        if self.groups > 1:
            return Window(_CHANNELS, _Channels(side.shape[1] // self.groups))
        return _CHANNELS if is_result else None

    def _tiles(self, side: Tensor, access: Access) -> Operand:
        return Operand(side, [_BATCH, self._channels(side, is_result=True), *range(_SPACE, side.dim())], access)

    def _wide_halo(self) -> Operand:
        halo = [Window(axis, slide.seen_by) for axis, slide in enumerate(self.slides, _SPACE)]
        return Operand(self.wide, [_BATCH, self._channels(self.wide, is_result=False), *halo])

    def _weight(self, weight: Tensor) -> Operand:
        return Operand(weight, [self._channels(self.narrow, is_result=True), *[None] * (weight.dim() - 1)])

    def _add_pass(self, side: Tensor, operands: list[Operand], kernel: Callable[..., None], copies: float) -> None:
        sizes = [side.shape[0], self.groups if self.groups > 1 else side.shape[1], *side.shape[2:]]
        grains = [1, _CHANNELS_PER_VECTOR, *[1] * len(self.slides)]
        scratch = copies
        if private.onednn_takes(
            self.weight
        ):  # Besides dense copies, it makes ones with channels padded to whole vectors.
            sides = (self.wide, self.narrow)
            scratch = max(copies, 1 + sum(map(blocked_bytes, sides)) / sum(each.nbytes for each in sides))
        elif self.weight.is_cpu:  # The fallback unfolds every window.
            scratch += 1 + math.prod(self.weight.shape[2:]) / math.prod(slide.stride for slide in self.slides)
        self.plan.add_pass(sizes, operands, kernel, scratch=scratch, grains=grains, merge=by_adding)
