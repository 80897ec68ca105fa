"""One training step as sizes and an order. There is no torch in this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum


class Purpose(StrEnum):
    """What a storage holds."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"


@dataclass(eq=False)
class Storage:
    """One storage of a trace."""

    nbytes: int
    purpose: Purpose


@dataclass(eq=False)
class KernelStats:
    """What equal calls have in common.

    Attributes:
        total_bytes: Its arguments, results and workspace.
        least_bytes: What it takes when it is cut as far as it goes. `None` if it cannot be tiled.
        transfers: How many runs of bytes a tiled run moves, if all its tensors are evicted.
        rereads: How many times a tiled run goes over its arguments.
    """

    name: str
    workspace_bytes: int = 0
    spare_bytes: int = 0
    total_bytes: int = 0
    least_bytes: int | None = None
    transfers: float = 0.0
    rereads: float = 1.0
    seconds: float = 0.0
    is_repeatable: bool = False
    is_deferrable: bool = False


@dataclass
class Operation:
    """One operation of a trace.

    `frees` are the storages that die before the next operation.
    """

    kernel: KernelStats
    reads: list[Storage]
    writes: list[Storage]
    makes: list[Storage]
    is_backward: bool
    frees: list[Storage] = field(default_factory=list)


@dataclass
class StepTrace:
    """A step that can be repeated.

    Attributes:
        lasting: The storages that exist before and after it.
        python_seconds: The time between operations.
    """

    lasting: list[Storage]
    operations: list[Operation]
    python_seconds: float

    def alive(self, below: float = float("inf")) -> Iterator[tuple[Operation, Counter[Purpose]]]:
        """Each operation, with the bytes that exist while it runs in storages smaller than `below`."""
        held: Counter[Purpose] = Counter()

        def count(storages: list[Storage], sign: int) -> None:
            for storage in storages:
                held[storage.purpose] += sign * storage.nbytes * (storage.nbytes < below)

        count(self.lasting, +1)
        for operation in self.operations:
            count(operation.makes, +1)
            yield operation, held
            count(operation.frees, -1)

    def peak(self) -> dict[str, int]:
        """What is held at the moment when plain PyTorch holds the most."""
        highest: dict[str, int] = {}
        for operation, held in self.alive():
            if held.total() + operation.kernel.workspace_bytes > sum(highest.values()):
                highest = {str(each): held[each] for each in Purpose} | {"workspace": operation.kernel.workspace_bytes}
        return highest

    def scaled(self, factor: float) -> "StepTrace":
        """The step on a batch that many times as large."""
        storages: dict[Storage, Storage] = {}

        def grown(originals: list[Storage]) -> list[Storage]:
            for each in originals:
                if each.purpose is Purpose.ACTIVATIONS and each not in storages:
                    storages[each] = replace(each, nbytes=int(each.nbytes * factor))
            return [storages.get(each, each) for each in originals]

        def grow(old: Operation) -> Operation:
            reads, makes, kernel = grown(old.reads), grown(old.makes), old.kernel
            before, after = (sum(each.nbytes for each in group) for group in (old.reads + old.makes, reads + makes))
            ratio = after / before if before else 1
            workspace, total = int(kernel.workspace_bytes * ratio), int(kernel.total_bytes * ratio)
            kernel = replace(kernel, workspace_bytes=workspace, total_bytes=total)
            return Operation(kernel, reads, grown(old.writes), makes, old.is_backward, grown(old.frees))

        return StepTrace(self.lasting, [grow(operation) for operation in self.operations], self.python_seconds)
