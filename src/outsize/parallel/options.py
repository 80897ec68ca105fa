"""How a run is spread over processes: the options, checked, and the strategy that they stand for."""

from dataclasses import dataclass
from typing import Literal

from outsize.data.errors import check_choice, check_count
from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import USUAL_TIMEOUT
from outsize.parallel.data_parallel.diloco import DiLoCo, LocalSgd
from outsize.parallel.data_parallel.sharding import ShardedOptimizer, ShardedWeights
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.pipeline.strategy import ModelParallel
from outsize.parallel.pipeline.units import Branches
from outsize.parallel.spatial.strategy import SpatialParallel
from outsize.parallel.strategy import DistributedStrategy
from outsize.training.durations import Duration, seconds_of

MOST_PROCESSES = 256
Shard = Literal["optimizer", "weights"]


@dataclass(frozen=True)
class ParallelOptions:
    """The arguments of `fit` that say how to run in parallel."""

    processes: int = 1
    stages: int = 1
    parallel: Branches | DiLoCo | None = None
    shard: Shard | None = None
    micro_batches: int = 1
    timeout: Duration = USUAL_TIMEOUT
    spatial: int = 1

    def __post_init__(self) -> None:
        for name in ("processes", "stages", "micro_batches", "spatial"):
            check_count(name, getattr(self, name), least=1)
        check_choice("shard", self.shard, [None, "optimizer", "weights"])
        seconds_of("timeout", self.timeout)
        if not isinstance(self.parallel, Branches | DiLoCo | None):
            raise TypeError(f"`parallel` is outsize.branches(...) or outsize.diloco(...), not {self.parallel!r:.60}.")
        ways = {"stages": self.stages > 1, "parallel": self.parallel, "shard": self.shard, "spatial": self.spatial > 1}
        given = [name for name, value in ways.items() if value] + ["processes"] * (min(self.stages, self.processes) > 1)
        if len(given) > 1:
            raise ValueError(f"Give `{given[0]}` or `{given[1]}`, and not both.")
        if self.micro_batches > 1 and self.stages == 1:
            raise ValueError("`micro_batches` needs `stages`.")

    @property
    def count(self) -> int:
        return max(self.processes * self.spatial, self.stages)

    @property
    def seconds(self) -> float:
        return seconds_of("timeout", self.timeout)

    @property
    def takes_turns(self) -> bool:
        return self.stages > 1 and self.micro_batches == 1

    def rank_info(self) -> RankInfo | None:
        """This process's, if something else has started it and others."""
        started = rank_info.size if (rank_info := RankInfo.from_environment()) else None
        if started and self.spatial > 1 and (started % self.spatial or self.count not in (self.spatial, started)):
            raise ValueError(f"This is one of {started} started processes, which is not `processes` times `spatial`.")
        if started and self.spatial == 1 and self.count not in (1, started):
            name = "stages" if self.stages > 1 else "processes"
            raise ValueError(
                f"`{name}` is {self.count}, but this is one of {started} processes that are started already."
            )
        if not started and self.count > MOST_PROCESSES:
            raise ValueError(
                f"One machine can run {MOST_PROCESSES} processes at most. For more machines, use `torchrun`."
            )
        return rank_info

    def strategy(self, group: Communicator, scope: Budget) -> DistributedStrategy:
        if isinstance(self.parallel, DiLoCo):
            return LocalSgd(group, scope, self.parallel)
        if self.spatial > 1:
            return SpatialParallel(group, scope, self.spatial)
        if self.parallel or self.stages > 1:
            return ModelParallel(group, scope, self.parallel, self.micro_batches)
        return {None: DataParallel, "optimizer": ShardedOptimizer, "weights": ShardedWeights}[self.shard](group, scope)
