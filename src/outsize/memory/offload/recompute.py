"""Dropping a result that only autograd can reach, and computing it again when backward asks for it.

User code must never see a missing tensor. So when room runs short, the tensors that the graph keeps
for backward are put behind handles. A storage with no tensor on it but those of its handles is out of
everyone else's reach, and asking a handle is the one way back to it.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.ops.calls import Call, Operator, tensors_in
from outsize.memory.ops.geometry import Geometry, copy_of
from outsize.memory.policy.eviction import RecomputeCost
from outsize.runtime import private, trees

_LONGEST_CHAIN = 4
_VISITED = "outsize.visited"


@dataclass(frozen=True)
class Recipe:
    """The call that gave a storage its present contents. Each tensor among its arguments is a `RecipeInput`."""

    op: Operator
    arguments: dict[str, Any]
    recipe_inputs: list["RecipeInput"]
    result_index: int
    slab_bytes: int | None
    seconds: Callable[[], float]
    depth: int


@dataclass(frozen=True, eq=False)
class RecipeInput:
    """An argument as it was then: a copy if it is small, else where it was and how it had been made."""

    geometry: Geometry
    copy: UntypedStorage | None = None
    block: Block | None = None
    writes: int = 0
    recipe: Recipe | None = None


class SavedTensor:
    """Autograd's hold on one tensor. Hooks switch off its check for in-place changes, so that is done here."""

    def __init__(self, tensor: Tensor, node_name: str) -> None:
        self.node_name = node_name
        self.geometry = Geometry.of(tensor)
        self.hold(private.alias_sharing_version(tensor))

    def hold(self, tensor: Tensor) -> None:
        self.content: Tensor | Dropped = tensor
        self.version = private.version(tensor)

    def is_unchanged(self) -> bool:
        return isinstance(self.content, Tensor) and private.version(self.content) == self.version

    def unpack(self) -> Tensor:
        if isinstance(self.content, Dropped):
            self.content.restore()
        assert isinstance(self.content, Tensor)
        if not self.is_unchanged():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self.content.type()} {list(self.content.shape)}], which {self.node_name} saved, is at version "
                f"{private.version(self.content)}; expected version {self.version} instead."
            )
        return self.content


@dataclass(eq=False)
class Dropped:
    """A storage that is gone, with the handles that wait for it and those that keep its sources alive."""

    recipe: Recipe
    sources: dict[RecipeInput, SavedTensor]
    handles: "weakref.WeakSet[SavedTensor]"
    recomputer: "Recomputer"

    def restore(self) -> None:
        self.recomputer.restore(self)


