"""Trying again when a GPU's allocator refuses: a workspace that no forecast saw, or free memory that lies in pieces."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TypeVar

import torch

from outsize.memory.blocks import Block
from outsize.memory.offload.pager import Pager
from outsize.memory.ops.forecast import Forecast
from outsize.memory.sizes import MIB
from outsize.memory.tiers import cuda
from outsize.memory.tiers.tier import UNLIMITED

Result = TypeVar("Result")


def until_it_fits(
    pager: Pager,
    attempt: Callable[[], Result],
    keep: Iterable[Block] = (),
    expected: Forecast | None = None,
    *,
    may_compact: bool = False,
) -> Result:
    """Evict more after each refusal, and raise `NoRoom` once nothing is left to try.

    Args:
        attempt: Has no effect if it is refused.
        expected: Learns what was missing, for the next such call.
        may_compact: At last even `keep` is evicted, which the attempt then fetches into adjacent memory.
    """
    falls_back = False
    while True:
        try:
            with pager.tier.with_fallbacks() if falls_back else nullcontext():
                return attempt()
        except torch.OutOfMemoryError as error:
            if pager.tier.limit_bytes == UNLIMITED or pager.tier.device.type == "cpu":
                raise
            refused = max(cuda.bytes_refused(error), MIB)
        if not falls_back and 2 * refused > pager.tier.limit_bytes:  # No algorithm is worth that.
            falls_back = True
            continue
        free = pager.free_bytes()
        wanted = max(free, 0) + refused
        pager.make_room_for_once(0, keep, spare_bytes=wanted)
        if pager.free_bytes() > free:
            if expected:
                expected.spare_bytes = max(expected.spare_bytes, refused)
        elif may_compact:
            may_compact = False
            pager.make_room_for_once(0, (), spare_bytes=pager.tier.limit_bytes)
        elif not falls_back:
            falls_back = True
        else:
            raise pager.no_room(wanted + refused + pager.tier.margin, keep)
