"""Deferring a result that is too large to keep: the passes that would write it become its producers.

Whether to defer follows from sizes alone, since it shapes the slabs and so the rounding.
"""

import math
from typing import Any

from torch import Tensor, UntypedStorage

from outsize.memory.ops import settings
from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import Geometry
from outsize.memory.policy.eviction import MOST_READ_BY_A_PULL
from outsize.memory.recompute.recomputer import COPIED_SHARE, Recomputer, may_go_missing
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.memory.tiling.executor import Executor
from outsize.memory.tiling.fusion import Deferral, Producer
from outsize.memory.tiling.plan import Access, Pass, TilePlan
from outsize.memory.tiling.regions import Frame
from outsize.memory.values import Value, deferred_value
from outsize.runtime import private, trees

# A pull may compute as much as a slow link gives the time for.
_MOST_FLOPS_A_BYTE, _LONGEST_CHAIN = 2048, 40
# A product is deferred only if its result is that many times as large as its factors.
_LEAST_EXPANSION = 3
# Reading and writing an element in cache takes as long as that much arithmetic.
_FLOPS_OF_A_PASS = 32


def is_scalar_or_vector(tensor: Tensor) -> bool:
    """A rule may read such an argument directly."""
    return tensor.dim() <= 1 and tensor.nbytes < SMALLEST_BLOCK


class Deferrer:
    """Turns calls into deferred values."""

    def __init__(self, recomputer: Recomputer) -> None:
        self.deferred_ops = 0
        self._recomputer = recomputer

    def is_worth_trying(self, call: Call, expected: Forecast, least_bytes: int) -> bool:
        """For a call that can be tiled."""
        op, results = call.op, tensors_in(expected.results)
        if not results or results[0].nbytes < (1 if op.rule_packed else max(least_bytes, 1)) or op.takes_all_parameters:
            return False
        if not may_go_missing(results[0], op) or any(t.device != expected.device for t in call.tensors if t.dim()):
            return False
        pulled = [value for tensor in call.tensors if (value := deferred_value(tensor.untyped_storage()))]
        if self.target_of(call) is None and (op.is_random or "self" in op.written or not _only_vectors(call.written())):
            return False
        if not _expands(call, results[0]):
            return False
        # An exposed source has to be copied. A weight does not count, since saving a checkpoint may expose it.
        lasting = (tensor for tensor in call.read() if not tensor.requires_grad)
        if COPIED_SHARE * sum(map(self._copied_bytes, lasting)) > results[0].nbytes:
            return False
        if private.is_in_backward() or self._recomputer.is_differentiated(call):
            return self._recomputer.may_hide()
        # Data, weights and an optimizer's state last, and other threads may get them. So only a forward pass counts.
        is_forward = not any(value.deferral.is_gradient for value in pulled) and (pulled or op.factors)
        return bool(is_forward) and self._recomputer.may_hide()

    def _copied_bytes(self, tensor: Tensor) -> int:
        return nbytes if (nbytes := self._recomputer.bytes_to_copy(tensor)) >= SMALLEST_BLOCK else 0

    def target_of(self, call: Call) -> Tensor | None:
        """The deferred tensor that an in-place call overwrites as a whole. Such a call only extends its chain."""
        if not call.op.rule_out_of_place or call.op.written != ("self",):
            return None
        value, target = deferred_value(call["self"].untyped_storage()), call["self"]
        if not value or target.dtype != value.deferral.geometry.dtype or target.storage_offset():
            return None
        return target if Frame.of(Geometry.of(target)).is_dense(math.prod(value.deferral.frame.sizes)) else None

    def defer(self, call: Call, expected: Forecast, executor: Executor) -> Any:
        """Run the passes that cannot wait, and give the results. `None` if the result had better be stored."""
        target, arguments = self.target_of(call), dict[int, UntypedStorage]()
        plan, blank = executor.new_plan(expected), _without_data(call, arguments)
        rule = (call.op.rule_packed or call.op.rule) if target is None else call.op.rule_out_of_place
        assert rule
        plan.results = rule(plan, blank)
        result = next(iter(tensors_in(plan.results)[-1 if call.op.rule_packed else 0 :]), None)
        if result is None or not result.is_meta or not (layout := _producers_of(result, plan)):
            return None
        frame, late = layout
        flops = _FLOPS_OF_A_PASS + (2 * call.op.factors(call)[1] if call.op.factors else plan.flops)
        reads = [
            t
            for each in late
            for at, (t, _, _) in enumerate(each.planned.operands)
            if t is not None and at != each.result
        ]
        real = {id(t): Geometry.of(t).on(arguments.get(private.storage_id(s := t.untyped_storage()), s)) for t in reads}
        if (costs := self._costs(result, flops, list(real.values()))) is None:
            return None

        executor.bind(arguments)
        for each in late:
            executor.require_pullable(each.planned, plan)
        value = self._recomputer.new_value(max(result.untyped_storage().nbytes(), SMALLEST_BLOCK), expected.device)
        storage = private.missing_storage(value.nbytes, value.device) if target is None else target.untyped_storage()
        plan.passes = [each for each in plan.passes if not any(each is producer.planned for producer in late)]
        executor.bind({private.storage_id(result.untyped_storage()): storage})
        results = executor.run(plan)
        sources = {id(t): self._recomputer.source_of(executor.with_memory(t)) for t in reads}
        producers = [
            each._replace(
                planned=each.planned._replace(kernel=settings.pinned(each.planned.kernel)),
                sources=tuple(sources.get(id(t)) for t, _, _ in each.planned.operands),
            )
            for each in late
        ]
        value.sources = list(sources.values())
        keys = tuple(
            (each.geometry.key(), each.value and each.value.deferral and each.value.deferral.key)
            for each in value.sources
        )
        key = hash((call.signature, keys, *map(len, costs)))
        value.deferral = Deferral(
            Geometry.of(result), frame, producers, flops, plan.slab_bytes, key, *costs, private.is_in_backward()
        )
        self._recomputer.stand_for(storage, value)
        self.deferred_ops += 1
        return results if target is None else target

    def _costs(self, result: Tensor, flops: float, reads: list[Tensor]) -> tuple[Any, Any] | None:
        """The deferral's `chain` and `stored_bytes`, unless they are too much."""
        chain, stored = {object(): flops * result.numel()}, dict[object, float]()
        for tensor in reads:
            storage = tensor.untyped_storage()
            value: Value | None = deferred_value(storage)
            if value and tensor.dtype != value.deferral.geometry.dtype:
                return None
            if value:
                share = min(1.0, _read_bytes(tensor) / (math.prod(value.deferral.frame.sizes) * tensor.itemsize))
                for own, theirs in ((chain, value.deferral.chain), (stored, value.deferral.stored_bytes)):
                    own.update({key: max(own.get(key, 0), share * each) for key, each in theirs.items()})
            elif storage.nbytes() >= SMALLEST_BLOCK:
                key = object() if tensor.is_meta else private.storage_id(storage)
                stored[key] = max(stored.get(key, 0), _read_bytes(tensor))
        nbytes = result.nbytes
        is_cheap = (
            sum(stored.values()) <= MOST_READ_BY_A_PULL * nbytes and sum(chain.values()) <= _MOST_FLOPS_A_BYTE * nbytes
        )
        return (chain, stored) if is_cheap and len(chain) <= _LONGEST_CHAIN else None


