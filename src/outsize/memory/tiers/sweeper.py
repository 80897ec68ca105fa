"""A thread that drops mapped pages as fast as a kernel touches them."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from outsize.memory.threads.membership import TRANSFER_PREFIX
from outsize.memory.tiers import linux
from outsize.memory.tiers.tier import Tier

_PAUSE_SECONDS = 2e-4
# Pages are dropped when they take this share of the room. The rest is for what is touched until the next look.
_SHARE = 3


@contextmanager
def sweeping(tier: Tier, release: Callable[[], None], room_bytes: int) -> Iterator[None]:
    """The kernel gets one thread, on the sweeper's own core, so that whatever holds up the sweeper holds up both."""
    most, is_done, has_begun = tier.used_bytes() + room_bytes // _SHARE, threading.Event(), threading.Event()

    def sweep() -> None:
        if sys.platform == "linux":
            linux.ask_for_short_slices()
        has_begun.set()
        while not is_done.is_set():
            if tier.used_bytes() > most:
                release()
            time.sleep(_PAUSE_SECONDS)

    with ExitStack() as undo:
        undo.callback(release)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_PAUSE_SECONDS)
        if sys.platform == "linux":
            undo.enter_context(linux.without_huge_pages())
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, [linux.libc().sched_getcpu()])
        (thread := threading.Thread(target=sweep, name=TRANSFER_PREFIX)).start()
        undo.callback(thread.join)
        undo.callback(is_done.set)
        has_begun.wait()
        yield
