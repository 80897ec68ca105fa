"""Pulling a slab through deferred results: the kernels of a whole chain run on pieces that stay in cache."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.ops.geometry import Geometry, new_storage
from outsize.memory.sizes import KIB, SMALLEST_BLOCK
from outsize.memory.tiling import slabs
from outsize.memory.tiling.plan import Pass
from outsize.memory.tiling.regions import Frame, Region, boxes_of, dense_strides, locate
from outsize.memory.tiling.slabs import Box, Cut, Grid, OperandLayout
from outsize.memory.tiling.windows import clip
from outsize.memory.values import Source, Value, deferred_value
from outsize.runtime import private

# Work is counted in bytes moved. These shape the slabs and thus the rounding, so they cannot be measured.
_FLOPS_A_BYTE, _STEP_COST, _ROW_COST, _WRITE_COST = 64, 64 * KIB, 64, 16
_REMEMBERED = 256


class Producer(NamedTuple):
    """A pass of a plan that has been put off. It writes one box of a deferred result.

    Attributes:
        sources: For each of its operands, or `None` for the result and for one that is absent.
        result: The position of the operand that it writes.
        dims: For each dimension of that operand, the frame's, or `None` if it has length 1.
        box: What it writes, in the frame.
    """

    planned: Pass
    sources: tuple[Source | None, ...]
    result: int
    dims: tuple[int | None, ...]
    box: Box


@dataclass(eq=False)
class Deferral:
    """How to compute any slab of a result that is not stored.

    Attributes:
        geometry: That of the whole result.
        producers: In order. A later one may overwrite what an earlier one has written.
        flops: The arithmetic for one of its elements, less that of its sources.
        slab_bytes: Those of the budget that deferred it.
        key: Equal for deferrals that take equal memory and work.
        chain: The arithmetic of each deferred result that a whole pull computes, this one too.
        stored_bytes: What such a pull reads of each stored storage.
        pulled_bytes: How much of it operations have asked for.
    """

    geometry: Geometry
    frame: Frame
    producers: list[Producer]
    flops: float
    slab_bytes: int
    key: Hashable
    chain: dict[object, float]
    stored_bytes: dict[object, float]
    is_gradient: bool
    pulled_bytes: int = 0

    @property
    def seconds(self) -> float:
        """Roughly, on a CPU."""
        return self.flops * math.prod(self.frame.sizes) / 5e10


class Temporary(NamedTuple):
    """A view of one of a program's buffers."""

    buffer: int
    geometry: Geometry


class Step(NamedTuple):
    """One kernel of a program. Each of its pieces is a tensor, a `Temporary` or `None`."""

    kernel: Callable[..., object]
    box: Box
    pieces: list[Any]
    scratch_bytes: int
    is_copy: bool = False