def is_deferrable(call: Call, plan: TilePlan) -> bool:
    """Whether the call's kind allows it, if its arguments are stored."""
    results, op = tensors_in(plan.results), call.op
    if op.rule_out_of_place:
        return True
    if (
        not results
        or not results[0].is_meta
        or op.is_random
        or op.takes_all_parameters
        or not _expands(call, results[0])
    ):
        return False
    return _producers_of(results[0], plan) is not None


def _expands(call: Call, result: Tensor) -> bool:
    return not call.op.factors or _LEAST_EXPANSION * sum(map(_read_bytes, call.op.factors(call)[0])) <= result.nbytes


def _only_vectors(tensors: list[Tensor]) -> bool:
    return all(tensor.dim() == 1 and not deferred_value(tensor.untyped_storage()) for tensor in tensors)


def _read_bytes(tensor: Tensor) -> int:
    return tensor.itemsize * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _without_data(call: Call, arguments: dict[int, UntypedStorage]) -> Call:
    """Kernels keep the call that they were planned from, and must not keep its tensors or their graph alive.

    `arguments` gets the real storage for each that stands in.
    """
    blanks, written = dict[int, UntypedStorage](), call.written()

    def blank(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if not deferred_value(storage) and any(tensor is each for each in written):
            return Geometry.of(tensor).on(storage)
        if is_scalar_or_vector(tensor) and not deferred_value(storage):
            return tensor.clone()
        if (key := private.storage_id(storage)) not in blanks:
            blanks[key] = private.missing_storage(storage.nbytes(), storage.device)
            arguments[private.storage_id(blanks[key])] = storage
        return Geometry.of(tensor).on(blanks[key])

    return Call(call.op, *trees.map_only(Tensor, blank, (tuple(call.args), call.kwargs)))


def _producers_of(result: Tensor, plan: TilePlan) -> tuple[Frame, list[Producer]] | None:
    """The passes that touch a buffer, if all that they do is to write boxes of it."""
    storage, found = result.untyped_storage(), list[tuple[Pass, int]]()
    for each in plan.passes:
        present = [(at, operand) for at, operand in enumerate(each.operands) if operand.tensor is not None]
        if own := [at for at, (t, _, _) in present if t is not None and t.untyped_storage() is storage]:
            written = [at for at, operand in present if operand.access is not Access.READ]
            if own != written or len(own) > 1 or each.operands[own[0]].access is Access.UPDATE:
                return None
            found.append((each, own[0]))
    views = [Geometry.of(t) for each, at in found if (t := each.operands[at].tensor) is not None]
    numel = storage.nbytes() // result.itemsize
    frame = Frame.of(views[0] if len(views) == 1 and math.prod(views[0].shape) == numel else Geometry.of(result))
    if not frame.is_dense(numel) or result.numel() != numel:
        return None
    producers = []
    for (each, at), view in zip(found, views, strict=True):
        long = [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
        if view.dtype != result.dtype or any(stride not in frame.strides for _, stride in long):
            return None
        lengths = {frame.strides.index(stride): size for size, stride in long}
        box = tuple(range(start, start + lengths.get(d, 1)) for d, start in enumerate(frame.coordinates(view.offset)))
        if len(lengths) < len(long) or any(span.stop > size for span, size in zip(box, frame.sizes, strict=True)):
            return None
        dims = tuple(frame.strides.index(t) if n > 1 else None for n, t in zip(view.shape, view.strides, strict=True))
        producers.append(Producer(each, (), at, dims, box))
    return frame, producers
