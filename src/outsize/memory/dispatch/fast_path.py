"""The fast path: for small operations, and for all while there is room to spare.

It takes no forecast and moves nothing. It only spends the room that the last reading of memory found.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.memory.offload.pager import Pager
from outsize.memory.offload.pagers import Pagers
from outsize.memory.ops.calls import Call, Operator
from outsize.memory.ops.forecast import Forecast
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers import cuda
from outsize.runtime import private

# Memory is read again after this long. Little can be taken behind torch's back in so short a time.
_SECONDS_BETWEEN_READINGS = 1e-3
_SHARE_OF_TIME_FOR_READINGS = 0.05
# Or later, if the room is too large to be taken so soon.
_MOST_BYTES_A_SECOND, _LONGEST_PAUSE_SECONDS = 1e11, 0.05
_REMEMBERED = 8192
# Up to this cost, seeing an operation takes a good part of its time.
_TINY = 4 * MIB
_BY_VALUE = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_SEQUENCES = frozenset({list, tuple, torch.Size})

BLOCKED: Any = object()


class _Known(NamedTuple):
    """What an earlier call like this one showed. `pager` is `None` if all its tensors are small."""

    cost: int
    pager: Pager | None
    new_bytes: int
    digest: int | None
    kernel: Callable[..., Any]


class Streak:
    """The tiny operations since the last backward pass.

    Attributes:
        digest: Equal for equal sequences of calls. `None` once one of them was of another kind.
        watches_callers: A call from Python ends the streak too, since a hook may do something else next time.
    """

    __slots__ = ("count", "digest", "largest_cost", "new_bytes", "watches_callers")

    def __init__(self) -> None:
        self.begin()

    def begin(self, *, watches_callers: bool = False) -> None:
        self.digest: int | None = 0
        self.count = self.new_bytes = self.largest_cost = 0
        self.watches_callers = watches_callers


class FastPath:
    """Runs a call with no bookkeeping, which is sound while no storage is evicted and none has a recipe."""

    def __init__(self, pagers: Pagers, lock: Any, before_reading: Callable[[], None]) -> None:
        self._pagers, self._lock, self._before_reading = pagers, lock, before_reading
        self._known: dict[Hashable, _Known] = {}
        self.streak = Streak()
        self._credit, self._next_reading, self._is_all_resident = 0, 0.0, False

    def reset(self) -> None:
        """The limits have changed."""
        self._known.clear()

    def distrust_reading(self) -> None:
        """The engine has had its hands on memory."""
        self._next_reading = 0.0

    def close_until_read(self) -> None:
        """Small operations too wait for the lock, since its holder may be making up for an overshoot."""
        self._credit = -1

    def learn(self, call: Call, expected: Forecast, *, is_large: bool) -> bool:
        """Let such calls through from now on, if they are simple enough. Gives whether that is news."""
        if any(tensor.is_nested for tensor in call.unusual):
            return False
        op, given_bytes = call.op, sum(tensor.nbytes for tensor in call.tensors)
        # The arguments count too, since a mapped file takes memory only once it is read.
        cost = given_bytes + 2 * expected.new_bytes + expected.workspace_bytes
        key = _key(op, call.args, call.kwargs)
        digest = hash(key) if cost <= _TINY and not op.differs_under_a_mode else None
        if expected.may_be_any_size or (is_large and not expected.is_small):
            return False
        kernel = op.kernel
        if op.is_random and expected.device.type != "cpu":
            kernel = functools.partial(_rewinding_kernel, op, expected.device)
        if expected.is_small:
            known = _Known(expected.new_bytes, None, expected.new_bytes, digest, kernel)
        elif (
            not self._pagers.are_all_resident()
            or expected.results is None
            or expected.depends_on_data
            or not op.fills_results
            or any(tensor.device != expected.device and tensor.dim() for tensor in call.tensors)
        ):
            return False
        else:
            pager = self._pagers[expected.device] if cost >= SMALLEST_BLOCK else None
            known = _Known(cost + expected.spare_bytes, pager, expected.new_bytes, digest, kernel)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        return self._known.setdefault(key, known) is known

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or `BLOCKED` if the engine has to look at the call."""
        try:
            cost, pager, new_bytes, digest, kernel = self._known[_key(op, args, kwargs)]
        except (KeyError, RuntimeError):  # A nested tensor has no shape.
            return BLOCKED
        if not self._lock.acquire(False):
            # Small storages never move, so a prefetcher's little operations need not wait for another thread's kernel.
            # A draw does wait: a recipe may be noting or replaying the generator's state.
            if (
                not (pager or op.is_random)
                and cost <= self._credit
                and _has_only_small_storages([*args, *kwargs.values()])
            ):
                self._credit -= cost
                return op.kernel(*args, **kwargs)
            self._lock.acquire()
        try:
            if (cost > self._credit or perf_counter() > self._next_reading) and not self._read_memory(cost):
                return BLOCKED
            if not self._is_all_resident:
                if pager or not _has_only_small_storages([*args, *kwargs.values()]):
                    return BLOCKED
                self._pagers.note_streams()
            if pager and not _note_use(pager, [*args, *kwargs.values()] if kwargs else args):
                return BLOCKED
            self._credit -= cost
            if (streak := self.streak).digest is not None:
                is_foreign = streak.watches_callers and not private.is_called_by_autograd(1)
                streak.digest = None if digest is None or is_foreign else hash((streak.digest, digest))
                streak.count += 1
                streak.new_bytes += new_bytes
                if cost > streak.largest_cost:
                    streak.largest_cost = cost
            try:
                results = kernel(*args, **kwargs)
            except torch.OutOfMemoryError:  # The engine can make room.
                return BLOCKED
            if pager and new_bytes >= SMALLEST_BLOCK:
                _note_use(pager, [results])
            return results
        finally:
            self._lock.release()

    def _read_memory(self, cost: int) -> bool:
        started = perf_counter()
        self._before_reading()
        self._credit = min([pager.free_bytes() for pager in self._pagers.values()])
        self._is_all_resident = self._pagers.are_all_resident()
        pause = (perf_counter() - started) / _SHARE_OF_TIME_FOR_READINGS
        pause = min(max(pause, _SECONDS_BETWEEN_READINGS), 5 * _SECONDS_BETWEEN_READINGS)
        self._next_reading = started + max(pause, min(self._credit / _MOST_BYTES_A_SECOND, _LONGEST_PAUSE_SECONDS))
        return cost <= self._credit


