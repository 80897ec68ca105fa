"""Measuring each kind of operation on this machine, on made-up data. Of a large one, a single slab is run."""

import functools
import math
import mmap
import statistics
import sys
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import room
from outsize.memory.dispatch.engine import CPU, engine
from outsize.memory.offload.pager import Pager
from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import Forecast, forecast
from outsize.memory.ops.geometry import Geometry, new_storage
from outsize.memory.ops.runs import Runs
from outsize.memory.planning.recorder import SampleCall, TensorSpec
from outsize.memory.planning.replay import Costs
from outsize.memory.planning.trace import KernelStats
from outsize.memory.policy.eviction import Link
from outsize.memory.recompute.deferring import is_deferrable
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers import cuda, linux
from outsize.memory.tiling import slabs
from outsize.memory.tiling.executor import LEAST_SLAB, Executor
from outsize.memory.tiling.plan import Access, CannotTile, Operand, Pass, TilePlan, can_tile
from outsize.memory.tiling.slabs import Grid
from outsize.runtime import private, trees

_LARGEST_WHOLE, _LARGEST_SLAB = 384 * MIB, 128 * MIB
_LEAST_FOR_A_LOWERING = 16 * MIB
_LOADED = (Access.READ, Access.UPDATE)


def weigh(kernel: KernelStats, example: SampleCall) -> None:
    """Fill in the kernel's sizes."""
    with engine().exclusively():
        call = call_of(example, with_data=False)
        expected = forecast(call)
        kernel.workspace_bytes, kernel.spare_bytes = expected.workspace_bytes, expected.spare_bytes
        # A glance at a large storage does not bring all of it in.
        arguments = sum(min(2 * tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in call.read())
        kernel.total_bytes = min(expected.total_bytes, arguments + expected.new_bytes + expected.workspace_bytes)
        if not expected.is_small and (passes := _plan(call, expected, LEAST_SLAB)) is not None:
            kernel.least_bytes = max([LEAST_SLAB, *(grid.nbytes for _, grid in passes)])
            kernel.is_deferrable = is_deferrable(call, TilePlan(expected, LEAST_SLAB, room.make_room).apply_rule(call))
        elif not expected.is_small and call.op.lowering:
            kernel.least_bytes = _LEAST_FOR_A_LOWERING
        kernel.is_repeatable = (
            kernel.least_bytes is not None if call.op.is_repeatable is None else call.op.is_repeatable
        )


def time_kernel(kernel: KernelStats, example: SampleCall, device: torch.device, *, is_tight: bool) -> None:
    """Fill in its time, as it runs under the active budget. Where room `is_tight`, memory comes fresh each time."""
    tiling, pager = engine().tilings[device], engine().pagers[device]
    is_large = kernel.total_bytes > min(tiling.whole_bytes if tiling else sys.maxsize, _LARGEST_WHOLE)
    if example.op.func.namespace != "aten":  # Made-up data could crash it.
        return

    def timed(run: Callable[[], object]) -> float:
        times = []
        for _ in range(2):  # The first builds the kernel.
            if is_tight and kernel.total_bytes >= SMALLEST_BLOCK:
                with engine().lock:
                    pager.tier.release_unused()
            with pager.tier.stopwatch() as seconds:
                run()
            times.append(seconds())
        return min(times)

    with suppress(RuntimeError, IndexError, ValueError, MemoryError):  # The data made no sense to it.
        if kernel.least_bytes is not None and (is_large or "rnn" in example.op.name):
            with engine().exclusively():
                call = call_of(example, with_data=False)
                slab_bytes = min(tiling.slab_bytes if tiling else sys.maxsize, _LARGEST_SLAB)
                pager.make_room(0, spare_bytes=slab_bytes)
                if (passes := _plan(call, forecast(call), slab_bytes)) is not None:
                    _time_passes(kernel, call, passes, timed)
        elif kernel.total_bytes <= 2 * _LARGEST_WHOLE:
            with torch.no_grad():
                kernel.seconds = timed(call_of(example, with_data=True).run)


def measure_costs(device: torch.device) -> Costs:
    """Move one storage down and back a few times, and then pass over it in the smallest slabs."""
    pager = engine().pagers[device]
    link, before = (
        Link(wear_seconds_a_byte=pager.tier.link.wear_seconds_a_byte),
        [(each.timed_bytes, each.seconds) for each in (pager.tier.link.writes, pager.tier.link.reads)],
    )
    tensor = torch.ones(max(MIB, min(64 * MIB, pager.free_bytes() // 3)), dtype=torch.uint8, device=device)
    with engine().exclusively():
        block = pager.use(tensor)
        assert block
        for _ in range(6):
            if not block.is_offloaded:
                pager.evict(block)
            pager.fetch(block, to_write=True)
            tensor[0].item()  # A GPU's transfers are timed once they are over.
    for own, total, (nbytes, spent) in zip(
        (link.writes, link.reads), (pager.tier.link.writes, pager.tier.link.reads), before, strict=True
    ):
        own.record(total.timed_bytes - nbytes, total.seconds - spent)
    with engine().exclusively():
        pager.evict(block)
    with engine().exclusively(), pager.tier.stopwatch() as seconds:
        part, visited = tensor[: 8 * MIB], []
        call = Call(describe(torch.ops.aten.neg_.default), [part], {})
        plan = TilePlan(forecast(call), LEAST_SLAB, pager.make_room)
        plan.add_pass(part.shape, [Operand(part, [0], Access.UPDATE)], lambda _, x: visited.append(x.neg_().shape))
        Executor(engine().pagers, call, device, {block}, LEAST_SLAB).run(plan)
    return Costs(link, seconds() / len(visited), _seconds_per_fresh_byte(pager, tensor.nbytes), *_overheads(pager))


def seconds_of_an_operation() -> float:
    """The engine's own, for one that autograd records, once it has had to evict."""
    pager, weight = engine().pagers[CPU], torch.ones(SMALLEST_BLOCK // 4, device="cpu", requires_grad=True)
    was_all_resident, pager.is_all_resident, times = pager.is_all_resident, False, []
    engine().fast_path.distrust_reading()
    try:
        for _ in range(40):
            with pager.tier.stopwatch() as seconds, torch.enable_grad():
                weight.neg()
            times.append(seconds())
    finally:
        engine().store_all()
        pager.is_all_resident = was_all_resident and not pager.registry.offloaded_bytes()
    return statistics.median(times)


def _overheads(pager: Pager) -> tuple[float, float]:
    """The seconds for an operation on the smallest storage, and for moving that, with the caches cold as in a step."""
    small, large = (torch.ones(n, dtype=torch.uint8, device=pager.tier.device) for n in (SMALLEST_BLOCK, 8 * MIB))
    operations, moves = [], []
    for _ in range(9):
        large.neg_()
        with pager.tier.stopwatch() as seconds:
            small.neg()
        operations.append(seconds())
        large.neg_()
        with engine().exclusively(), pager.tier.stopwatch() as seconds:
            block = pager.use(small)
            assert block
            pager.evict(block)
            pager.fetch(block, to_write=True)
        moves.append(seconds() / 2)
    return statistics.median(operations), statistics.median(moves)


def _seconds_per_fresh_byte(pager: Pager, nbytes: int) -> float:
    with engine().exclusively():
        pager.tier.release_unused()
        with pager.tier.stopwatch() as seconds:
            pager.allocate(nbytes, (), 0)
    return seconds() / nbytes


def _plan(call: Call, expected: Forecast, slab_bytes: int) -> list[tuple[Pass, Grid]] | None:
    """The passes of a tiled run, if there can be one."""
    if can_tile(call, expected):
        with suppress(CannotTile):
            plan = TilePlan(expected, slab_bytes, room.make_room).apply_rule(call)
            return list(zip(plan.passes, plan.grids(), strict=True))
    return None


def _time_passes(
    kernel: KernelStats, call: Call, passes: list[tuple[Pass, Grid]], timed: Callable[[Callable[[], object]], float]
) -> None:
    """From the first slab of each."""
    device, seconds, transfers, read_bytes = cuda.with_index(forecast(call).device), 0.0, 0.0, 0.0
    for each, grid in passes:
        count, box = math.prod(each.sizes) / math.prod(grid.extents), next(iter(grid))
        pieces = [
            None if t is None else _staged(t[slabs.index(tuple(cuts), box)], device) for t, cuts, _ in each.operands
        ]
        seconds += count * timed(functools.partial(each.kernel, box, *pieces))
        for piece, (tensor, _, access) in zip(pieces, each.operands, strict=True):
            if piece is not None:
                transfers += count * Runs(piece.shape, piece.stride(), piece.itemsize).count * _is_large(tensor)
                read_bytes += count * piece.nbytes * (access in _LOADED)
    kernel.seconds, kernel.transfers = seconds, transfers
    kernel.rereads = read_bytes / max(1, sum(tensor.nbytes for tensor in call.tensors))


def call_of(example: SampleCall, *, with_data: bool) -> Call:
    storages: dict[int, UntypedStorage] = {}

    def tensor(placeholder: TensorSpec) -> Tensor:
        geometry, device, identity, nbytes = placeholder
        if with_data:
            return _filled_like(geometry, device)
        if identity not in storages:
            storages[identity] = _phantom(nbytes, geometry.dtype, device)
        return geometry.on(storages[identity])

    arguments = trees.map_only(TensorSpec, tensor, example.arguments)
    if "generator" in arguments:  # The user's own must not move.
        arguments["generator"] = None
    first = [arguments.pop(next(iter(arguments)))] if example.op.takes_all_parameters else []
    return Call(example.op, first, arguments)


def _phantom(nbytes: int, dtype: torch.dtype, device: torch.device) -> UntypedStorage:
    """Addresses with no memory behind them, unless it is small."""
    if nbytes < SMALLEST_BLOCK:
        return _filled(nbytes, dtype, device)
    options = {"flags": mmap.MAP_PRIVATE | linux.MAP_NORESERVE} if sys.platform == "linux" else {}
    addresses = torch.frombuffer(mmap.mmap(-1, nbytes, **options), dtype=torch.uint8).untyped_storage()
    if device.type == "cpu":
        return addresses
    private.point_at(storage := new_storage(0, device), private.address_of(addresses), nbytes)
    vars(storage)["addresses"] = addresses
    return storage


def _filled(nbytes: int, dtype: torch.dtype, device: torch.device) -> UntypedStorage:
    """Zero is always a valid index, and a half is a valid anything else."""
    value = 0.5 if dtype.is_floating_point else 0
    return torch.full([-(-nbytes // dtype.itemsize)], value, dtype=dtype, device=device).untyped_storage()


def _filled_like(geometry: Geometry, device: torch.device) -> Tensor:
    """In a storage of its own, without the long gaps of the original's."""
    runs = Runs(geometry.shape, geometry.strides, geometry.dtype.itemsize)
    storage = _filled(runs.staged_bytes, geometry.dtype, device)
    return geometry._replace(offset=0, strides=runs.staged_strides).on(storage)


def _is_large(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.nbytes >= _LARGEST_SLAB // 32


def _staged(piece: Tensor, device: torch.device) -> Tensor:
    return _filled_like(Geometry.of(piece), device if piece.is_meta else piece.device)
