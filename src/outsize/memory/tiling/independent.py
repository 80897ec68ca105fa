"""The rule of every operator that has none of its own: run its kernel on pieces that are independent of each other."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.sizes import MIB
from outsize.memory.tiling import axes as finding
from outsize.memory.tiling import blocking, passes, trials
from outsize.memory.tiling.axes import Axis
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Box
from outsize.runtime import trees

# A slab has to hold this many lines, with those in flight and the kernel's own.
_LEAST_LINES, _LINES_FOR_A_TRIAL = 3, 9
_REMEMBERED = 1024
_trials: dict[Hashable, trials.Trial] = {}


def derived(plan: TilePlan, call: Call) -> Any:
    outputs = tensors_in(plan.expected.results)
    if not call.tensors or not outputs or not all(each.numel() for each in call.tensors + outputs):
        raise CannotTile
    if len(call.named_tensors()) != len(call.tensors):  # Some are in a list.
        raise CannotTile
    if call.op.written and call.op.func.namespace != "aten":  # Its results are not what it has changed.
        raise CannotTile
    # A float is not in the signature, but may choose the kernel's path, as a norm's order does.
    key = call.signature, tuple(each for each in trees.leaves(call.named()) if isinstance(each, float)), plan.slab_bytes
    if key not in _trials or (finding.is_declared(call) and not _trials[key].axes):
        if len(_trials) >= _REMEMBERED:
            _trials.clear()
        _trials[key] = _try_axes(plan, call, outputs)
    if not (trial := _trials[key]).axes:
        raise CannotTile
    # The kernel's cost is unknown. A factorisation's grows like this, and a sort's or an FFT's more slowly.
    plan.flops = 64 * math.sqrt(outputs[0].numel() / math.prod(axis.size for axis in trial.axes))
    return along(plan, call, trial.axes, trial.results, scratch=1 + trial.scratch)


def _try_axes(plan: TilePlan, call: Call, outputs: list[Tensor]) -> trials.Trial:
    axes = finding.candidates(call, outputs)
    line_bytes = trials.line_bytes(call, outputs, axes)
    if not axes or _LEAST_LINES * line_bytes > max(plan.slab_bytes, MIB):
        return trials.Trial([], outputs, 0)
    plan.make_room(_LINES_FOR_A_TRIAL * line_bytes)
    trial = trials.run_trial(call, outputs, axes, is_trusted=finding.is_declared(call))
    if finding.is_declared(call) and trial.axes != axes:
        wrong = next(axis for axis in axes if axis not in trial.axes)
        raise ValueError(
            f"{call.op.func} gives other results when its arguments are cut along the dimensions {wrong.arguments}, as "
            "`register_tiling` allowed. Write `_` for them."
        )
    return trial


def by_lines(plan: TilePlan, call: Call) -> Any:
    """For an operator that is known to work along its `dim` alone."""
    outputs = tensors_in(plan.expected.results)
    if not (source := call.tensors[0]).dim() or not source.numel():
        raise CannotTile
    found = finding.across(call, outputs, [call["dim"] % source.dim()])
    axes = [Axis(source.shape[dims[0] or 0], dims, results) for dims, results in found]
    return along(plan, call, axes, outputs, scratch=1)


def along(plan: TilePlan, call: Call, axes: Sequence[Axis], outputs: list[Tensor], scratch: float) -> Any:
    """Add the pass that cuts those axes. `outputs` are the results as meta tensors."""

    def cuts(tensor: Tensor, dims: list[int | None]) -> list[int | None]:
        return [dims.index(dim) if dim in dims else None for dim in range(tensor.dim())]

    written, operands = call.written(), []
    for at, tensor in enumerate(call.tensors):
        dims, is_written = [axis.arguments[at] for axis in axes], any(tensor is each for each in written)
        if is_written and (None in dims or [each.shape for each in outputs] != [tensor.shape]):
            raise CannotTile
        operands.append(Operand(tensor, cuts(tensor, dims), Access.UPDATE if is_written else Access.READ))
    results, sums = written or list(map(plan.empty_like, outputs)), dict[int, Tensor]()
    for at, result in enumerate([] if written else results):
        if None in (dims := [axis.results[at] for axis in axes]):
            sums[at] = passes.accumulator(plan, result.shape, result.dtype)
        operands.append(
            Operand(sums.get(at, result), cuts(result, dims), Access.UPDATE if at in sums else Access.WRITE)
        )
    count, summed = len(call.tensors), set(sums)
    writer = passes.out_overload(call.op.func) if len(outputs) == 1 and not (written or sums) else None

    def kernel(_: Box, *pieces: Tensor) -> None:
        own = call.with_tensors(pieces[:count])
        if writer and pieces[-1].is_contiguous():
            writer[0](**own.named() | {writer[1]: pieces[-1]})
            return
        for at, (out, result) in enumerate(zip(pieces[count:], tensors_in(own.run()), strict=False)):
            (out.add_ if at in summed else out.copy_)(result)

    blocking.add_pass_with_long_runs(plan, [axis.size for axis in axes], operands, kernel, scratch)
    for at, total in sums.items():
        passes.copy(plan, results[at], total)
    remaining = iter(results)
    return trees.map_only(Tensor, lambda _: next(remaining), plan.expected.results)
