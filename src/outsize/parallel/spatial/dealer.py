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
from outsize.parallel.errors import RankError
from outsize.parallel.spatial.dealt_tensor import DealtStorage, DealtTensor, watching_data_assignments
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
_ELEMENTS_COMPARED = 4096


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
        self._require_the_same(tensors)
        first = max(tensors, key=Tensor.dim)
        sizes = [first.shape[dim] for dim in dims(first)]
        length = next(size for size in sizes if 2 * size > max(sizes))

        def deal(tensor: Tensor) -> Tensor:
            dim = next((dim for dim in dims(tensor) if tensor.shape[dim] == length), None)
            return tensor if dim is None or not private.is_ordinary(tensor) else self.cut(tensor.contiguous(), dim)

        return trees.map_only(Tensor, deal, batch)

    def _require_the_same(self, tensors: list[Tensor]) -> None:
        """Or the model would get a patchwork of several samples. A GPU's transforms may round differently."""
        own = sorted([list(each.shape), *_fingerprint(each)] for each in tensors)  # A dict's order may differ.
        first, *others = self._group.gather(own, "dealing a batch")
        for other in others:
            if len(other) != len(first) or any(
                a[0] != b[0] or abs(a[1] - b[1]) > 1e-5 * a[2] for a, b in zip(first, other, strict=True)
            ):
                raise RankError(
                    "With `spatial`, the processes that share a sample have read different ones. Give each the same "
                    "data in the same order: a stream must not shard itself by rank, nor a transform seed itself."
                )

    @contextmanager
    def running_the_model(self) -> Iterator[None]:
        """The compiler cannot trace dealt tensors."""
        with watching_data_assignments(), torch.compiler.set_stance("force_eager"):
            yield

    def agreed(self, names: list[str]) -> list[str]:
        """Those that every rank has."""
        return sorted(set(names).intersection(*self._group.gather(names, "gathering what the model keeps")))

    def lend(self, tensor: DealtTensor) -> Tensor:
        """A plain tensor that shares its memory. The storage is whole from now on, so that writes hold both ways."""
        if not (storage := tensor.dealt).is_whole:
            layout = storage.layout
            everything = Geometry(storage.local.dtype, 0, layout[:3], (layout.period, layout.inner, 1))
            with torch.inference_mode(storage.local.is_inference()):
                storage.local, storage.is_whole = self._gathered_view(storage, everything), True
        return tensor.plain()

    def _gathered_view(self, storage: DealtStorage, view: Geometry) -> Tensor:
        return Halo(storage, [storage.layout.rows_under(view)] * self._group.size, self._group, as_one=True).piece(view)

    def whole(self, tree: Any) -> Any:
        """With plain tensors, through which no gradient flows."""

        def gathered(tensor: DealtTensor) -> Tensor:
            return tensor.plain() if tensor.dealt.is_whole else self._gathered_view(tensor.dealt, Geometry.of(tensor))

        return trees.map_only(DealtTensor, gathered, tree)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (op := describe(func)).is_composite:
            return private.run_composite(func, args, kwargs)
        if op.name in ("set_", "resize_", "resize_as_"):
            raise TypeError(f"With `spatial`, an activation cannot be given other memory, as `{op.name}` does.")
        dealt = [each for each in trees.leaves((args, kwargs)) if isinstance(each, DealtTensor)]
        if op.name == "record_stream":
            return dealt[0].dealt.local.record_stream(args[1])
        call = Call(op, args, kwargs)
        results = self._view(call, dealt[0]) if op.is_view or op.name in _ASK_OF_SHAPES else self._compute(call, dealt)
        if op.written and (targets := [call[name] for name in _returned(op)]):
            return targets[0] if len(targets) == 1 else tuple(targets)
        return results

    def _view(self, call: Call, base: DealtTensor) -> Any:
        with private.bare_kernels():
            results = _with(DealtTensor.outline, call).run()
            is_alike = not any(t.dtype != base.dtype or t.is_conj() or t.is_neg() for t in tensors_in(results))
            if is_alike and call.op.written:
                base.as_strided_(results.shape, results.stride(), results.storage_offset())
        if not is_alike:
            self._note_gathered(call.op)
            return _with(self.lend, call).run()
        with torch.inference_mode(base.is_inference()):
            return trees.map_only(Tensor, lambda each: DealtTensor.on(base.dealt, Geometry.of(each)), results)

    def _compute(self, call: Call, given: list[DealtTensor]) -> Any:
        if len(dealt := [each for each in given if not each.dealt.is_whole]) < len(given):
            call = _with(DealtTensor.plain, call)
        if not dealt:
            return call.run() if call.op.written else self._dealt_like(call.run(), given, is_exact=False)
        with suppress(CannotTile):
            return self._deal(_with(DealtTensor.outline, call), dealt)
        return self._gather(call, dealt)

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
        results = _with(lambda each: halos[each.dealt].piece(views[id(each)]), call).run()
        for target in call.written():
            if isinstance(target, DealtTensor):
                halos[target.dealt].write_back()
        return self._dealt_like(results, dealt, is_exact=False)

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


def _with(convert: Callable[[DealtTensor], Tensor], call: Call) -> Call:
    return Call(call.op, *trees.map_only(DealtTensor, convert, (tuple(call.args), call.kwargs)))


def _fingerprint(tensor: Tensor) -> list[float]:
    """A weighted sum of some of its elements, and the sum of their sizes."""
    flat = tensor.detach().flatten()
    some = flat[:: len(flat) // _ELEMENTS_COMPARED | 1].to("cpu", torch.complex128).real.nan_to_num(0, 0, 0)
    return [float(some @ torch.arange(len(some), dtype=some.dtype, device="cpu").cos()), float(some.abs().sum())]


def _is_dealt(rule: Any) -> bool:
    return rule is independent.by_lines or rule.__module__.rpartition(".")[2] in _DEALT


def _returned(op: Operator) -> list[str]:
    """The arguments that an in-place or `out=` operator gives back."""
    schema = private.schema(op.func)
    return list(op.written) if schema.returns and all(each.alias_info for each in schema.returns) else []
