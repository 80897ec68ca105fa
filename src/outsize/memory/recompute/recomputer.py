"""Dropping a storage's bytes, and computing them again when they are needed, as in dynamic tensor rematerialization.

The storage itself stays, without memory, so its tensors and autograd notice nothing. A missing value holds its
sources. One that has died is brought back as a missing storage in its turn, so a chain may be of any length.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.offload.pagers import Pagers
from outsize.memory.ops import settings
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.geometry import Geometry, bytes_of, copy_of
from outsize.memory.policy.eviction import RecomputeCost
from outsize.memory.recompute.readers import Readers
from outsize.memory.sizes import SMALLEST_BLOCK
from outsize.memory.tiers import cuda
from outsize.memory.values import Hold, Recipe, Source, Value, missing_value, set_holds, value_of
from outsize.runtime import private, trees

# Arguments that have to be copied may be this share of the result.
COPIED_SHARE = 4
# The engine's own time to run a recipe. On the CPU it is measured with the kernel's.
_SECONDS_TO_LAUNCH_AGAIN = 5e-4


class Runner(Protocol):
    """What recomputing asks of the engine."""

    def replay(self, call: Call, slab_bytes: int | None) -> Any:
        """Run an operation just as it ran before, so that it rounds alike."""

    def copy(self, tensor: Tensor) -> Tensor:
        """A stored copy, within the limit, also of a deferred tensor."""


class Recomputer:
    """Records recipes, and keeps every missing value computable. It is the pagers' `Rematerializer`.

    Attributes:
        steps: The backward passes that have begun.
        stores_all: A budget has asked that nothing be dropped or deferred.
        obstacle: Why no storage may go without its bytes, if that has come up.
    """

    def __init__(self, pagers: Pagers, runner: Runner) -> None:
        self.recomputed_ops = self.steps = 0
        self.stores_all = False
        self.obstacle: str | None = None
        self._pagers, self._runner, self._readers = pagers, runner, Readers()
        self._missing: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
        self._era, self._pauses, self._backward = 0, 0, -1
        self._has_recipes = self._for_autograd = False
        self._sees_all: bool | None = None

    # When bytes may be missing

    def begin(self) -> None:
        """An operation begins."""
        self._sees_all = None
        if (backward := private.backward_pass_id()) > self._backward:
            self._backward, self.steps = backward, self.steps + 1
        if self._missing and not self.sees_all_readers():
            self.compute_all()

    def sees_all_readers(self) -> bool:
        if self._sees_all is None:
            unseen = self._readers.unseen() if private.can_watch_access() else "this torch does not tell of every write"
            self._sees_all, self.obstacle = not unseen, unseen or self.obstacle
        return self._sees_all

    def may_hide(self) -> bool:
        return not (self._pauses or self.stores_all) and self.sees_all_readers()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop and defer nothing, so that every storage lives as long as it does in plain PyTorch."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def has_missing(self) -> bool:
        return bool(self._missing)

    def has_recipes(self) -> bool:
        return self._has_recipes

    def begin_era(self) -> None:
        """Operations are going to take the fast path, which does not tell of writes."""
        self._era, self._has_recipes = self._era + 1, False

    # Recording

    def source_of(self, tensor: Tensor) -> Source:
        """Of a tensor for which `bytes_to_copy` was affordable."""
        storage, geometry = tensor.untyped_storage(), Geometry.of(tensor)
        if self.bytes_to_copy(tensor):
            return Source(geometry, copy=self._copy(storage))
        if not (value := self._current(storage)):
            (value := self.new_value(storage.nbytes(), storage.device)).attach(storage)
        elif value.step < self.steps and not value.is_missing and not private.is_in_backward():
            value.forget_recipe()  # Or a state that is carried from step to step would keep all of their recipes.
        return Source(geometry, value)

    def bytes_to_copy(self, tensor: Tensor) -> int:
        """A recipe needs a copy of a storage whose writes the engine may not see."""
        storage = tensor.untyped_storage()
        return 0 if missing_value(storage) or self._is_tracked(storage) else max(1, storage.nbytes())

    def new_value(self, nbytes: int, device: torch.device) -> Value:
        self._has_recipes = True
        return Value(nbytes, device, self._era, step=self.steps)

    def is_activation(self, call: Call) -> bool:
        if not torch.is_grad_enabled():
            return False
        values = (self._current(tensor.untyped_storage()) for tensor in call.tensors)
        return self.is_differentiated(call) or any(each and each.recipe for each in values)

    def is_differentiated(self, call: Call) -> bool:
        return torch.is_grad_enabled() and (self._for_autograd or any(each.requires_grad for each in call.tensors))

    @contextmanager
    def on_behalf_of(self, call: Call) -> Iterator[None]:
        """The operations in the block compute that call, below autograd."""
        outer, self._for_autograd = self._for_autograd, self.is_differentiated(call)
        try:
            yield
        finally:
            self._for_autograd = outer

    def note_arguments(self, call: Call, result_bytes: int, device: torch.device) -> Recipe | None:
        """The first part of a recipe, before the call runs. `None` if the copies are not worth it."""
        if sum(map(self.bytes_to_copy, call.read())) * COPIED_SHARE > result_bytes:
            return None
        note = self.source_of if call.op.reads_data else self._shape_of
        state = _generator(call.get("generator"), device).get_state() if call.op.is_random else None
        return Recipe(call.op, trees.map_only(Tensor, note, call.named()), 0, None, float, state, settings.current())

    def _shape_of(self, tensor: Tensor) -> Source:
        storage = tensor.untyped_storage()
        return Source(Geometry.of(tensor), copy=private.storage_without_memory(storage.nbytes(), storage.device))

    def record(self, recipe: Recipe, results: Any) -> None:
        sources = [each for each in trees.leaves(recipe.arguments) if isinstance(each, Source)]
        for index, result in enumerate(tensors_in(results)):
            if not may_go_missing(result, recipe.op):
                continue
            if (block := self._pagers.find(result)) and not self._current(storage := result.untyped_storage()):
                value = self.new_value(block.nbytes, block.device)
                value.recipe, value.sources = recipe._replace(result_index=index), sources
                value.attach(storage)

    def _current(self, storage: UntypedStorage) -> Value | None:
        return value if (value := value_of(storage)) and value.era == self._era else None

    def _is_tracked(self, storage: UntypedStorage) -> bool:
        pager = self._pagers.get(storage.device)
        return bool(pager and (block := pager.registry.find(storage)) and block.are_writes_tracked())

    # Dropping

    def cost(self, block: Block, most_seconds: float) -> RecomputeCost | None:
        """That of its missing neighbourhood: what has to be computed before it, and what is computed from it."""
        storage = block.storage()
        value = None if storage is None else self._current(storage)
        if not value or not value.recipe or value.locks or _seconds(value) >= most_seconds:
            return None
        if not block.are_writes_tracked() or not self.may_hide():
            return None
        seconds, offloaded_bytes, seen, stack = 0.0, 0, {value}, [value]
        while stack and seconds < most_seconds:
            seconds += _seconds(current := stack.pop())
            for source in [each for each in dict.fromkeys(current.inputs()) if each not in seen]:
                seen.add(source)
                if source.era != self._era:
                    return None
                if (stored := source.storage()) is None or source.is_missing:
                    if not (source.recipe or source.deferral):
                        return None
                    stack.append(source)
                elif (own := self._pagers[source.device].registry.find(stored)) and own.are_writes_tracked():
                    offloaded_bytes += own.nbytes * own.is_offloaded
                else:
                    return None
        stack = [value]
        while stack and seconds < most_seconds:
            users = [each for each in _users_of(stack.pop()) if each not in seen]
            seconds += sum(map(_seconds, users))
            seen.update(users)
            stack += users
        return RecomputeCost(seconds, offloaded_bytes) if seconds < most_seconds else None

    def drop(self, block: Block, history: Any) -> None:
        """For a block that has a `cost`."""
        storage = block.storage()
        if storage is None or (value := value_of(storage)) is None:
            return
        value.history = history
        self._hold_sources(value)
        self._pagers[block.device].registry.retire(block, address_is_valid=True)
        private.take_memory(storage)

    def stand_for(self, storage: UntypedStorage, value: Value) -> None:
        """A storage without memory gets a deferred value, perhaps in place of one that this is computed from."""
        moved = self._leave(earlier) if (earlier := value_of(storage)) else None
        value.attach(storage)
        self._hold_sources(value)
        del moved  # It had to last until it was held.

    def _hold_sources(self, value: Value) -> None:
        """It is missing from now on."""
        stack = [value]
        while stack:
            current, holds = stack.pop(), []
            for source in dict.fromkeys(current.inputs()):
                if (stored := source.storage()) is None:
                    stored = self._internal_storage(source)
                    stack.append(source)
                holds.append(hold := source.hold() or Hold(stored))
                source.hold = weakref.ref(hold)
                hold.users.add(current)
            storage = current.storage()
            assert storage is not None
            set_holds(storage, holds)
            self._missing[private.storage_id(storage)] = storage

    def _internal_storage(self, value: Value) -> UntypedStorage:
        value.attach(storage := private.missing_storage(value.nbytes, value.device))
        value.is_internal = True
        return storage

    # Computing

    @contextmanager
    def at_hand(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """In the block, these are present, or can be pulled."""
        values = [value for tensor in tensors if (value := value_of(tensor.untyped_storage()))]
        needed = [each for value in values for each in (value.stored_inputs() if value.deferral else [value])]
        with _locked(needed):
            for value in needed:
                self._recompute(value)
            for value in filter(lambda each: each.deferral, values):
                self._require_unchanged(value.stored_inputs())
            yield

    def compute(self, storage: UntypedStorage) -> None:
        """Give a storage its bytes, if they are missing."""
        if not (value := missing_value(storage)):
            return
        if not value.deferral:
            return self._recompute(value)
        whole = value.deferral.geometry.on(storage)
        with self.at_hand([whole]):
            stored = self._runner.copy(whole)
        self._leave(value)  # What was computed from it has to be pulled just as before, to round alike.
        self._fill(storage, stored.untyped_storage(), None)

    def compute_all(self, *, only_deferred: bool = False) -> None:
        """All that the user's tensors need, the oldest first."""
        for reference in self._missing.valuerefs():
            value = None if (storage := reference()) is None else value_of(storage)
            if storage is not None and value and not value.is_internal and (value.deferral or not only_deferred):
                with self.paused():  # Or one would be dropped again to make room for the next.
                    self.compute(storage)

    def expose(self, storage: UntypedStorage) -> None:
        """Code that the engine does not see is going to read it, now or later."""
        self.compute(storage)
        self.prepare_to_write(storage)  # Afterwards a read could not be told from a write.

    def prepare_to_write(self, storage: UntypedStorage) -> None:
        """Its value ends. If missing ones are computed from that, it lives on in a storage of its own."""
        if not (value := value_of(storage)):
            return
        pager = self._pagers[value.device]
        block = pager.registry.find(storage)
        if not value.hold():
            value.detach()
        elif block and self.cost(block, pager.seconds_to_offload(block)):
            self._leave(value)
        else:
            with _locked([value]):
                copy = self._copy(storage)
            value.detach()
            value.attach(copy)
            value.is_internal = True

    def _leave(self, value: Value) -> UntypedStorage:
        """Move a value that can be computed to a missing storage of its own, which lasts while it is held."""
        value.detach()
        storage = self._internal_storage(value)
        self._hold_sources(value)
        return storage

    def _recompute(self, wanted: Value) -> None:
        """Depth first and without recursion, since a chain may be as long as the model."""
        stack, locked = [wanted], dict[Value, list[Value]]()
        try:
            while stack:
                if not (value := stack[-1]).is_missing:
                    stack.pop()
                    continue
                if value not in locked:
                    _count_locks(locked.setdefault(value, value.stored_inputs()), +1)
                if source := next((each for each in locked[value] if each.is_missing), None):
                    stack.append(source)
                else:
                    self._require_unchanged(locked[value])
                    self._run_recipe(value)
                    _count_locks(locked.pop(value), -1)
        finally:
            for inputs in locked.values():
                _count_locks(inputs, -1)

    def _require_unchanged(self, sources: list[Value]) -> None:
        if not all(self._is_tracked(storage) for each in sources if (storage := each.storage()) is not None):
            raise RuntimeError(
                "Native code, or code that switches off torch's dispatch modes, has had a tensor from which another is "
                "to be recomputed, and may have changed it. Call `tensor.data_ptr()` before you hand it over."
            )

    def _run_recipe(self, value: Value) -> None:
        recipe, storage = value.recipe, value.storage()
        assert recipe
        assert storage is not None
        written = [each for each in map(recipe.arguments.get, recipe.op.written) if each]
        # A value that was brought back only for this is overwritten. Any other is copied first.
        spent = [each.value for each in written if each.value and _serves_only(each.value, value)]
        own = {
            each.value or each: each.storage() if each.value in spent else self._copy(each.storage())
            for each in written
        }

        def tensor(source: Source) -> Tensor:
            key = source.value or source
            return source.geometry.on(own[key] if key in own else source.storage())

        arguments, state = trees.map_only(Source, tensor, recipe.arguments), recipe.random_state
        if state is not None and "generator" in recipe.op.positions:
            arguments["generator"] = None
            if value.device.type == "cpu":  # A loader's threads draw from its default generator meanwhile.
                arguments["generator"], state = torch.Generator().set_state(state), None
        rewound = nullcontext() if state is None else _rewound(_generator(None, value.device), state)
        with rewound, settings.restored(recipe.settings):
            results = self._runner.replay(Call(recipe.op, (), arguments), recipe.slab_bytes)
        self.recomputed_ops += 1
        for each in spent:
            each.detach()
        self._fill(storage, tensors_in(results)[recipe.result_index].untyped_storage(), value.history)

    def _copy(self, storage: UntypedStorage) -> UntypedStorage:
        if storage.nbytes() < SMALLEST_BLOCK:
            return copy_of(storage)
        return self._runner.copy(bytes_of(storage)).untyped_storage()

    def _fill(self, storage: UntypedStorage, filled: UntypedStorage, history: Any) -> None:
        self._pagers[storage.device].hand_over(filled, storage, history)
        self._missing.pop(private.storage_id(storage), None)
        set_holds(storage, None)


def may_go_missing(result: Tensor, op: Operator) -> bool:
    """Torch reads lengths and split points past every mode, as in `tensor_split`. Pooling's indices are neither."""
    return result.dtype != torch.int64 or op.rule_packed is not None


def _users_of(value: Value) -> list[Value]:
    return [each for each in hold.users if each.is_missing] if (hold := value.hold()) else []


def _serves_only(value: Value, user: Value) -> bool:
    return value.is_internal and value.locks == 1 and _users_of(value) == [user]


def _seconds(value: Value) -> float:
    if not value.recipe:
        return value.deferral.seconds
    return value.recipe.seconds() + _SECONDS_TO_LAUNCH_AGAIN * (value.device.type != "cpu")


def _count_locks(values: list[Value], change: int) -> None:
    for value in values:
        value.locks += change


@contextmanager
def _locked(values: list[Value]) -> Iterator[None]:
    _count_locks(values, +1)
    try:
        yield
    finally:
        _count_locks(values, -1)


def _generator(given: torch.Generator | None, device: torch.device) -> torch.Generator:
    if given or device.type == "cpu":
        return given or torch.default_generator
    return cuda.default_generator(device)


@contextmanager
def _rewound(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
