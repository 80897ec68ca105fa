"""Summing gradients over processes, while the backward pass goes on."""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from outsize.memory import room
from outsize.parallel.comm.buckets import Bucket, buckets_for, buffer_bytes, flat
from outsize.parallel.comm.communicator import Communicator
from outsize.runtime import private

_UNDER_WAY = 2


class GradientReducer:
    """All-reduces the gradients in buckets.

    No second copy is held. A gradient that the process does not keep is freed as soon as it has been sent.
    """

    def __init__(self, group: Communicator, parameters: list[Tensor], keeps: Callable[[Tensor], bool]) -> None:
        self._group, self._parameters = group, parameters[::-1]  # About the order in which they get gradients.
        self._kept = {number for number, each in enumerate(self._parameters) if keeps(each)}
        self._buckets = buckets_for(self._parameters)
        self._buffers: dict[tuple[torch.device, int], Tensor] = {}
        self._flats: dict[int, Tensor] = {}
        self._taken: set[int] = set()
        self._sparse: set[int] = set()
        self._sent, self._under_way = 0, deque[tuple[Bucket, Tensor, Any]]()

    def backward(self, run: Callable[[], None], *, overlaps: bool) -> None:
        """Adds the sums to the parameters' gradients. One that no process has a gradient for gets none."""
        before = [each.grad for each in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        self._restart()
        with ExitStack() as hooks:
            # The user's hooks, which may clip, are for the whole batch's gradient.
            held = {
                number: hooks.enter_context(private.gradient_hooks_held(each))
                for number, each in enumerate(self._parameters)
                if private.has_gradient_hooks(each)
            }
            for number, parameter in enumerate(self._parameters) if overlaps else ():
                if parameter.requires_grad:
                    hooks.enter_context(
                        parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, number))
                    )
            run()
        with torch.no_grad():
            sums, has_more = self._finish()
            if has_more:  # Reentrant checkpointing gives a shared parameter its gradient in several goes.
                self._restart()
                sums = [_plus(*pair) for pair in zip(sums, self._finish()[0], strict=True)]
            for number, (parameter, earlier, total) in enumerate(zip(self._parameters, before, sums, strict=True)):
                on_gradient, afterwards = held.get(number, ((), ())) if total is not None else ((), ())
                for hook in on_gradient:
                    total = total if (changed := hook(total)) is None else changed
                parameter.grad = _plus(earlier, total)
                for hook in afterwards:
                    hook(parameter)

    def _restart(self) -> None:
        self._flats, self._taken, self._sparse, self._sent = {}, set(), set(), 0

    def _arrive(self, number: int, parameter: Tensor) -> None:
        self._take(number)
        while self._sent < len(self._buckets) and self._is_ready(self._buckets[self._sent]):
            self._send_next()

    def _is_ready(self, bucket: Bucket) -> bool:
        return all(piece.number in self._taken for piece in reversed(bucket.pieces))

    def _take(self, number: int) -> None:
        parameter = self._parameters[number]
        if number not in self._taken and (gradient := parameter.grad) is not None:
            self._taken.add(number)
            self._sparse |= {number} if gradient.is_sparse else set()
            self._flats[number], parameter.grad = flat(gradient.to_dense() if gradient.is_sparse else gradient), None

    def _finish(self) -> tuple[list[Tensor | None], bool]:
        numbers = range(len(self._parameters))
        for number in numbers:
            self._take(number)
        missing = [number for number in numbers if number not in self._taken]
        for number in self._kept.intersection(missing):
            parameter = self._parameters[number]
            self._flats[number] = torch.zeros(parameter.numel(), dtype=parameter.dtype, device=parameter.device)
        while self._sent < len(self._buckets):  # Before any other call, since some processes may have sent more.
            self._send_next()
        while self._under_way:
            self._receive()
        has_more = any(each.grad is not None for each in self._parameters)
        all_missing, sparse, more = zip(
            *self._group.gather([missing, list(self._sparse), has_more], "summing gradients"), strict=True
        )
        unused, self._sparse = set(missing).intersection(*all_missing), set().union(*sparse)
        wanted = self._kept - unused
        sums = [self._result(number) if number in wanted else None for number in numbers]
        self._flats = {}
        return sums, any(more)

    def _result(self, number: int) -> Tensor:
        parameter = self._parameters[number]
        total = self._flats.pop(number).view(parameter.shape)
        if number in self._sparse:
            return total.to_sparse(1)
        return (
            total
            if parameter.is_contiguous()
            else total.new_empty_strided(parameter.shape, parameter.stride()).copy_(total)
        )

    def _send_next(self) -> None:
        if len(self._under_way) == _UNDER_WAY:
            self._receive()
        bucket = self._buckets[self._sent]
        if (key := (bucket.device, self._sent % _UNDER_WAY)) not in self._buffers:
            largest = max(each.length * each.dtype.itemsize for each in self._buckets)
            self._buffers[key] = room.fixed_buffer(min(largest, buffer_bytes(bucket.device)), bucket.device)
        with room.unwatched_if_it_fits(0):
            bucket.pack(self._flats, buffer := self._buffers[key])
        for number, source, _ in bucket.pieces:
            if number not in self._kept and source.stop == self._parameters[number].numel():
                self._flats.pop(number, None)
        self._under_way.append((bucket, buffer, self._group.start_all_reduce(bucket.within(buffer))))
        self._sent += 1

    def _receive(self) -> None:
        bucket, buffer, work = self._under_way.popleft()
        self._group.finish(work)
        with room.unwatched_if_it_fits(0):
            bucket.unpack(buffer, {number: self._flats[number] for number, *_ in bucket.pieces if number in self._kept})


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.add_(second)
