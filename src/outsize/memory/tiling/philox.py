"""Random fills and dropout on a GPU, in slabs, with the numbers that they would draw whole.

A kernel's threads stride over the tensor together, and each draws from a Philox stream of its own. So a slab that
begins at a whole number of strides draws the right numbers, if the generator is first set to that point's offset.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call, tensors_in
from outsize.memory.ops.geometry import is_dense
from outsize.memory.sizes import GIB
from outsize.memory.tiers import cuda
from outsize.memory.tiling.plan import Access, CannotTile, Operand, TilePlan
from outsize.memory.tiling.slabs import Batches, Box, Window

# A fill of more bytes is launched in halves.
MOST_INDEXED = 2**31 - 1
# The offsets that one draw of a thread takes, and the most elements that it loads at once.
_DRAW, _WIDEST_VECTOR = 4, 8


class _Rates(NamedTuple):
    """The offsets for one period of elements. Dropout on pairs uses more than it takes from the generator."""

    taken: int
    used: int


_rates: dict[Hashable, _Rates | None] = {}


def draw(plan: TilePlan, call: Call) -> Any:
    metas, written = tensors_in(plan.expected.results), call.written()
    like, reads = metas[0], [each for each in call.read() if not any(each is target for target in written)]
    count, device = like.numel(), plan.expected.device
    period = cuda.resident_threads(device) * max(_DRAW, 16 // max(like.itemsize, 2))
    if count < 2 * period or len(written) > 1 or like.is_complex() or not _are_in_one_order([*call.read(), *metas]):
        raise CannotTile
    if any(each.storage_offset() * each.itemsize % 16 for each in reads):  # Dropout would take a narrower vector.
        raise CannotTile
    generator = call.get("generator") or cuda.default_generator(device)
    plain = tuple(each for each in call.named().values() if not isinstance(each, Tensor | list | torch.Generator))
    if (key := (call.op, device, like.dtype, count % _WIDEST_VECTOR, plain)) not in _rates:
        plan.make_room(16 * period * like.itemsize)
        _rates[key] = _find_rates(call, generator, period, count % _WIDEST_VECTOR)
    if not (rates := _rates[key]):
        raise CannotTile

    def taken_by(length: int) -> int:
        return -(-length * rates.taken // (period * _DRAW)) * _DRAW

    is_dropout = call.op.name == "native_dropout"
    launches = [range(count)] if is_dropout else list(_launches(range(count), like.itemsize))
    offsets = [generator.get_offset() + taken_by(count) * (len(launches) > 1)]
    for launch in launches:
        offsets.append(offsets[-1] + taken_by(len(launch)))

    def kernel_from(first: int) -> Callable[..., None]:
        def kernel(box: Box, *pieces: Tensor) -> None:
            outs = pieces[len(reads) :]
            given, length = [*outs[: len(written)], *pieces[: len(reads)]], len(outs[0])
            # The whole length decides how wide dropout's vectors are, and so which number an element gets.
            if extra := (count - length) % _WIDEST_VECTOR * is_dropout:
                given = [torch.cat([each, each[:extra]]) for each in given]
            generator.set_offset(first + box[0].start * rates.used)
            for out, drawn in zip(outs, call.run_flat(given, length), strict=True):
                out.copy_(drawn[:length])
            generator.set_offset(offsets[-1])

        return kernel

    results = call["self"] if written else plan.empty_results()
    accesses = [(each, Access.READ) for each in reads] + [(each, Access.WRITE) for each in tensors_in(results)]
    for launch, first in zip(launches, offsets, strict=False):
        cuts = [Window(0, Batches(len(launch), period))]
        operands = [Operand(t.as_strided([count], [1])[launch.start : launch.stop], cuts, how) for t, how in accesses]
        # No slab may be so large that it is halved in its turn.
        plan.add_pass([len(launch) // period], operands, kernel_from(first), scratch=max(2, plan.slab_bytes / GIB))
    return results


def _are_in_one_order(tensors: Sequence[Tensor]) -> bool:
    """Kernels go in the order of memory, but for dropout on an odd number of elements."""
    first = tensors[0]
    if all(each.shape == first.shape and each.is_contiguous() for each in tensors):
        return True
    is_alike = all((each.shape, each.stride()) == (first.shape, first.stride()) for each in tensors)
    return is_alike and is_dense(first) and 0 not in first.stride() and not first.numel() % 2


def _launches(elements: range, itemsize: int) -> Iterator[range]:
    if (len(elements) - 1) * itemsize < MOST_INDEXED:
        yield elements
    else:
        yield from _launches(elements[: len(elements) // 2], itemsize)
        yield from _launches(elements[len(elements) // 2 :], itemsize)


def _find_rates(call: Call, generator: Any, period: int, remainder: int) -> _Rates | None:
    """By trying the kernel itself. `None` if it draws in another way, as with a probability for each element."""
    start = generator.get_offset()

    def drawn(length: int, offset: int) -> tuple[Tensor, int]:
        generator.set_offset(offset)
        pieces = [each.new_full([length], 0.5 if each.is_floating_point() else 1) for each in call.read()]
        return call.run_flat(pieces, length)[0], generator.get_offset() - offset

    try:
        whole, in_all = drawn(2 * period + remainder, start)
        head, taken = drawn(period + remainder, start)[0][:period], drawn(period, start)[1]
        for used in (taken, 2 * taken):
            tail, in_tail = drawn(period + remainder, start + used)
            if taken + in_tail == in_all and whole[:period].equal(head) and whole[period:].equal(tail):
                return _Rates(taken, used)
        return None
    finally:
        generator.set_offset(start)
