"""Dealing a batch among ranks, and running each operation on what comes of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.forecast import forecast
from outsize.memory.ops.geometry import Geometry, is_dense
from outsize.memory.tiers import cuda
from outsize.memory.tiling import independent, pointwise
from outsize.memory.tiling.plan import CannotTile, TilePlan, can_tile
from outsize.parallel.comm.communicator import Communicator, buffer_bytes
from outsize.parallel.spatial.dealt_tensor import DealtStorage, DealtTensor
from outsize.parallel.spatial.executor import DealtExecutor
from outsize.parallel.spatial.halos import Halo
from outsize.parallel.spatial.layout import Layout, hull
from outsize.runtime import private, trees

# The rules that lay down their passes without looking at any value, by their modules.
_DEALT = frozenset(
    "attention convolution lookups losses max_pooling norms pointwise products rearranging reductions resampling "
    "softmax".split()
)
_DRAWN_APART = frozenset("bernoulli_ native_dropout normal_ rand_like randn_like uniform_".split())
_ASK_OF_SHAPES = frozenset({"is_same_size", "_fused_sdp_choice", "is_pinned"})
_SLAB_BUFFERS = 8


class Dealer:
    """The ranks that share each sample. All of them run the same Python.

    Args:
        say: Tells the user of an operator that had to be gathered.
    """

    def __init__(self, group: Communicator, device: torch.device, say: Callable[[str], None]) -> None:
        self._group, self._say, self._gathered = group, say, set[str]()
        self._slab_bytes = min(_SLAB_BUFFERS * buffer_bytes(device), group.largest_in_one_piece(device))

    def dealt(self, batch: Any, *, channels_last: bool) -> Any:
        """Along the first long dimension of the tensor with the most, and the others along one of that length."""

        def dims(tensor: Tensor) -> range:
            has_channels = tensor.dim() > 3 and tensor.is_floating_point()
            return range(1 + (has_channels and not channels_last), tensor.dim() - (has_channels and channels_last))

        if not (tensors := [each for each in tensors_in(trees.leaves(batch)) if each.dim() > 1 and each.numel()]):
            raise ValueError("With `spatial`, a sample has to be an image, a volume or a sequence. This one has none.")
        first = max(tensors, key=Tensor.dim)
        sizes = [first.shape[dim] for dim in dims(first)]
        length = next(size for size in sizes if 2 * size > max(sizes))

        def deal(tensor: Tensor) -> Tensor:
            dim = next((dim for dim in dims(tensor) if tensor.shape[dim] == length), None)
            return tensor if dim is None or not private.is_ordinary(tensor) else self.cut(tensor.contiguous(), dim)

        return trees.map_only(Tensor, deal, batch)

    def whole(self, tree: Any) -> Any:
        """With plain tensors, through which no gradient flows."""

        def gathered(tensor: DealtTensor) -> Tensor:
            rows = tensor.dealt.layout.rows_under(view := Geometry.of(tensor))
            return Halo(tensor.dealt, [rows] * self._group.size, self._group, as_one=True).piece(view)

        return trees.map_only(DealtTensor, gathered, tree)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (op := describe(func)).is_composite:
            return private.run_composite(func, args, kwargs)
        if op.name in ("set_", "resize_", "resize_as_"):
            raise TypeError(f"With `spatial`, an activation cannot be given other memory, as `{op.name}` does.")
        dealt = [each for each in trees.leaves((args, kwargs)) if isinstance(each, DealtTensor)]
        if op.name == "record_stream":
            return dealt[0].dealt.local.record_stream(args[1])
        call = Call(op, *trees.map_only(DealtTensor, DealtTensor.outline, (tuple(args), kwargs)))
        results = None
        with suppress(CannotTile):
            results = [
                self._view(call, dealt[0]) if op.is_view or op.name in _ASK_OF_SHAPES else self._deal(call, dealt)
            ]
        if results is None:
            results = [self._gather(Call(op, args, kwargs), dealt)]
        if op.written and (targets := [Call(op, args, kwargs)[name] for name in _returned(op)]):
            return targets[0] if len(targets) == 1 else tuple(targets)
        return results[0]

    def _view(self, call: Call, base: DealtTensor) -> Any:
        with private.bare_kernels():
            results = call.run()
            if any(each.dtype != base.dtype or each.is_conj() or each.is_neg() for each in tensors_in(results)):
                raise CannotTile
            if call.op.written:
                base.as_strided_(results.shape, results.stride(), results.storage_offset())
        return trees.map_only(Tensor, lambda each: DealtTensor.on(base.dealt, Geometry.of(each)), results)

    def _deal(self, call: Call, dealt: list[DealtTensor]) -> Any:
        first, op = dealt[0], call.op
        dim = first.dealt.layout.dim_of(Geometry.of(first))
        draws = op.name in _DRAWN_APART and dim is not None and call.get("generator") is None
        draws = draws and call.args[0].untyped_storage() is first.dealt.outline
        with private.bare_kernels():
            rule = pointwise.pointwise if draws else op.rule
            is_lookup_from_the_end = op.name.startswith("index_fill")  # Its rule declines only once it sees that.
            if is_lookup_from_the_end or not (rule and _is_dealt(rule) and can_tile(call, expected := forecast(call))):
                raise CannotTile
            plan = TilePlan(expected, self._slab_bytes, lambda _: None)
            plan.results = rule(plan, call)
        executor = DealtExecutor(plan, [each.dealt for each in dealt], self._group, self)
        if not op.reads_data and dim is not None and plan.results.shape == first.shape:
            executor.place(plan.results, dim, first.dealt.layout.unit_of(Geometry.of(first), dim))
        try:
            with self._drawing_apart(expected.device) if draws else nullcontext():
                results = executor.run()
        except CannotTile:  # It is too late for that, and this rank may be the only one.
            raise IndexError(f"An index of `{op.name}` is out of range.") from None
        if executor.has_gathered:
            self._note_gathered(op)
        return results if op.written else self._dealt_like(results, dealt, is_exact=True)

    def _gather(self, call: Call, dealt: list[DealtTensor]) -> Any:
        """Every rank runs it whole."""
        views, halos, size = (
            {id(each): Geometry.of(each) for each in dealt},
            dict[DealtStorage, Halo](),
            self._group.size,
        )
        for storage in dict.fromkeys(each.dealt for each in dealt):
            rows = hull([storage.layout.rows_under(views[id(each)]) for each in dealt if each.dealt is storage])
            halos[storage] = Halo(storage, [rows] * size, self._group, as_one=True)
            if 2 * len(rows) > storage.layout.rows:
                self._note_gathered(call.op)
        args, kwargs = trees.map_only(
            DealtTensor, lambda each: halos[each.dealt].piece(views[id(each)]), (tuple(call.args), call.kwargs)
        )
        results = call.op.func(*args, **kwargs)
        for target in call.written():
            if isinstance(target, DealtTensor):
                halos[target.dealt].write_back()
        return results if call.op.is_view else self._dealt_like(results, dealt, is_exact=False)

    def _dealt_like(self, results: Any, dealt: list[DealtTensor], *, is_exact: bool) -> Any:
        """A result that all have whole is cut again if it has an argument's shape, or else its dealt dimension."""

        def cut(result: Tensor) -> Tensor:
            is_own = private.is_ordinary(result) and result.nbytes == result.untyped_storage().nbytes()
            for each in dealt if is_own and is_dense(result) and 0 not in result.stride() else ():
                if (dim := each.dealt.layout.dim_of(Geometry.of(each))) is not None:
                    shapes = [one.shape if is_exact else one.shape[dim : dim + 1] for one in (result, each)]
                    if shapes[0] == shapes[1]:
                        return self.cut(result, dim)
            return result

        return trees.map_only(Tensor, cut, results)

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        """A dense one."""
        view = Geometry.of(tensor)._replace(offset=0)
        if not (layout := Layout.along(view, dim, tensor.numel(), self._group.size)):
            return tensor
        own = layout.rows_of(self._group.rank)
        rows = tensor.detach().as_strided(layout[:3], (layout.period, layout.inner, 1))[:, own.start : own.stop]
        return DealtTensor.on(DealtStorage(layout, rows.new_empty(rows.shape).copy_(rows), self), view)

    @contextmanager
    def _drawing_apart(self, device: torch.device) -> Iterator[None]:
        """The generators go on alike in all ranks, and each draws other numbers for its own rows."""
        generator = torch.default_generator if device.type == "cpu" else cuda.default_generator(device)
        seed, state = int(torch.randint(2**62, (), device="cpu")), generator.get_state()
        generator.manual_seed(seed + self._group.rank)
        try:
            yield
        finally:
            generator.set_state(state)

    def _note_gathered(self, op: Operator) -> None:
        if op.name not in self._gathered:
            self._gathered.add(op.name)
            self._say(f"`{op.name}` cannot be dealt here, so every process gathers its arguments and runs all of it.")


def _is_dealt(rule: Any) -> bool:
    return rule is independent.by_lines or rule.__module__.rpartition(".")[2] in _DEALT


def _returned(op: Operator) -> list[str]:
    """The arguments that an in-place or `out=` operator gives back."""
    schema = private.schema(op.func)
    return list(op.written) if schema.returns and all(each.alias_info for each in schema.returns) else []