@dataclass
class SlabProgram:
    """The kernels that one slab takes, in order. What two of them need alike is loaded or computed once.

    Attributes:
        load: Gives the piece for a view of a stored storage.
        tables: The storages that its kernels need whole.
        work: That of the kernels, as the bytes that would move in that time.
    """

    load: Callable[[UntypedStorage, Geometry], Any]
    steps: list[Step] = field(default_factory=list)
    tables: set[UntypedStorage] = field(default_factory=set)
    work: float = 0.0
    _buffers: list[tuple[int, torch.device]] = field(default_factory=list)
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def piece(self, storage: UntypedStorage, view: Geometry) -> Any:
        if (value := deferred_value(storage)) is None:
            if (key := (private.storage_id(storage), view.key())) not in self._known:
                self._known[key] = self.load(storage, view)
            return self._known[key]
        if 0 in view.shape:
            return Temporary(self._new_buffer(0, value.device), view._replace(offset=0))
        region, on_buffer = locate(value.deferral.frame, view.key())
        if (value, region) not in self._known:
            self._known[value, region] = self._compute(value, region)
        return Temporary(self._known[value, region], on_buffer)

    def run(self, kernel: Callable[..., object], box: Box, pieces: list[Any]) -> None:
        """And then the consumer's kernel. A buffer has memory only from its first use to its last."""
        steps, memory = [*self.steps, Step(kernel, box, pieces, 0)], dict[int, UntypedStorage]()
        views: dict[int, dict[Geometry, Tensor]] = {}

        def tensor(piece: Any) -> Tensor | None:
            if not isinstance(piece, Temporary):
                return piece
            if piece.buffer not in memory:
                memory[piece.buffer], views[piece.buffer] = new_storage(*self._buffers[piece.buffer]), {}
            if (key := piece.geometry.key()) not in (made := views[piece.buffer]):
                made[key] = key.on(memory[piece.buffer])
            return made[key]

        for step, ended in zip(steps, _endings(steps), strict=True):
            step.kernel(step.box, *map(tensor, step.pieces))
            for buffer in ended:
                del memory[buffer], views[buffer]

    def peak_bytes(self, pieces: list[Any]) -> int:
        """Of its buffers and its kernels' scratch, if the consumer takes those pieces."""
        steps, alive, peak = [*self.steps, Step(print, (), pieces, 0)], set[int](), 0
        for step, ended in zip(steps, _endings(steps), strict=True):
            alive.update(piece.buffer for piece in step.pieces if isinstance(piece, Temporary))
            peak = max(peak, step.scratch_bytes + sum(self._buffers[each][0] for each in alive))
            alive.difference_update(ended)
        return peak

    def _new_buffer(self, nbytes: int, device: torch.device) -> int:
        self._buffers.append((nbytes, device))
        return len(self._buffers) - 1

    def _compute(self, value: Value, region: Region) -> int:
        deferral: Deferral = value.deferral
        dtype = deferral.geometry.dtype
        buffer = self._new_buffer(region.numel * dtype.itemsize, value.device)
        before = len(self.steps)
        for box, offset, strides in boxes_of(deferral.frame, region):
            parts = [(each, _overlap(box, each.box)) for each in deferral.producers]
            covering = max((at for at, (_, part) in enumerate(parts) if part == box), default=0)
            for producer, part in parts[covering:]:
                if all(part):
                    shift = sum((own.start - whole.start) * t for own, whole, t in zip(part, box, strides, strict=True))
                    self._produce(value, producer, part, buffer, offset + shift, strides)
        return self._without_needless_copy(buffer, before)

    def _without_needless_copy(self, buffer: int, first_step: int) -> int:
        """If all that fills a buffer is a copy of one with the same layout, that one serves."""
        if len(self.steps) == first_step or not (last := self.steps[-1]).is_copy:
            return buffer
        if not isinstance(source := last.pieces[0], Temporary) or not _is_on(buffer, last.pieces[1]):
            return buffer
        is_alone = not any(_is_on(buffer, piece) for step in self.steps[first_step:-1] for piece in step.pieces)
        is_whole = self._buffers[source.buffer] == self._buffers[buffer]
        if is_alone and is_whole and _long_dims(source.geometry) == _long_dims(last.pieces[1].geometry):
            self.steps.pop()
            return source.buffer
        return buffer

    def _produce(self, value: Value, producer: Producer, part: Box, buffer: int, at: int, strides: list[int]) -> None:
        planned, dtype = producer.planned, value.deferral.geometry.dtype
        result = planned.operands[producer.result]
        assert result.tensor is not None
        written = tuple(zip(producer.dims, result.cuts, result.tensor.shape, strict=True))
        box, wanted, computed = _slab_for(part, producer.box, written, planned.sizes, planned.grains)
        shape = tuple(map(len, computed))
        own = Geometry(dtype, at, tuple(map(len, wanted)), _strides_of(producer.dims, strides, wanted))
        out = target = Temporary(buffer, own)
        if computed != wanted:  # The kernel needs whole lines, and only a part of them is asked for.
            order = sorted(range(len(shape)), key=lambda dim: -own.strides[dim])
            dense = dense_strides([shape[dim] for dim in order])
            layout = Geometry(dtype, 0, shape, tuple(dense[order.index(dim)] for dim in range(len(shape))))
            out = Temporary(self._new_buffer(math.prod(shape) * dtype.itemsize, value.device), layout)
        pieces, nbytes = list[Any](), math.prod(shape) * max(dtype.itemsize, 4)
        for position, (source, operand) in enumerate(zip(producer.sources, planned.operands, strict=True)):
            view = source and slabs.piece_of(source.geometry, operand.cuts, box)
            pieces.append(self.piece(source.storage(), view) if source and view else None)
            if source and position in planned.tables:
                self.tables.add(source.storage())
            elif view:
                nbytes += math.prod(view.shape) * max(view.dtype.itemsize, 4)
        pieces[producer.result] = out
        self.steps.append(Step(planned.kernel, box, pieces, int(planned.scratch * nbytes), planned.is_copy))
        row = len(part[-1]) * (
            len(part[-2]) if len(part) > 1 and len(part[-1]) == value.deferral.frame.sizes[-1] else 1
        )
        self.work += _STEP_COST + math.prod(shape) * (value.deferral.flops / _FLOPS_A_BYTE + _ROW_COST / row)
        if out is not target:
            shift = sum((w.start - c.start) * t for w, c, t in zip(wanted, computed, out.geometry.strides, strict=True))
            cropped = Temporary(out.buffer, out.geometry._replace(offset=shift, shape=own.shape))
            self.steps.append(Step(_copy, (), [cropped, target], 0))


