"""Predicting in several processes, and getting the output back from the first."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outsize.memory.budget import budget
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.options import ParallelOptions
from outsize.parallel.rank_context import RankContext, Resources, launched
from outsize.weights import safetensors_file, state_tree

_OUTPUTS = "outputs.safetensors"
# One process's part. It is told whether the script goes on in every process, so that each needs the output.
Work = Callable[[RankContext, bool], Any]


def in_processes(work: Work, machine: Resources, spread: ParallelOptions) -> Any:
    if rank_info := spread.rank_info():
        with machine.taking(rank_info) as context, context.scope:
            return work(context, True)
    options = machine.budget_options
    with (
        launched(functools.partial(_as_launched, work), machine, spread.count) as (tree, folder),
        budget(options.host_limit if machine.first_gpu else options.limit, device="cpu", spill_dir=options.spill_dir),
    ):
        return state_tree.decode(tree, safetensors_file.File(folder / _OUTPUTS).tensors)


def _as_launched(work: Work, machine: Resources, rank_info: RankInfo, folder: Path) -> Any:
    with machine.taking(rank_info) as context, context.scope:
        encoder = state_tree.Encoder()
        tree = encoder.encode(work(context, False), "/output")
        if rank_info.rank == 0:
            safetensors_file.save(encoder.tensors, folder / _OUTPUTS)
    return tree
