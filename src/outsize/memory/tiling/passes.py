"""The passes that most rules are made of: elementwise over tensors that broadcast, and sums of that kind."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outsize.memory.ops.calls import from_schema
from outsize.memory.tiling.plan import Access, Merge, Operand, TilePlan, by_adding
from outsize.runtime import private
from outsize.runtime.private import OpOverload

# An accumulator up to this many elements is kept in fp64. A larger one sums few slabs, and would be costly.
_WIDE_ACCUMULATOR = 2**18


def elementwise(
    plan: TilePlan,
    kernel: Callable[..., object],
    reads: Sequence[Tensor | None] = (),
    writes: Sequence[Tensor | None] = (),
    updates: Sequence[Tensor | None] = (),
    *,
    whole_dims: Sequence[int] = (),
    scratch: float = 1.0,
    merge: Merge | None = None,
) -> None:
    """Call `kernel(*reads, *writes, *updates)` on matching pieces. `whole_dims` are never cut.

    An update that is broadcast along a dimension meets every slab along it, which makes it an accumulator.
    """
    tensors = [tensor for tensor in (*reads, *writes, *updates) if tensor is not None]
    rank = max(tensor.dim() for tensor in tensors)
    whole = {dim % rank for dim in whole_dims} if rank else set()
    sizes = [1] * rank
    for tensor in tensors:
        for axis, size in enumerate(tensor.shape, rank - tensor.dim()):
            if size != 1 and axis not in whole:
                sizes[axis] = size

    def operand(tensor: Tensor | None, access: Access) -> Operand:
        shape = () if tensor is None else tensor.shape
        cuts = [None if size == 1 or axis in whole else axis for axis, size in enumerate(shape, rank - len(shape))]
        return Operand(tensor, cuts, access)

    groups = {Access.READ: reads, Access.WRITE: writes, Access.UPDATE: updates}
    operands = [operand(tensor, access) for access, group in groups.items() for tensor in group]
    updated = {private.storage_id(each.untyped_storage()) for each in updates if each is not None}
    merge = merge or (by_adding if updated and updated <= plan.accumulators else None)
    plan.add_pass(sizes, operands, lambda _, *pieces: kernel(*pieces), scratch=scratch, merge=merge)


def copy(plan: TilePlan, target: Tensor, source: Tensor) -> Tensor:
    elementwise(plan, lambda piece, out: out.copy_(piece), [source], [target], scratch=0)
    if target.numel() and source.dtype == target.dtype:
        plan.passes[-1] = plan.passes[-1]._replace(is_copy=True)
    return target


def fill(plan: TilePlan, target: Tensor, value: complex | Tensor) -> Tensor:
    elementwise(plan, lambda out: out.fill_(value), writes=[target], scratch=0)
    return target


def accumulator(plan: TilePlan, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros to sum slabs of that type in, without the error growing with their number."""
    if dtype.is_floating_point or dtype.is_complex:
        is_small = torch.Size(shape).numel() <= _WIDE_ACCUMULATOR
        dtype = torch.promote_types(dtype, torch.float64 if is_small else torch.float32)
    plan.accumulators.add(private.storage_id((total := plan.empty(shape, dtype)).untyped_storage()))
    return fill(plan, total, 0)


def add_sum(total: Tensor | None, piece: Tensor) -> None:
    """Add a piece to an accumulator, summed over the dimensions along which that is broadcast."""
    if total is not None:
        total += piece.sum_to_size(total.shape)


def widen(piece: Tensor) -> Tensor:
    """Half precision is computed in fp32, as torch's own kernels do."""
    return piece.float() if piece.is_floating_point() and piece.itemsize < 4 else piece


def kept_shape(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(shape)]


def moments(plan: TilePlan, tensor: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean over `dims` and the sum of squared deviations from it, merged by Chan's pairwise formula."""
    shape = kept_shape(tensor.shape, dims)
    count, mean, squares = (accumulator(plan, shape, tensor.dtype) for _ in range(3))

    def merge(piece: Tensor, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        piece, added = widen(piece), piece.numel() // mean.numel()
        rough_mean = piece.sum_to_size(mean.shape) / added
        centred = piece - rough_mean
        remainder = centred.sum_to_size(mean.shape).to(mean.dtype) / added  # What rounding left in the mean.
        shift = rough_mean - mean + remainder
        share = added / (count + added)
        squares += centred.square_().sum_to_size(mean.shape) - added * remainder**2 + shift**2 * count * share
        mean += shift * share
        count += added

    def merge_on_a_gpu(piece: Tensor, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        """Welford's kernel reads the piece once, which a CPU's does slowly."""
        added = piece.numel() // mean.numel()
        variance, own_mean = torch.var_mean(widen(piece), list(dims), correction=0, keepdim=True)
        shift, share = own_mean - mean, added / (count + added)
        squares.add_(variance, alpha=added).addcmul_(shift * shift, count * share)
        mean.addcmul_(shift, share)
        count += added

    if plan.expected.device.type == "cpu" or not dims:
        elementwise(plan, merge, [tensor], updates=[count, mean, squares], scratch=3, merge=_merge_moments)
    else:
        elementwise(
            plan,
            merge_on_a_gpu,
            [tensor],
            updates=[count, mean, squares],
            scratch=tensor.itemsize < 4,
            merge=_merge_moments,
        )
    return mean, squares


def _merge_moments(add_up: Callable[[list[Tensor]], None], own: list[Tensor]) -> None:
    count, mean, squares = own
    add_up([whole_count := count.clone(), total := mean * count])
    squares += count * (mean - total.div_(whole_count)) ** 2
    add_up([squares])
    count.copy_(whole_count)
    mean.copy_(total)


@functools.cache
def out_overload(func: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes straight into a given tensor, and the name of that argument."""
    found = out_overload_with_all(func)
    return (found[0], found[1][0]) if found and len(found[1]) == 1 else None


@functools.cache
def out_overload_with_all(func: OpOverload) -> tuple[OpOverload, tuple[str, ...]] | None:
    """The same for any number of results."""
    if func.namespace != "aten":
        return None

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in private.schema(overload).arguments if not each.is_out]

    packet = getattr(torch.ops.aten, from_schema(func).name.removesuffix("_"), func.overloadpacket)
    for overload in (getattr(packet, name) for name in packet.overloads()):
        outs = [each.name for each in private.schema(overload).arguments if each.is_out]
        if outs and inputs(overload) == inputs(func) and private.has_own_cpu_kernel(overload):
            return overload, tuple(outs)
    return None
