"""Joining the other processes, and leaving them in a way that tells what went wrong."""

import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch.distributed as dist

from outsize.data.errors import some
from outsize.parallel.comm.communicator import CommunicationError, Communicator
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.watchdog import Watchdog
from outsize.parallel.errors import RankError
from outsize.runtime import processes

USUAL_TIMEOUT = "10min"
# A short timeout for hangs must not count against the time to import and load.
_LEAST_SECONDS_TO_ARRIVE, _SECONDS_BETWEEN_LOOKS = 120, 0.02

# The names of those that this process has been in.
meetings: list[str] = []


@contextmanager
def joined(rank_info: RankInfo, timeout: float) -> Iterator[Communicator]:
    patience = max(timeout, _LEAST_SECONDS_TO_ARRIVE)
    outer = rank_info.connect(timedelta(seconds=patience))
    meetings.append(_meet(dist.PrefixStore("outsize", outer), rank_info, patience))
    store = dist.PrefixStore(meetings[-1], outer)
    with ExitStack() as stack:
        if interface := rank_info.interface():
            chosen = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
            stack.enter_context(processes.default_variables(chosen))
        group = Communicator(store, rank_info.rank, rank_info.size, timeout)
        watchdog = stack.enter_context(Watchdog(store, group))
        try:
            yield group
            group.gather(None, "finished")
        except CommunicationError as error:
            raise RankError(watchdog.account(error, timeout)) from None
        except BaseException as error:
            watchdog.report_failure("".join(traceback.format_exception(error)))
            raise
        else:
            group.close(has_failed=False)
        finally:
            group.close(has_failed=True)


def _meet(store: "dist.Store", rank_info: RankInfo, patience: float) -> str:
    """A name for this meeting. After a restart the store may still have the last one's keys, so none is trusted."""
    if rank_info.rank:
        store.set(f"greeting/{rank_info.rank}", token := secrets.token_hex(8))
        try:
            store.set(f"{(name := store.get(f'answer/{token}').decode())}/{rank_info.rank}", "here")
            store.wait([f"{name}/all"])
        except dist.DistError:
            raise RankError(f"Not all processes have joined in {patience:g} s. See what rank 0 says.") from None
        return name
    name, deadline, missing = secrets.token_hex(8), time.monotonic() + patience, list(range(1, rank_info.size))
    while missing := [rank for rank in missing if not store.check([f"{name}/{rank}"])]:
        for rank in missing:
            if store.check([f"greeting/{rank}"]):
                store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", name)
        if time.monotonic() > deadline:
            raise RankError(
                f"Rank {some(missing)} has not joined in {patience:g} s. If it is only slow, raise `timeout`."
            )
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    store.set(f"{name}/all", "here")
    return name