def _note_use(pager: Pager, values: Sequence[Any]) -> bool:
    """Note the large storages, so that they can be evicted later. False if one needs a closer look."""
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided:
                return False
            if value.nbytes >= SMALLEST_BLOCK and not pager.registry.note_use(value.untyped_storage()):
                return False
        elif type(value) in _SEQUENCES and not _note_use(pager, value):
            return False
    return True


def _rewinding_kernel(op: Operator, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    generator = kwargs.get("generator") or cuda.default_generator(device)
    return cuda.rewinding(generator, lambda: op.kernel(*args, **kwargs))


def _has_only_small_storages(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.untyped_storage().nbytes() >= SMALLEST_BLOCK:
                return False
        elif type(value) in _SEQUENCES and not _has_only_small_storages(value):
            return False
    return True


def _key(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls that take about equal memory."""
    parts: list[Any] = [op]
    values: Sequence[Any] = (*args, *kwargs, *kwargs.values()) if kwargs else args
    for value in values:
        if (kind := type(value)) is Tensor or isinstance(value, Tensor):
            parts += value.shape, value.dtype, value.is_cpu or value.device
        elif kind in _BY_VALUE:
            parts.append(value)
        elif kind in _SEQUENCES:
            parts.append(_key(op, value, {}))
        else:  # A float decides a size only where there is no tensor, as in `arange`.
            parts.append(value if kind is float and not op.takes_tensors else kind)
    return tuple(parts)
