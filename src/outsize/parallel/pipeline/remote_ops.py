"""Running one program on several processes, each operation on only one of them.

Every process runs the model's own Python and autograd, on placeholders: tensors that have a shape and no memory. One
process runs an operation's kernel and keeps the values beside the placeholder's storage. An operation that needs values
from elsewhere has them sent. All processes see the same operations, so all know who has what without asking.

Skip connections, tied weights, branches on values and new shapes therefore need no code of their own.
"""

import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import room
from outsize.memory.operators import describe
from outsize.memory.ops.calls import Call
from outsize.memory.ops.geometry import Geometry, bytes_of
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.ownership import placeholder
from outsize.parallel.pipeline import result_specs
from outsize.runtime import private, trees

_ADD = torch.ops.aten.add.Tensor
_MOST_OUTLINES = 100_000
# Of its arguments' size, what an operation takes for its results and its workspace.
_USUAL_COPIES = 2


@dataclass(eq=False)
class Location:
    """Which ranks have the values of a placeholder's storage.

    Attributes:
        values: In a holder, a tensor on a storage that is laid out as the placeholder's.
        weight: Its number among the model's weights and buffers, if it is one.
        terms: If it is a sum that has not been taken yet, the ghost of what each process adds.
    """

    holders: set[int]
    values: Tensor | None
    weight: int | None = None
    terms: dict[int, Tensor] = field(default_factory=dict)


def location(tensor: Tensor) -> Location | None:
    """`None` for a tensor that every process has, such as the batch."""
    return getattr(tensor.untyped_storage(), "whereabouts", None) if private.has_plain_storage(tensor) else None