class Recomputer:
    """Records recipes, and is the pagers' `Rematerializer`.

    Attributes:
        roots: Tensors from which the autograd graph can be reached.
    """

    def __init__(
        self,
        find: Callable[[Tensor], Block | None],
        replay: Callable[[Call, int | None], Any],
        exclusively: Callable[[], Any],
    ) -> None:
        self.roots: list[Tensor] = []
        self.recomputed_ops = 0
        self._may_drop = True
        self._find, self._replay, self._exclusively = find, replay, exclusively

    # Recording

    def note_recipe_inputs(self, call: Call, result_bytes: int) -> dict[str, Any] | None:
        """The arguments as they are before the call runs, or `None` if copying the small ones is not worth it."""
        small = [tensor for tensor in call.tensors if not self._find(tensor)]
        if sum(tensor.untyped_storage().nbytes() for tensor in small) * 4 > result_bytes:
            return None

        def note(tensor: Tensor) -> RecipeInput:
            block = self._find(tensor)
            if not block:
                return RecipeInput(Geometry.of(tensor), copy=copy_of(tensor.untyped_storage()))
            trusted = block.recipe and block.recipe.depth < _LONGEST_CHAIN and _saw_every_write(block, tensor)
            recipe = block.recipe if trusted else None
            return RecipeInput(Geometry.of(tensor), block=block, writes=block.writes, recipe=recipe)

        arguments: dict[str, Any] = trees.map_only(Tensor, note, call.named())
        return arguments

    def record(
        self, op: Operator, arguments: dict[str, Any], results: Any, slab: int | None, seconds: Callable[[], float]
    ) -> None:
        recipe_inputs: list[RecipeInput] = []
        trees.map_only(RecipeInput, recipe_inputs.append, arguments)
        depth = 1 + max((item.recipe.depth for item in recipe_inputs if item.recipe), default=0)
        for index, result in enumerate(tensors_in(results)):
            if block := self._find(result):
                block.recipe = Recipe(op, arguments, recipe_inputs, index, slab, seconds, depth)

    # Dropping

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop nothing, so that every storage lives as long as it does in plain PyTorch."""
        before, self._may_drop = self._may_drop, False
        try:
            yield
        finally:
            self._may_drop = before

    def find_droppable(self) -> None:
        """Put handles on the part of the graph that has grown since room last ran short."""
        nodes = [private.producer(tensor) for tensor in self.roots]
        while nodes:
            node = nodes.pop()
            if node is None or _VISITED in node.metadata:  # type: ignore[operator]
                continue
            node.metadata[_VISITED] = True  # type: ignore[index]
            nodes += [earlier for earlier, _ in node.next_functions]
            for slot, tensor in private.saved_slots(node):
                if _is_ordinary_activation(tensor) and (block := self._find(tensor)):
                    _put_handle(slot, SavedTensor(tensor, node.name()), block)

    def cost(self, block: Block) -> RecomputeCost | None:
        if not self._may_drop or not block.recipe or block.dependents or not _only_autograd_reaches(block):
            return None
        return _trace_to_sources(block.recipe, {})

    def drop(self, block: Block) -> None:
        dropped = Dropped(block.recipe, {}, weakref.WeakSet(block.holders), self)
        _trace_to_sources(block.recipe, dropped.sources)
        for recipe_input in dropped.sources:
            assert recipe_input.block
            recipe_input.block.dependents.add(dropped)
        for handle in list(block.holders):
            handle.content = dropped

    # Computing again

    def restore(self, dropped: Dropped) -> None:
        with self._exclusively():
            if not dropped.sources and not dropped.handles:  # Another thread came first.
                return
            result = self._recompute(dropped.recipe, dropped.sources)
            block = self._find(result)
            for handle in list(dropped.handles):
                handle.hold(handle.geometry.on(result.untyped_storage()))
                if block:
                    block.holders.add(handle)
            for recipe_input in dropped.sources:
                assert recipe_input.block
                recipe_input.block.dependents.discard(dropped)
            dropped.sources.clear()
            dropped.handles.clear()

    def _recompute(self, recipe: Recipe, sources: dict[RecipeInput, SavedTensor]) -> Tensor:
        def prepare(recipe_input: RecipeInput) -> Tensor:
            if recipe_input.copy is not None:
                return recipe_input.geometry.on(copy_of(recipe_input.copy))  # Batch norm writes to its arguments.
            if recipe_input in sources:
                return recipe_input.geometry.on(sources[recipe_input].unpack().untyped_storage())
            assert recipe_input.recipe
            return recipe_input.geometry.on(self._recompute(recipe_input.recipe, sources).untyped_storage())

        call = Call(recipe.op, (), trees.map_only(RecipeInput, prepare, recipe.arguments))
        results = self._replay(call, recipe.slab_bytes)
        self.recomputed_ops += 1
        return tensors_in(results)[recipe.result_index]


def _put_handle(slot: Any, handle: SavedTensor, block: Block) -> None:
    slot.register_hooks(lambda _: handle, SavedTensor.unpack)
    block.holders.add(handle)


def _is_ordinary_activation(tensor: Tensor) -> bool:
    is_parameter = tensor.requires_grad and tensor.is_leaf
    return private.is_ordinary(tensor) and not (is_parameter or tensor.is_conj() or tensor.is_neg())


def _only_autograd_reaches(block: Block) -> bool:
    storage, handles = block.storage(), list(block.holders)
    if storage is None or not handles or private.tensors_on(storage) != len(handles):
        return False
    return all(handle.is_unchanged() and _saw_every_write(block, handle.unpack()) for handle in handles)


def _saw_every_write(block: Block, tensor: Tensor) -> bool:
    # A write by a thread outside the budget leaves the version ahead of the count.
    return block.are_writes_tracked() and private.version(tensor) <= block.writes


def _trace_to_sources(recipe: Recipe, sources: dict[RecipeInput, SavedTensor]) -> RecomputeCost | None:
    """Follow a recipe back to storages that autograd holds unchanged, and put those in `sources`."""
    seconds, source_bytes = recipe.seconds(), 0
    for recipe_input in recipe.recipe_inputs:
        block = recipe_input.block
        if block is None:
            continue
        if block.writes == recipe_input.writes and _only_autograd_reaches(block):
            sources[recipe_input] = next(iter(block.holders))
            source_bytes += block.nbytes
        elif recipe_input.recipe and (earlier := _trace_to_sources(recipe_input.recipe, sources)):
            seconds, source_bytes = seconds + earlier.seconds, source_bytes + earlier.source_bytes
        else:
            return None
    return RecomputeCost(seconds, source_bytes)
