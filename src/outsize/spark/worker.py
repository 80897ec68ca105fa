"""One task of the barrier stage."""

import dataclasses
import pickle
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pyarrow as pa
import torch.distributed as dist
from pyspark import BarrierTaskContext

from outsize.data.errors import DataError, some
from outsize.data.formats.picking import Picks
from outsize.data.loading.loader import Loader, loader_with
from outsize.memory.sizes import MIB
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel.comm.launching import private_folder
from outsize.parallel.comm.rank_info import LOOPBACK, RankInfo, host_store
from outsize.parallel.errors import RankError
from outsize.parallel.options import ParallelOptions
from outsize.parallel.rank_context import RankContext, Resources
from outsize.runtime import shipping
from outsize.spark import executors
from outsize.spark.rows import Spool
from outsize.training.job import FOR_THE_LOADER, Job
from outsize.weights.checkpoints import WEIGHTS
from outsize.workflows import fit_distributed
from outsize.workflows.fit_locally import FitOptions

RESULT_SCHEMA = "piece binary"
_PIECE_BYTES, _MOST_CLASSES = 16 * MIB, 100


@dataclass(frozen=True)
class Assignment:
    """What the driver sends to every task.

    Attributes:
        picks: For the DataFrame to train on and that to validate on, as far as there are any.
        options: For `data.open`.
    """

    job: Job
    fit_options: FitOptions
    spread: ParallelOptions
    machine: Resources
    wants_cpu: bool
    picks: list[Picks]
    options: dict[str, Any]


def work(parts: list[bytes], batches: Iterator[Any]) -> Iterator[Any]:
    """The first task gives the `Run`, and then in pieces what the run folder does not have of the model."""
    context = BarrierTaskContext.get()
    try:
        for piece in _train(shipping.unpacked(parts), batches, context):
            yield pa.record_batch({"piece": pa.array([piece], pa.binary())})
    except RankError:
        raise
    except DataError as error:  # Its notes, with advice for a Loader, would only mislead.
        raise RankError(f"has failed:\n{error}", context.partitionId()) from None
    except Exception:
        raise RankError(f"has failed:\n{traceback.format_exc()}", context.partitionId()) from None


def _train(assignment: Assignment, batches: Iterator[Any], context: Any) -> Iterator[bytes]:
    with private_folder(choose_folder(assignment.machine.budget_options.spill_dir)) as folder:
        spools = [
            Spool(folder / f"rows-{number}.parquet", number, picks) for number, picks in enumerate(assignment.picks)
        ]
        for batch in batches:
            for spool in spools:
                spool.add(batch)
        rank_info, machine = _rank_info(context, wants_cpu=assignment.wants_cpu), assignment.machine
        if machine.budget_options.limit == "auto" and not rank_info.gpu and (limit := executors.task_limit()):
            machine = dataclasses.replace(
                machine, budget_options=machine.budget_options._replace(limit=limit * rank_info.local_size)
            )
        with machine.taking(rank_info) as member:
            job = _with_rows(assignment, spools, member) if spools else assignment.job
            run = fit_distributed.train_as_rank(job, assignment.fit_options, assignment.spread, member)
        if spools and (classes := job.loading[0].samples.source.classes):
            run.notes.append(f"The targets 0, 1 and so on are the classes {some(classes, _MOST_CLASSES)}.")
        if rank_info.rank:
            return
        yield pickle.dumps(
            fit_distributed.without_model(run, folder / WEIGHTS, member.scope, has_weights=not run.weights_path)
        )
        with (folder / WEIGHTS).open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def _rank_info(context: Any, *, wants_cpu: bool) -> RankInfo:
    rank = context.partitionId()
    hosts = [each.address.rpartition(":")[0] or each.address for each in context.getTaskInfos()]
    address = LOOPBACK if len(set(hosts)) == 1 else hosts[0].strip("[]")
    hosted = None if rank else host_store(address)
    port = int(context.allGather(str(hosted.port) if hosted else "")[0])

    def connect(timeout: timedelta) -> dist.Store:
        return hosted or dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)

    local = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    return RankInfo(rank, len(hosts), *local, address, connect, None if wants_cpu else executors.task_gpu())


def _with_rows(assignment: Assignment, spools: list[Spool], member: RankContext) -> Job:
    job, options, loaders = assignment.job, dict(assignment.options), list[Loader]()
    for spool in spools:
        records, data_shard = spool.open(member.group, options)
        options |= {"classes": records.classes} if records.classes else {}
        settings = dataclasses.replace(job, data=records, augment=None, validation=None, metrics=None).loading[0]
        loaders.append(loader_with(settings, data_shard=data_shard, shuffle=settings.shuffle and not loaders))
    defaults = {name: getattr(Job, name) for name in FOR_THE_LOADER if name != "seed"}
    return dataclasses.replace(
        job, data=loaders[0], validation=loaders[1] if loaders[1:] else job.validation, **defaults
    )
