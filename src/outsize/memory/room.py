"""What the parts above the engine may ask of the process's limit. With no budget, `"auto"` stands in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from outsize.memory.dispatch.engine import CPU, engine
from outsize.memory.errors import NoRoom
from outsize.memory.offload.pager import Pager
from outsize.memory.ops.geometry import bytes_of, new_storage
from outsize.memory.sizes import MIB, SMALLEST_BLOCK, parse_limit
from outsize.memory.threads import membership
from outsize.memory.tiers import cuda, machine
from outsize.memory.tiers.tier import UNLIMITED
from outsize.runtime import private

_WORTH_RELEASING, _SUPERVISOR_BYTES = 8 * MIB, 32 * MIB


def room_bytes(earlier: int = 0) -> int:
    """What would be free if all that can be moved out had gone.

    Args:
        earlier: An answer that stands while most of it is free. To find a new one, the allocator has to give back all
            that the next step would have used again.
    """
    if pager := _bounded_host():
        if 0 < 3 * earlier // 4 <= pager.free_bytes() <= earlier + _WORTH_RELEASING:
            return earlier
        with engine().exclusively():
            return pager.room_bytes()
    return parse_limit("auto").resolve(0, machine.available_bytes())


def make_room(nbytes: int = 0) -> None:
    """Free what the reservations were promised and `nbytes` more, as far as that is possible."""
    if (pager := _bounded_host()) and pager.free_bytes() < nbytes:
        with engine().exclusively():
            pager.make_room(min(0, pager.free_bytes()), spare_bytes=nbytes - min(0, pager.free_bytes()))


def require_room(nbytes: int, purpose: str, advice: str) -> None:
    """Raise `BudgetError` if that much cannot be had."""
    if pager := _bounded_host():
        with engine().exclusively():
            if not pager.can_fit(nbytes):
                raise pager.no_room(nbytes).explain(purpose, advice)


def make_room_outside(nbytes: int, purpose: str, advice: str) -> None:
    """For memory that another library is about to take. Raise `BudgetError` if that much cannot be had.

    A loader's threads must not wait for the engine, and have their own share. They refuse only what can never fit.
    """
    if nbytes < _WORTH_RELEASING or not (pager := _bounded_host()):
        return
    if membership.is_member():
        with engine().exclusively():
            try:
                pager.make_room(nbytes)
            except NoRoom as no_room:
                raise no_room.explain(purpose, advice) from None
    elif (needed := pager.fixed_bytes + nbytes) > pager.tier.limit_bytes:
        raise NoRoom(nbytes, pager.tier.limit_bytes, needed, "limit").explain(purpose, advice)


def spills_here() -> bool:
    """Whether a tensor that this thread makes may be larger than the room."""
    return bool(_bounded_host() and membership.is_member() and engine().tilings[CPU])


def unwatched_if_it_fits(nbytes: int) -> AbstractContextManager[None]:
    """For many small operations on plain CPU tensors, which record no gradient and take at most `nbytes` together.

    If none would be tiled and nothing is evicted, the engine would only pass them on, which takes longer than they do.
    """
    pager = _bounded_host()
    if not pager or not engine().pagers.are_all_resident() or pager.free_bytes() < 2 * nbytes:
        return nullcontext()
    tiling = engine().tilings[CPU]
    return nullcontext() if tiling and nbytes > tiling.whole_bytes else private.without_modes()


def fixed_buffer(nbytes: int, device: torch.device) -> Tensor:
    """Bytes that are never evicted, so that another library's threads may use them."""
    with engine().exclusively():
        if device not in engine().tilings or nbytes < SMALLEST_BLOCK:
            return torch.zeros(nbytes, dtype=torch.uint8, device=device)
        pager = engine().pagers[device]
        if not pager.can_fit(nbytes):
            raise pager.no_room(nbytes).explain("A buffer for talking to other processes", "")
        pager.make_room(nbytes)
        buffer = bytes_of(new_storage(nbytes, device)).zero_()
        if block := pager.use(buffer):
            pager.leave_in_place(block)
        return buffer


def release_before_a_peak(nbytes: int) -> None:
    """Give freed memory back to the system if that much more would be a new peak. The limit may be far off."""
    pager = _bounded_host() if nbytes >= _WORTH_RELEASING else None
    if pager and pager.used_bytes() + nbytes > pager.tier.high_water_bytes():
        with engine().exclusively():
            pager.tier.release_unused()


def store_deferred() -> None:
    """Compute the results that are deferred, so that what follows does not depend on whether they were saved."""
    if _has_engine():
        engine().store_all(only_deferred=True)


def store_all() -> None:
    """Before threads that the engine does not see read the user's tensors."""
    if _has_engine() and engine().recomputer.has_recipes():
        engine().store_all()


def gpu_share(device: torch.device, share: float) -> int | None:
    """That share of what is free under a GPU's limit, if it has one."""
    device = cuda.with_index(device)
    return int(engine().pagers[device].free_bytes() * share) if _has_engine() and device in engine().tilings else None


def stated_room(device: torch.device) -> int:
    """What the limit on a device leaves for tensors. It does not follow a reading of memory."""
    device = cuda.with_index(device)
    return engine().rooms[device] if _has_engine() and device in engine().tilings else UNLIMITED


def enclosing_limit() -> int | None:
    """Less what a supervisor holds of it."""
    if not (pager := _bounded_host()):
        return None
    return pager.tier.limit_bytes - _SUPERVISOR_BYTES * bool(engine().host_pager.share.supervisor)


def is_short() -> bool:
    """Whether tensors have had to be evicted from the process's memory."""
    return _has_engine() and not engine().pagers[CPU].is_all_resident


def other_threads_may_read_tensors() -> bool:
    """Not where evicting a tensor takes its address away."""
    return not _has_engine() or engine().host.keeps_addresses


def _has_engine() -> bool:
    return bool(engine.cache_info().currsize)  # Making one takes a second.


def _bounded_host() -> Pager | None:
    is_bounded = _has_engine() and CPU in engine().tilings and not engine().is_inherited
    return engine().pagers[CPU] if is_bounded else None
