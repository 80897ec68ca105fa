"""What each process gets of its machine: memory, cores and a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from outsize.data.loading.autotune import usable_cores
from outsize.memory.budget import BudgetOptions
from outsize.memory.errors import BudgetError
from outsize.memory.sizes import MIB, format_size, parse_limit
from outsize.parallel.comm.rank_info import RankInfo
from outsize.runtime import frameworks


def first_gpu(model: object, *named: str | torch.device | None) -> torch.device | None:
    """That of the machine's first process, if the job is meant for GPUs."""
    if (device := next(filter(None, named), None)) is not None:
        return None if torch.device(device).type == "cpu" else torch.device(device)
    if isinstance(model, nn.Module):
        return next((torch.device("cuda") for each in model.parameters() if each.is_cuda), None)
    picks_gpu = any(each.picks_a_gpu() for each in frameworks.installed())
    return torch.device("cuda") if picks_gpu and torch.cuda.is_available() else None


def check_gpus(first: torch.device | None, count: int) -> None:
    if first and (found := torch.cuda.device_count()) < (first.index or 0) + count:
        raise ValueError(
            f"{count} processes need a GPU each, from cuda:{first.index or 0} on, and torch finds {found}. "
            'Ask for fewer, check CUDA_VISIBLE_DEVICES, or use device="cpu".'
        )


def own_gpu(first: torch.device | None, rank_info: RankInfo) -> torch.device | None:
    """It becomes the one that "cuda" means."""
    if rank_info.gpu:
        torch.cuda.set_device(rank_info.gpu)
    if rank_info.gpu or first is None:
        return rank_info.gpu
    is_chosen = torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # As by Slurm.
    check_gpus(first, 1 if is_chosen else rank_info.local_size)
    gpu = torch.device("cuda", 0 if is_chosen else (first.index or 0) + rank_info.local_rank)
    torch.cuda.set_device(gpu)
    return gpu


def own_share(
    budget_options: BudgetOptions, gpu: torch.device | None, sharers: int, taken_bytes: int = 0
) -> BudgetOptions:
    """A GPU's limit is for each GPU. The host's is divided, less what the process that started them has taken."""

    def share(limit: int | str) -> int | str:
        kind, amount = (parsed := parse_limit(limit)).kind, parsed.amount
        if kind == "share":
            return f"{float(100 * amount / sharers):.6f}%"
        each = max(MIB, int(amount - taken_bytes * (kind == "total")) // sharers)
        return f"+{each}" if kind == "extra" else each

    on_gpu = gpu is not None and str(budget_options.device) != "cpu"
    host_limit = (
        budget_options.host_limit
        if budget_options.host_limit == "auto" and not on_gpu
        else share(budget_options.host_limit)
    )
    if on_gpu:
        return budget_options._replace(device=gpu, host_limit=host_limit)
    return budget_options._replace(limit=share(budget_options.limit), host_limit=host_limit)


@contextmanager
def explaining_the_share(gpu: torch.device | None, sharers: int, taken_bytes: int) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        if gpu or sharers == 1:
            raise
        summary = f"{sharers} processes share the limit"
        raise for_all_sharers(error, sharers, taken_bytes, summary) from None


def for_all_sharers(error: BudgetError, sharers: int, taken_bytes: int, summary: str) -> BudgetError:
    """One process's error, with the limit that all of them need together."""
    needed = sharers * error.needed_bytes + taken_bytes
    starter = f", after {format_size(taken_bytes)} for the one that started them" * bool(taken_bytes)
    if sharers == 1:
        return error.amended(needed, f"{summary}, which holds {format_size(taken_bytes)}. In its share: ")
    return error.amended(needed, f"{summary}{starter}. In one of them: ")


@contextmanager
def own_threads(rank_info: RankInfo, *, take_turns: bool) -> Iterator[None]:
    """`torchrun` leaves each process one thread, whatever the machine has."""
    before = torch.get_num_threads()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1" and rank_info.local_size > 1:
        torch.set_num_threads(max(1, usable_cores() // (1 if take_turns else rank_info.local_size)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
