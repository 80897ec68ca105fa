"""The pieces of a forward pass that are partitioned among processes. Their names stay the same when shapes change."""

import fnmatch
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from outsize.data.errors import some
from outsize.runtime.frameworks import framework_of

# Where a pass starts, and for branches all that lies outside them. It belongs to the first process.
TRUNK = "trunk"


class Units(Protocol):
    """A way to cut a forward pass into units."""

    what: str

    def during_a_pass(self, on_first_branch: Callable[[Any], None]) -> Any:
        """A context manager."""

    def of(self, weights: list[int]) -> str:
        """For the next operation, which reads the weights with those numbers."""

    def rank_of_new(self, unit: str, last_rank: int, size: int) -> int:
        """For one that the measured pass did not have."""


class WeightUses:
    """Units for pipeline stages: one begins with each use of a weight."""

    what = "operations with weights"

    def __init__(self) -> None:
        self._uses, self._unit = Counter[int](), TRUNK

    @contextmanager
    def during_a_pass(self, on_first_branch: Callable[[Any], None]) -> Iterator[None]:
        self._uses, self._unit = Counter(), TRUNK
        yield

    def of(self, weights: list[int]) -> str:
        if weights:
            self._uses[weights[0]] += 1
            self._unit = f"{weights[0]}/{self._uses[weights[0]]}"
        return self._unit

    def rank_of_new(self, unit: str, last_rank: int, size: int) -> int:
        return last_rank


@dataclass(frozen=True)
class Branches:
    """The result of `branches`, for the `parallel` argument of `fit`."""

    which: tuple[str | type, ...]


def branches(*which: str | type) -> Branches:
    """For a wide model: run these modules side by side, in different processes. Every gradient stays exact.

    ```python
    outsize.fit(job, processes=3, parallel=outsize.branches("towers"), epochs=10)
    ```

    Args:
        which: Names as in `named_modules`, or those of Keras layers, with `*` for any text. Or classes. A `ModuleList`
            or a `ModuleDict` stands for its members. Each call of one of these modules is a branch.
    """
    if not which or not all(isinstance(each, str | type) for each in which):
        raise TypeError('`branches` takes the names of modules or their classes, as in branches("towers").')
    return Branches(which)


class BranchCalls:
    """Units for branches: each is one call of a branch."""

    what = "calls of branches"

    def __init__(self, chosen: Branches, model: nn.Module) -> None:
        framework = framework_of(model)
        named = [(framework.layer_name(each) or "", each) for each in framework.hidden_layers(model)] or list(
            model.named_modules()
        )
        self._branches: set[int] = set()
        for wanted in chosen.which:
            found = [
                module
                for name, module in named
                if module is not model
                and (isinstance(module, wanted) if isinstance(wanted, type) else fnmatch.fnmatchcase(str(name), wanted))
            ]
            if not found:
                raise ValueError(f"The model has no module {wanted!r}. It has {some([name for name, _ in named[1:]])}.")
            for module in found:
                self._branches.update(
                    map(id, module.children() if isinstance(module, nn.ModuleList | nn.ModuleDict) else [module])
                )
        self._calls, self._depth = 0, 0

    @contextmanager
    def during_a_pass(self, on_first_branch: Callable[[Any], None]) -> Iterator[None]:
        """The hooks are the global ones, which also see Keras's layers."""
        thread, self._calls, self._depth = threading.get_ident(), 0, 0

        def enter(module: nn.Module, inputs: Any) -> None:
            if id(module) in self._branches and threading.get_ident() == thread:
                if not self._calls:
                    on_first_branch(inputs)
                self._calls, self._depth = self._calls + (not self._depth), self._depth + 1

        def leave(module: nn.Module, inputs: Any, output: Any) -> None:
            self._depth -= id(module) in self._branches and threading.get_ident() == thread

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
            yield

    def of(self, weights: list[int]) -> str:
        return str(self._calls) if self._depth else TRUNK

    def rank_of_new(self, unit: str, last_rank: int, size: int) -> int:
        return int(unit) % size