@functools.lru_cache(_REMEMBERED)
def _overlap(a: Box, b: Box) -> Box:
    return tuple(map(clip, a, b))


@functools.lru_cache(_REMEMBERED)
def _slab_for(
    part: Box,
    whole: Box,
    written: tuple[tuple[int | None, Cut, int], ...],
    sizes: tuple[int, ...],
    grains: tuple[int, ...],
) -> tuple[Box, Box, Box]:
    """The slab of a pass that gives a part of what it writes, and what is wanted and computed of that operand."""
    box, wanted, computed = list(map(range, sizes)), list[range](), list[range]()
    for dim, cut, size in written:
        start = 0 if dim is None else part[dim].start - whole[dim].start
        wanted.append(range(start, start + (1 if dim is None else len(part[dim]))))
        if isinstance(cut, int) and grains[cut] < size:
            box[cut] = wanted[-1]
            computed.append(wanted[-1])
        else:
            computed.append(range(size))
    return tuple(box), tuple(wanted), tuple(computed)


def _strides_of(dims: Sequence[int | None], strides: list[int], spans: Box) -> tuple[int, ...]:
    """A dimension of length 1 gets the stride that it would have in a contiguous tensor."""
    found: list[int] = []
    for at in reversed(range(len(dims))):
        outside = found[0] * len(spans[at + 1]) if found else 1
        found.insert(0, outside if (dim := dims[at]) is None else strides[dim])
    return tuple(found)


def _is_on(buffer: int, piece: Any) -> bool:
    return isinstance(piece, Temporary) and piece.buffer == buffer


def _long_dims(view: Geometry) -> tuple[object, ...]:
    return (
        view.offset,
        tuple(view.shape),
        [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1],
    )


def _endings(steps: list[Step]) -> list[list[int]]:
    """For each step, the buffers that no later one uses."""
    last = {each.buffer: at for at, step in enumerate(steps) for each in step.pieces if isinstance(each, Temporary)}
    ended: list[list[int]] = [[] for _ in steps]
    for buffer, at in last.items():
        ended[at].append(buffer)
    return ended


def _copy(_: Box, piece: Tensor, out: Tensor) -> None:
    out.copy_(piece)


def pulls(planned: Pass) -> list[Value]:
    """The deferred values among a pass's operands."""
    values = (deferred_value(each.tensor.untyped_storage()) for each in planned.operands if each.tensor is not None)
    return list(filter(None, values))


def storages_of(planned: Pass) -> list[UntypedStorage]:
    """The large ones that a pass touches, itself or by pulling."""
    found, stack = dict[int, UntypedStorage](), [t.untyped_storage() for t, _, _ in planned.operands if t is not None]
    while stack:
        if private.storage_id(storage := stack.pop()) not in found:
            found[private.storage_id(storage)] = storage
            stack += [each.storage() for each in value.sources] if (value := deferred_value(storage)) else []
    return [each for each in found.values() if each.nbytes() >= SMALLEST_BLOCK and not deferred_value(each)]


