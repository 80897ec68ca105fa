"""A record of the torch functions that a job calls, which does not depend on the device or on rounding."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from outsize.runtime import private, trees
from outsize.training.attributes.undoing import Operations
from outsize.training.probing.sketches import are_close, sketch

# These give the same values, in another place or under another name.
_MOVES = frozenset({"to", "cpu", "cuda", "contiguous", "pin_memory", "__get__"})
_READS = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})
_UNIMPORTANT = frozenset("device dtype generator inplace memory_format non_blocking out pin_memory _stacklevel".split())
_AXES = frozenset("dim dims axis size start_dim end_dim".split())
_MOST_CONSTANTS, _LARGEST_CONSTANT = 1000, 2**16


@dataclass
class Calls:
    """The calls of one part of a job.

    Attributes:
        order: A checksum of the functions' names.
        wiring: One of all else: which result goes where, and the arguments that are not among the `constants`.
        constants: Numbers, and sketches of tensors from outside, each with the argument that it was.
        certain: How many of those came before the job's Python read a value that rounding may move.
        is_complete: Nothing was computed out of sight, as by TorchScript.
        is_muted: Something was multiplied by 0, as at the start of a warm-up, so the result does not tell all.
    """

    order: int = 0
    wiring: int = 0
    counts: dict[str, int] = field(default_factory=Counter)
    constants: list[list[Any]] = field(default_factory=list)
    certain: int = 0
    is_complete: bool = True
    is_muted: bool = False

    def is_same_as(self, other: "Calls") -> bool:
        if (self.order, self.wiring, len(self.constants)) != (other.order, other.wiring, len(other.constants)):
            return False
        pairs = zip(self.constants, other.constants, strict=True)
        are_same = all(_are_equal(a, b, 1e-6 if at < self.certain else 1e-2) for at, (a, b) in enumerate(pairs))
        return are_same and self.is_complete and other.is_complete

    def other_constant(self, was: "Calls") -> str | None:
        """In words, if the same functions are called with another one. A sum in another order does not count."""
        if self.order != was.order or [name for name, _ in self.constants] != [name for name, _ in was.constants]:
            return None
        before, after = (each.constants[: min(self.certain, was.certain)] for each in (was, self))
        moved = [(old, new) for old, new in zip(before, after, strict=True) if not _are_equal(old, new, 1e-6)]
        for old, (name, value) in moved:
            if not any(_are_equal(old, new, 1e-6) for _, new in moved):
                is_number = isinstance(value, int | float) and isinstance(old[1], int | float)
                return f"{name} was {old[1]:.7g} and is {value:.7g}" if is_number else f"{name} has other values"
        return None

    def other_functions(self, was: "Calls") -> str:
        """In words, or nothing."""
        now, before = Counter(self.counts), Counter(was.counts)
        new, gone = (", ".join(list(each)[:4]) for each in (now - before, before - now))
        if new and gone:
            return f"it calls {new} in place of {gone}"
        return f"it also calls {new}" if new else f"it no longer calls {gone}" if gone else ""


class CallRecorder(TorchFunctionMode):
    """A mode that adds each call to the `Calls` of the part that is running.

    Args:
        part: Gives that part's name.
        known: The tensors whose values are no constants of the job's: the weights and the batch.
    """

    def __init__(self, part: Callable[[], str], known: Iterable[Tensor], operations: Operations) -> None:
        super().__init__()
        self.parts: dict[str, Calls] = {}
        self._hooks: list[RemovableHandle] = []
        self._part, self._operations, self._has_read = part, operations, False
        self._origins = WeakIdKeyDictionary({tensor: ("given", at) for at, tensor in enumerate(known)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = str(getattr(func, "__name__", type(func).__name__)), kwargs or {}
        if name in _MOVES or name in _READS:
            result, origin = func(*args, **kwargs), self._origins.get(args[0]) if _is_tensor(args[:1]) else None
            self._has_read |= name in _READS and origin is not None and args[0].is_floating_point()
            if name in _MOVES and isinstance(result, Tensor) and result is not args[0]:
                self._origins[result] = origin or self._note_outside(args[0], name)
            return result
        named = [*enumerate(args), *((key, each) for key, each in sorted(kwargs.items()) if key not in _UNIMPORTANT)]
        result = func(*args, **kwargs)
        if isinstance(result, RemovableHandle):
            self._hooks.append(result)
        tensors = trees.tensors(result)
        if tensors or name == "__setitem__":
            calls, name = self._calls(), name.strip("_")
            wiring = [self._note(leaf, name, key) for key, value in named for leaf in trees.leaves(value)]
            calls.order = zlib.crc32(name.encode(), calls.order)
            calls.wiring = zlib.crc32(repr(wiring).encode(), calls.wiring)
            calls.counts[name] += 1
            calls.is_muted |= name in ("mul", "rmul") and any(type(each) in (int, float) and not each for each in args)
            for at, tensor in enumerate(tensors):
                self._origins[tensor] = self._part(), calls.order, at
        return result

    def note_output(self, output: Any) -> None:
        """Of the part that is running. It may have computed that out of sight."""
        for tensor in trees.tensors(output):
            if tensor not in self._origins:
                self._calls().is_complete, self._origins[tensor] = False, (self._part(),)

    def remove_hooks(self) -> None:
        """Those that were put on tensors meanwhile."""
        for hook in self._hooks:
            hook.remove()

    def _calls(self) -> Calls:
        return self.parts.setdefault(self._part(), Calls())

    def _note(self, value: Any, function: str, key: int | str) -> Any:
        """Gives what goes into the wiring."""
        name = f"the argument {key if isinstance(key, str) else key + 1} of {function}"
        if isinstance(value, Tensor):
            origin = self._origins.get(value) or self._note_outside(value, function)
            return origin if origin[0] in ("given", self._part()) else origin[0]
        is_setting = type(value) is int and ((isinstance(key, str) and key not in _AXES) or function.startswith("cl"))
        if (isinstance(value, float) and math.isfinite(value)) or is_setting:
            self._note_constant(name, float(value))
            return None
        return repr(value) if isinstance(value, int | float | str | slice | None) else None

    def _note_outside(self, tensor: Any, function: str) -> tuple[Any, ...]:
        if not isinstance(tensor, Tensor) or not private.is_ordinary(tensor) or self._operations.has_made(tensor):
            self._calls().is_complete = False
            return ("unseen",)
        values = sketch(tensor, most=_LARGEST_CONSTANT)
        self._note_constant(f"a tensor that {function} takes", values)
        return self._origins.setdefault(tensor, ("constant",))

    def _note_constant(self, name: str, value: Any) -> None:
        if len((calls := self._calls()).constants) < _MOST_CONSTANTS:
            calls.constants.append([name, value])
            calls.certain += not self._has_read
        else:
            calls.is_complete = False


def _is_tensor(arguments: Any) -> bool:
    return bool(arguments) and isinstance(arguments[0], Tensor)


def _are_equal(first: list[Any], second: list[Any], tolerance: float) -> bool:
    (name, one), (other_name, other) = first, second
    if name != other_name:
        return False
    return math.isclose(one, other, rel_tol=tolerance) if isinstance(one, float) else are_close(one, other, tolerance)
