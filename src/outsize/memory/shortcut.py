"""The cheap way through, for small operations and for all while there is room to spare.

It takes no forecast and moves nothing. It only spends the room that the last reading of memory found.
"""

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import private
from outsize.memory.blocks import SMALLEST_BLOCK
from outsize.memory.calls import Call, Operator, tensors_in
from outsize.memory.forecast import Forecast
from outsize.memory.pager import Pager, Pagers
from outsize.memory.tiling import table

# Memory is read again after this long. Little can be taken behind torch's back in so short a time.
_SECONDS_BETWEEN_READINGS = 500e-6
_SHARE_OF_TIME_FOR_READINGS = 0.05
_REMEMBERED = 8192
_BY_VALUE = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})

BLOCKED: Any = object()


class _Known(NamedTuple):
    """What an earlier call like this one showed. `pager` is `None` if all its storages are small."""

    cost: int
    pager: Pager | None


class Shortcut:
    def __init__(self, pagers: Pagers, lock: Any) -> None:
        self._pagers, self._lock = pagers, lock
        self._known: dict[Hashable, _Known] = {}
        self._credit, self._next_reading = 0, 0.0

    def reset(self) -> None:
        """The limits have changed."""
        self._known.clear()
        self.distrust_reading()

    def distrust_reading(self) -> None:
        self._next_reading = 0.0

    def learn(self, call: Call, expected: Forecast, whole_bytes: int) -> bool:
        """Let such calls through from now on, if they are simple enough. Gives whether that is news."""
        pager, op = self._pagers[expected.device], call.op
        if expected.is_small:
            known = _Known(expected.new_bytes, None)
        elif (
            not pager.is_calm
            or expected.results is None
            or expected.depends_on_data
            or expected.total_bytes > whole_bytes
            or op.takes_all_parameters
            or op.name in table.UNINITIALISED
            or any(tensor.device != expected.device and tensor.dim() for tensor in call.tensors)
        ):
            return False
        else:  # The arguments count too, since a mapped file takes memory only once it is read.
            known = _Known(expected.total_bytes + expected.new_bytes + expected.spare_bytes, pager)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        key = _key(op, call.args, call.kwargs, [])
        is_news = key is not None and key not in self._known
        if is_news:
            self._known[key] = known
        return is_news

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or `BLOCKED` if the engine has to look at the call."""
        large: list[UntypedStorage] = []
        known = self._known.get(_key(op, args, kwargs, large))
        if known is None:
            return BLOCKED
        cost, pager = known
        if (cost > self._credit or perf_counter() > self._next_reading) and not self._read_memory(cost):
            return BLOCKED
        self._credit -= cost
        try:
            if pager is None:
                return op.kernel(*args, **kwargs)
            with self._lock:
                return self._run_large(pager, op, args, kwargs, large) if pager.is_calm else BLOCKED
        except torch.OutOfMemoryError:  # The engine can make room.
            return BLOCKED

    def _run_large(
        self, pager: Pager, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], large: list[UntypedStorage]
    ) -> Any:
        blocks, glimpsed = pager.ledger.blocks, pager.ledger.glimpsed
        for storage in large:
            identity = private.storage_id(storage)
            if identity in blocks:
                if op.written:  # Which arguments it writes is not worth finding out.
                    blocks[identity].recipe = None
                    blocks[identity].writes += 1
            elif identity not in glimpsed:
                if not storage.resizable():  # Somebody else's memory, which needs a closer look.
                    return BLOCKED
                glimpsed[identity] = storage
        results = op.kernel(*args, **kwargs)
        if not op.written or type(results) is not Tensor:
            for result in tensors_in(results):
                if (storage := result.untyped_storage()).nbytes() >= SMALLEST_BLOCK:
                    glimpsed[private.storage_id(storage)] = storage
        return results

    def _read_memory(self, cost: int) -> bool:
        started = perf_counter()
        with self._lock:
            self._credit = min([pager.free_bytes() for pager in self._pagers.values()])
        pause = (perf_counter() - started) / _SHARE_OF_TIME_FOR_READINGS
        self._next_reading = started + min(max(pause, _SECONDS_BETWEEN_READINGS), 10 * _SECONDS_BETWEEN_READINGS)
        return cost <= self._credit


def _key(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], large: list[UntypedStorage]) -> Hashable:
    """Equal for calls that take about equal memory, or `None` for an odd one. Puts the large storages in `large`."""
    parts: list[Any] = [op]
    try:
        _describe(args, parts, large)
        if kwargs:
            parts += kwargs
            _describe(kwargs.values(), parts, large)
    except RuntimeError:  # A sparse or nested tensor.
        return None
    return tuple(parts)


def _describe(values: Any, parts: list[Any], large: list[UntypedStorage]) -> None:
    for value in values:
        kind = type(value)
        if kind in _BY_VALUE:
            parts.append(value)
        elif isinstance(value, Tensor):
            storage = value.untyped_storage()
            if (nbytes := storage.nbytes()) < SMALLEST_BLOCK:
                parts += value.shape, value.dtype, value.device
            else:
                parts += value.shape, value.dtype, value.device, value.stride(), nbytes
                large.append(storage)
        elif kind is list or kind is tuple:
            parts.append(len(value))
            _describe(value, parts, large)
        else:  # A float decides a size only where there is no tensor, as in `arange`.
            parts.append(value if kind is float and not parts[0].takes_tensors else kind)
