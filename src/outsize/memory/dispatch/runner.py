"""Carrying out one operation whose arguments are settled: tiled, lowered, whole or paged."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.dispatch.limits import Tiling
from outsize.memory.dispatch.lowered import NeedsLowering
from outsize.memory.dispatch.paged import PagedCall
from outsize.memory.dispatch.untiled import UntiledCall
from outsize.memory.offload.pagers import Pagers
from outsize.memory.offload.retrying import until_it_fits
from outsize.memory.ops.calls import Call
from outsize.memory.ops.forecast import Forecast
from outsize.memory.tiers import cuda
from outsize.memory.tiers.tier import HostTier
from outsize.memory.tiling.executor import Executor, can_start_again
from outsize.memory.tiling.plan import CannotTile, can_tile
from outsize.memory.values import deferred_value

CPU = torch.device("cpu")


class Runner:
    """Picks the way to run an operation, and counts the unusual ways.

    Attributes:
        paged_ops: How often each operator has taken the last resort.
    """

    def __init__(self, pagers: Pagers, host: HostTier, compute: Callable[[UntypedStorage], object]) -> None:
        self._pagers, self._host, self._compute = pagers, host, compute
        self.tiled_ops, self.paged_ops = 0, Counter[str]()

    def run(
        self, call: Call, expected: Forecast, blocks: set[Block], tiling: Tiling | None, may_lower: bool = False
    ) -> tuple[Any, int | None]:
        """By the first way that suits it: tiled, lowered, whole or paged. Gives the slab size, if it was tiled."""
        pulled = deferred_among(call.read())
        is_large = tiling and (pulled or expected.total_bytes > tiling.whole_bytes)
        planned = [] if is_large else [UntiledCall(self._pagers, call, expected, blocks)]
        if tiling and (is_large or not planned[0].fits()):
            planned.clear()
            if can_tile(call, expected) and (outcome := self._tile(call, expected, blocks, tiling)):
                return outcome
            paged = PagedCall(self._pagers[CPU], self._host, call, expected, blocks)
            fits = UntiledCall(self._pagers, call, expected, blocks).fits()
            if call.op.has_python_kernel:  # It may read its arguments in any way, and only paging bounds that.
                wants_lowering = fits or not paged.suits_python()
            else:
                wants_lowering = not fits or expected.own_bytes > tiling.whole_bytes
            if may_lower and wants_lowering:
                raise NeedsLowering
            if pulled:
                for tensor in pulled:
                    self._compute(tensor.untyped_storage())
                for block in self._pagers.use(pulled):
                    block.unwatch()
                    blocks.add(block)
                return self.run(call, expected, blocks, tiling, may_lower)
            if not fits and paged.is_possible():
                self.paged_ops[call.op.name] += 1
                return paged.run(), None
        elif may_lower and call.op.has_python_kernel:
            raise NeedsLowering

        def whole() -> Any:
            return (planned.pop() if planned else UntiledCall(self._pagers, call, expected, blocks)).run()

        return self.retried(whole, call, expected, blocks), None

    def _tile(self, call: Call, expected: Forecast, blocks: set[Block], tiling: Tiling) -> tuple[Any, int] | None:
        def attempt() -> tuple[Any, int]:
            executor = Executor(self._pagers, call, expected.device, blocks, tiling.slab_bytes)
            plan = executor.new_plan(expected).apply_rule(executor.with_small_arguments_at_hand(call))
            return executor.run(plan), plan.slab_bytes

        with suppress(CannotTile):
            outcome = self.retried(attempt, call, expected)
            self.tiled_ops += 1
            return outcome
        return None

    def retried(
        self, attempt: Callable[[], Any], call: Call, expected: Forecast, keep: Iterable[Block] | None = None
    ) -> Any:
        """With `keep`, the attempt is one kernel. Without, it may be refused after it has changed small things."""
        pager = self._pagers.that_may_refuse(call, expected.device)
        if (device := pager.tier.device) == CPU:
            return attempt()
        if call.op.is_random:
            attempt = functools.partial(
                cuda.rewinding, call.get("generator") or cuda.default_generator(device), attempt
            )
        if keep is not None:
            return until_it_fits(
                pager, attempt, keep, expected if device == expected.device else None, may_compact=True
            )
        return until_it_fits(pager, _restoring(call, attempt) if can_start_again(call) else attempt)


def deferred_among(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if deferred_value(tensor.untyped_storage())]


def _restoring(call: Call, attempt: Callable[[], Any]) -> Callable[[], Any]:
    """The attempt, which if it is refused puts back what the call writes."""
    saved: list[tuple[Tensor, Tensor]] = []

    def run() -> Any:
        saved[:] = saved or [(each, each.clone()) for each in call.written()]
        try:
            return attempt()
        except torch.OutOfMemoryError:
            for tensor, before in saved:
                tensor.copy_(before)
            raise

    return run