class RemoteOps(private.Mode):
    """The mode that runs each operation in one process, and gives all of them placeholders for its results.

    Args:
        route: Gives the process for an operation on placeholders that are in those places.
        is_concurrent: The processes compute at the same time, so none is to wait for another sooner than it must:
            copies are kept for the backward pass, and gradients from several are added only when the sum is needed.
    """

    def __init__(self, group: Communicator, route: Callable[[list[Location]], int], *, is_concurrent: bool) -> None:
        super().__init__()
        self._group, self._route, self._is_concurrent = group, route, is_concurrent
        self.placeholders, self._numbers = weakref.WeakValueDictionary[int, UntypedStorage](), itertools.count()
        self._outlines: dict[Hashable, Any] = {}
        self._borrowed: list[tuple[Location, int]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, private.HigherOrderOperator) or any(map(private.has_own_dispatch, types)):
            raise TypeError(
                f"A model that is split cannot run {func} or use tensor subclasses. Use `processes` in place of it."
            )
        call = Call(describe(func), args, kwargs or {})
        places = list(filter(None, map(location, call.tensors)))
        if call.op.is_view:
            with private.without_modes() if places else nullcontext():
                return call.run()
        if call.op.is_composite:
            with self:
                return private.run_composite(func, args, call.kwargs)
        if not places and (call.op.written or call.unusual or _is_small(call)):
            with _drawing(call):
                return call.run()
        if not all(map(location, call.written())):
            return self._run_everywhere(call)
        if self._is_concurrent and func is _ADD and (total := self._deferred_sum(call, places)) is not None:
            return total
        return self._run_on(self._route(places), call)

    # For use outside the mode

    def make_placeholder(self, blank: Tensor, place: Location) -> Tensor:
        self.placeholders[next(self._numbers)] = storage = blank.untyped_storage()
        vars(storage)["whereabouts"] = place
        return blank

    def everywhere(self, tensor: Tensor) -> Tensor:
        """With its values, in every process."""
        for rank in range(self._group.size):
            self._fetch(tensor, rank)
        return _real(tensor)

    def at(self, tensor: Tensor, rank: int) -> Tensor | None:
        """With its values, in that process."""
        self._fetch(tensor, rank)
        return _real(tensor) if rank == self._group.rank else None

    # Operations

    def _run_on(self, rank: int, call: Call) -> Any:
        is_here, written, results = rank == self._group.rank, call.written(), None
        if not self._is_concurrent:
            self._drop_copies(rank, call)
            if is_here:
                room.release_before_a_peak(_USUAL_COPIES * sum(each.nbytes for each in call.tensors))
        arguments = {
            id(each): self._argument(each, rank, is_written=any(each is w for w in written)) for each in call.tensors
        }
        if call.op.name.startswith("resize") or any(not each.numel() for each in written if "out" in call.op.written):
            raise TypeError(f"A model that is split cannot resize a tensor, as {call.op.func} does. Make a new one.")
        with _drawing(call):
            if is_here:
                args, kwargs = trees.map_only(
                    Tensor, lambda each: arguments.get(id(each), each), (call.args, call.kwargs)
                )
                results = call.op.func(*args, **kwargs)
        for place in filter(None, map(location, written)):
            place.holders, place.values = {rank}, place.values if is_here else None
        key = (call.signature, torch.is_grad_enabled(), result_specs.scales_of(call))
        if (outline := self._outlines.get(key)) is None:
            own = (
                result_specs.outline_of(results, [arguments[id(each)] for each in call.tensors], call)
                if is_here
                else None
            )
            outline = self._group.announce(own, rank)
            if result_specs.is_fixed(call):
                self._outlines = self._outlines if len(self._outlines) < _MOST_OUTLINES else {}
                self._outlines[key] = outline
        return result_specs.filled(
            outline, results, call, lambda blank, values: self.make_placeholder(blank, Location({rank}, values))
        )

    def _run_everywhere(self, call: Call) -> Any:
        """It writes to a tensor that every process has."""
        reals = {id(each): self.everywhere(each) for each in call.tensors}
        originals = {id(reals[id(each)]): each for each in call.tensors}
        args, kwargs = trees.map_only(Tensor, lambda each: reals.get(id(each), each), (call.args, call.kwargs))
        with _drawing(call):
            return trees.map_only(Tensor, lambda each: originals.get(id(each), each), call.op.func(*args, **kwargs))

    def _deferred_sum(self, call: Call, places: list[Location]) -> Tensor | None:
        if len(places) != 2 or call["alpha"] != 1 or torch.is_grad_enabled() or not private.is_in_backward():
            return None
        first, second = call.tensors
        if Geometry.of(first) != Geometry.of(second) or any(
            each.nbytes != each.untyped_storage().nbytes() for each in call.tensors
        ):
            return None
        if any(each.terms and Geometry.of(next(iter(each.terms.values()))) != Geometry.of(first) for each in places):
            return None
        terms, more = (
            dict(place.terms) or {min(place.holders): each} for each, place in zip(call.tensors, places, strict=True)
        )
        for rank, term in more.items():
            terms[rank] = self._run_on(rank, Call(call.op, (terms[rank], term), {})) if rank in terms else term
        if len(terms) == 1:
            return terms.popitem()[1]
        return self.make_placeholder(
            placeholder(Geometry.of(first), first.nbytes, first.device), Location(set(), None, terms=terms)
        )

    # Sending values

    def _drop_copies(self, rank: int, call: Call) -> None:
        """Those that the last operation has borrowed and this one does not need. Backward fetches them anew."""
        places = [place for place in map(location, call.tensors) if place and place.weight is None]
        borrowed, self._borrowed = self._borrowed, [(place, rank) for place in places if rank not in place.holders]
        for place, holder in borrowed:
            if holder == rank and place in places:
                self._borrowed.append((place, holder))
            elif len(place.holders) > 1:
                place.holders.discard(holder)
                place.values = place.values if self._group.rank in place.holders else None

    def _argument(self, tensor: Tensor, rank: int, *, is_written: bool) -> Any:
        place = location(tensor)
        is_glimpse = 0 < 2 * tensor.nbytes <= tensor.untyped_storage().nbytes() >= SMALLEST_BLOCK
        if not place or rank in place.holders or is_written or place.terms or not is_glimpse:
            return self.at(tensor, rank)
        source, own = min(place.holders), None
        if self._group.rank in (source, rank):
            own = (
                _real(tensor)
                if self._group.rank == source
                else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            )
            self._group.send_recv(own, source, rank)
        return own

    def _fetch(self, tensor: Tensor, rank: int) -> None:
        if (place := location(tensor)) is None or rank in place.holders:
            return
        if place.terms:
            (total, *others), place.terms = place.terms.values(), {}
            for term in others:
                total = self._run_on(rank, Call(describe(_ADD), (total, term), {}))
            found = location(total)
            assert found
            place.holders, place.values = found.holders, found.values
            return
        source = min(place.holders)
        if self._group.rank == rank:
            place.values = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device=tensor.device)
        if self._group.rank in (source, rank):
            assert place.values is not None
            self._group.send_recv(bytes_of(place.values.untyped_storage()), source, rank)
        place.holders.add(rank)


def _real(tensor: Tensor) -> Tensor:
    if (place := location(tensor)) is None:
        return tensor
    assert place.values is not None
    with private.without_modes():  # The engine need not hear of a view.
        real = Geometry.of(tensor).on(place.values.untyped_storage())
    return real.conj() if tensor.is_conj() else real


def _is_small(call: Call) -> bool:
    """Then each process may as well run it."""
    made = size if isinstance(size := call.get("size"), list | tuple) else ()
    return all(each.nbytes < SMALLEST_BLOCK for each in call.tensors) and 4 * math.prod(made) < SMALLEST_BLOCK


@contextmanager
def _drawing(call: Call) -> Iterator[None]:
    """The generator moves on alike whether or not this process draws, so the numbers do not depend on the split."""
    if not call.op.is_random or call.get("dropout_p") == 0:
        yield
        return
    device = torch.device(call.get("device") or (call.tensors[0].device if call.tensors else "cpu"))
    is_cuda = device.type == "cuda"
    usual = torch.cuda.default_generators[torch.cuda.current_device()] if is_cuda else torch.default_generator
    generator = call.get("generator") or usual
    with private.without_modes():
        state = generator.get_state().numpy().tobytes()
    yield
    generator.manual_seed(int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little"))
