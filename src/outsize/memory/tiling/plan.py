"""How to compute one operation in slabs: which region of each tensor a slab needs, and the kernel for it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import Forecast
from outsize.memory.ops.geometry import Geometry, first_byte, may_overlap
from outsize.memory.sizes import MIB
from outsize.memory.tiling import slabs
from outsize.memory.tiling.slabs import Cut, Grid, OperandLayout
from outsize.runtime import private, trees


class CannotTile(Exception):
    """A rule or a lowering declines a call, before any argument has changed. The engine goes on to its next way."""


class Access(Enum):
    """What a kernel does with an operand's piece."""

    READ = "read"
    WRITE = "write"  # The kernel fills the whole piece, and does not read it.
    UPDATE = "update"
    SUM = "sum"  # The first slab that meets a piece fills it, and any later one updates it.


class Operand(NamedTuple):
    """A tensor of a pass, and how its dimensions follow the pass's axes. `None` gives a piece of `None`."""

    tensor: Tensor | None
    cuts: Sequence[Cut]
    access: Access = Access.READ


# It is given a function that adds tensors up over the processes, and this process's results. Both work in place.
Merge = Callable[[Callable[[list[Tensor]], None], list[Tensor]], None]


def by_adding(add_up: Callable[[list[Tensor]], None], results: list[Tensor]) -> None:
    add_up(results)


class Pass(NamedTuple):
    """One loop over slabs, which calls `kernel(box, *pieces)`, where `box` has the slab's range on each axis.

    Attributes:
        sizes: The length of each axis.
        kernel: Reads and writes its pieces in place, whatever their strides.
        scratch: What the kernel allocates, as a multiple of its pieces.
        grains: Each axis is cut only at multiples of this.
        is_copy: All that it does is to copy its first operand to its second.
        tables: The positions of the operands that stay whole in memory, since each slab looks up all over them.
        merge: How processes that each took some slabs combine what they updated or summed, starting from zeros.
            `None` if they cannot.
    """

    sizes: tuple[int, ...]
    operands: tuple[Operand, ...]
    kernel: Callable[..., object]
    scratch: float
    grains: tuple[int, ...]
    is_copy: bool = False
    tables: tuple[int, ...] = ()
    merge: Merge | None = None

    def layouts(self) -> tuple[OperandLayout, ...]:
        return tuple(
            OperandLayout(tuple(tensor.shape), tensor.stride(), tensor.itemsize, tuple(cuts), at in self.tables)
            for at, (tensor, cuts, _) in enumerate(self.operands)
            if tensor is not None
        )

    def grid(self, slab_bytes: int) -> Grid:
        return slabs.choose_grid(self.sizes, self.grains, self.layouts(), self.scratch, slab_bytes)


class TilePlan:
    """The passes of one call, in order, as its rule lays them down.

    What they write is a buffer: a meta tensor, which gets memory only when the plan is executed.

    Attributes:
        results: What the call returns, as buffers and arguments.
        flops: The arithmetic for an element of the result, where it is more than a pass takes anyway.
        accumulators: The ids of the buffers' storages that are only added to.
        make_room: Frees so many bytes for a rule's own trials.
    """

    def __init__(self, expected: Forecast, slab_bytes: int, make_room: Callable[[int], object]) -> None:
        self.expected, self.slab_bytes, self.make_room = expected, slab_bytes, make_room
        self.passes: list[Pass] = []
        self.results: Any = None
        self.flops = 0.0
        self.accumulators: set[int] = set()

    def apply_rule(self, call: Call) -> "TilePlan":
        """Have the rule of a call that `can_tile` add its passes."""
        assert call.op.rule
        self.results = call.op.rule(self, call)
        return self

    def empty_results(self) -> Any:
        """Buffers with the shapes and strides that plain PyTorch gives the results."""
        return trees.map_only(Tensor, self.empty_like, self.expected.results)

    def empty_like(self, meta: Tensor) -> Tensor:
        return Geometry.of(meta).on(torch.UntypedStorage(meta.untyped_storage().nbytes(), device="meta"))

    def empty(self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)

    def add_pass(
        self,
        sizes: Sequence[int],
        operands: Sequence[Operand],
        kernel: Callable[..., object],
        *,
        scratch: float = 1.0,
        grains: Sequence[int] | None = None,
        tables: Sequence[int] = (),
        merge: Merge | None = None,
    ) -> None:
        if 0 not in sizes:
            cut_at = tuple(grains or [1] * len(sizes))
            self.passes.append(
                Pass(tuple(sizes), tuple(operands), kernel, scratch, cut_at, tables=tuple(tables), merge=merge)
            )

    def may_keep(self, table: Tensor) -> bool:
        return 4 * table.untyped_storage().nbytes() <= 3 * self.slab_bytes

    def is_affordable(self, grid: Grid) -> bool:
        return grid.nbytes <= 2 * max(self.slab_bytes, MIB)

    def grids(self) -> list[Grid]:
        return [self.checked(each.grid(self.slab_bytes)) for each in self.passes]

    def checked(self, grid: Grid) -> Grid:
        if grid.nbytes > max(self.slab_bytes, self.expected.total_bytes):
            raise CannotTile  # It cannot be cut far enough to take less than running whole.
        return grid


def can_tile(call: Call, expected: Forecast) -> bool:
    """Whether the operator has a rule, and the arguments are of a kind that rules take."""
    if not call.op.rule or expected.results is None or call.get("pin_memory") or call.unusual:
        return False
    if call.get("layout") not in (None, torch.strided):
        return False
    if any(tensor.is_conj() or tensor.is_neg() or tensor.is_quantized for tensor in call.tensors):
        return False
    return not any(_is_unsafe_target(target, call) for target in call.written())


def _is_unsafe_target(target: Tensor, call: Call) -> bool:
    """Whether one slab's writes could reach what another reads or writes."""
    if any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)):
        return True
    storage = target.untyped_storage()  # Those that are missing all have the address 0.
    others = [each for each in call.tensors if private.address_of(storage) or each.untyped_storage() is storage]
    return any(may_overlap(tensor, target) and not _is_same_view(tensor, target) for tensor in others)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return (first_byte(a), a.dtype, a.shape, a.stride()) == (first_byte(b), b.dtype, b.shape, b.stride())
