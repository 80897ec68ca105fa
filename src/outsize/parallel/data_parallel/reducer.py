"""Summing gradients over processes with DDP's reducer, while the backward pass goes on."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from outsize.parallel.comm.communicator import Communicator, buffer_bytes
from outsize.runtime import private


class GradientReducer:
    """Hands gradients to DDP's reducer as they come.

    The reducer has aliases of the parameters, and not those themselves. So a gradient may be missing in some processes,
    be sparse, or come twice. Which of that was so is summed in the last bucket, which takes no collective of its own.
    """

    def __init__(self, group: Communicator, parameters: list[Tensor], keeps: Callable[[Tensor], bool]) -> None:
        self._group, self._keeps = group, keeps
        self._all = parameters[::-1]  # About the order in which they get gradients.
        self._largest = group.largest_in_one_piece(next((each.device for each in parameters), torch.device("cpu")))
        self._kinds: list[Any] | None = None
        self._users, self._works = list[int](), list[Any]()

    def backward(self, run: Callable[[], None], poll: Callable[[], bool], *, overlaps: bool) -> bool:
        """Adds the sums to the parameters' gradients, and gives whether `poll` was true in any process at the end."""
        self._restart()
        before = [each.grad for each in self._parameters]
        with ExitStack() as hooks:
            held = {}  # The user's hooks, which may clip, are for the whole batch's gradient.
            for number, parameter in enumerate(self._parameters):
                parameter.grad = None
                if private.has_gradient_hooks(parameter):
                    held[number] = hooks.enter_context(private.gradient_hooks_held(parameter))
                if overlaps:
                    take = functools.partial(self._take, number)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
            run()
        with torch.no_grad(), private.without_function_modes():
            sums, has_more, answer = self._finish(poll)
            if has_more:  # Reentrant checkpointing gives a shared parameter its gradient in several goes.
                self._restart()
                sums = [_plus(*pair) for pair in zip(sums, self._finish(poll)[0], strict=True)]
            for number, (parameter, earlier, total) in enumerate(zip(self._parameters, before, sums, strict=True)):
                on_gradient, afterwards = held.get(number, ((), ())) if total is not None else ((), ())
                for hook in on_gradient:
                    total = total if (changed := hook(total)) is None else changed
                parameter.grad = _plus(earlier, total)
                for hook in afterwards:
                    hook(parameter)
        return answer

    def _restart(self) -> None:
        """The sums are views of the buckets, so new buckets are made while anybody still has one."""
        kinds = [(each.requires_grad, each.dtype, each.device, each.stride()) for each in self._all]
        if kinds != self._kinds or self._users != self._count_users():
            self._kinds, self._parameters = kinds, [each for each in self._all if each.requires_grad]
            last = next(reversed(self._parameters), torch.zeros((), device="cpu")).detach()
            flags = last.new_zeros(2 * len(self._parameters) + 2)
            self._aliases = [each.detach().requires_grad_() for each in (*self._parameters, flags)]
            send = functools.partial(_send, self._group, self._largest, self._works)
            self._reducer = private.ddp_reducer(self._aliases, buffer_bytes(last.device), send)
        self._taken, self._sparse = [False] * len(self._parameters), [False] * len(self._parameters)
        private.restart_reducer(self._reducer)

    def _count_users(self) -> list[int]:
        return [0 if each.grad is None else private.tensors_on(each.grad.untyped_storage()) for each in self._aliases]

    def _take(self, number: int, parameter: Tensor) -> None:
        if not self._taken[number] and (gradient := parameter.grad) is not None:
            self._taken[number], self._sparse[number], parameter.grad = True, gradient.is_sparse, None
            if not private.is_ordinary(gradient):
                gradient = torch.empty_like(parameter).copy_(gradient.to_dense())
            self._aliases[number].grad = gradient.detach()
            private.mark_ready(self._reducer, number)

    def _finish(self, poll: Callable[[], bool]) -> tuple[list[Tensor | None], bool, bool]:
        *aliases, flags = self._aliases
        for number, parameter in enumerate(self._parameters):
            self._take(number, parameter)
            if not self._taken[number]:
                aliases[number].grad = None
                private.mark_ready(self._reducer, number)
        has_more, flags.grad = any(each.grad is not None for each in self._parameters), None
        flags.backward(flags.new_tensor([has_more, poll(), *self._taken, *self._sparse]))
        with self._group.calling():
            while self._works:
                self._works.pop(0).wait()
        totals: Any = [each.grad for each in self._aliases]
        has_more, answer, *said = map(bool, totals[-1].tolist())
        self._users, sums = self._count_users(), list[Tensor | None]()
        for parameter, total, is_used, is_sparse in zip(
            self._parameters, totals, said, said[len(aliases) :], strict=False
        ):
            is_wanted = is_used and self._keeps(parameter)
            sums.append(None if not is_wanted else total.to_sparse(1) if is_sparse else total.detach())
        return sums, has_more, answer


def _send(group: Communicator, largest: int, works: list[Any], bucket: Tensor) -> None:
    if bucket.nbytes > largest:
        group.all_reduce([bucket])
    else:
        works.append(group.start_all_reduce(bucket))


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.add_(second)