def fused_grid(planned: Pass, slab_bytes: int) -> Grid:
    """The slabs of a pass that pulls, weighed by all that one of them sets off."""

    def kind(storage: UntypedStorage) -> Hashable:
        return value.deferral.key if (value := deferred_value(storage)) else storage.nbytes()

    operands = [(t.untyped_storage(), Geometry.of(t), tuple(cuts)) for t, cuts, _ in planned.operands if t is not None]
    key = tuple((kind(storage), view.key(), cuts) for storage, view, cuts in operands), len(storages_of(planned))
    return slabs.choose_fused_grid(
        (key, planned.scratch, planned.tables),
        planned.sizes,
        planned.grains,
        lambda at: _weigh(planned, at, slab_bytes)[0],
        slab_bytes,
    )


def work_if_stored(planned: Pass, slab_bytes: int) -> int:
    """That of first storing what a pass pulls, and then making it by itself."""
    pulling_once = _weigh(planned, planned.sizes, slab_bytes)[0][1]
    return 2 * (pulling_once + planned.grid(slab_bytes).work) + _WRITE_COST * sum(
        each.nbytes for each in pulls(planned)
    )


def kept_whole(planned: Pass, grid: Grid, slab_bytes: int) -> list[UntypedStorage]:
    """The storages that the grid counts as resident, such as a weight of which every slab needs all."""
    return _weigh(planned, grid.extents, slab_bytes)[1]


def _weigh(
    planned: Pass, extents: tuple[int, ...], slab_bytes: int
) -> tuple[tuple[int, int, int], list[UntypedStorage]]:
    staged, moved, read = Counter[UntypedStorage](), Counter[UntypedStorage](), Counter[UntypedStorage]()

    def load(storage: UntypedStorage, view: Geometry) -> None:
        if storage.nbytes() >= SMALLEST_BLOCK:
            layout = OperandLayout(tuple(view.shape), tuple(view.strides), view.dtype.itemsize, ())
            nbytes, work = slabs.staging(view.shape, layout, is_large=True)
            staged[storage] += nbytes
            moved[storage] += work
            read[storage] += min(storage.nbytes(), math.prod(view.shape) * view.dtype.itemsize)

    # A slab in the middle, which has halos on both sides.
    spans = zip(planned.sizes, extents, strict=True)
    box = tuple(range(at := (size - 1) // n // 2 * n * (size > 2 * n), at + n) for size, n in spans)
    program, pieces, nbytes = SlabProgram(load), list[Any](), 0
    for position, (tensor, cuts, _) in enumerate(planned.operands):
        if tensor is not None and position in planned.tables:
            program.tables.add(tensor.untyped_storage())
            program.piece(tensor.untyped_storage(), Geometry.of(tensor))
        elif tensor is not None:
            view = slabs.piece_of(Geometry.of(tensor), cuts, box)
            pieces.append(program.piece(tensor.untyped_storage(), view))
            nbytes += math.prod(view.shape) * max(view.dtype.itemsize, 4)
    kept = [
        each for each in staged if each in program.tables or each.nbytes() <= min(staged[each], slab_bytes * 2 // 5)
    ]
    held = sum(storage.nbytes() if storage in kept else each for storage, each in staged.items())
    own = sum(math.prod(p.geometry.shape) * p.geometry.dtype.itemsize for p in pieces if isinstance(p, Temporary))
    # Another slab may lie across the end of a row, and need its pieces put together.
    scratch = own + max(program.peak_bytes(pieces), own + int(planned.scratch * nbytes))
    work = (
        program.work
        + slabs.SLAB_COST
        + sum(read[each] // 2 if each in kept else moved[each] for each in staged if each not in program.tables)
    )
    return (held + scratch, int(work * math.prod(planned.sizes) / math.prod(extents)), scratch), kept
