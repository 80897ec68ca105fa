"""Where each process's time went."""

import socket
import time
from typing import Any

import torch

from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.training.strategy import Rank


class RankTimes:
    """One rank's samples and times, from the first call of `figures`."""

    def __init__(self, group: Communicator, scope: Budget, gpu: torch.device | None) -> None:
        self.samples, self._group, self._scope, self._started = 0, group, scope, 0.0
        self._places = group.gather([socket.gethostname(), str(gpu or "cpu")], "starting")

    def figures(self, data_seconds: float = 0.0) -> list[Any]:
        """This process's, to be gathered."""
        traffic = self._group.traffic
        if not self._started:
            self._started, traffic.sent_bytes = time.perf_counter(), 0
            traffic.seconds.clear()
        communicating, waiting = traffic.seconds["communicating"], traffic.seconds["waiting"] + data_seconds
        seconds = [max(0.0, time.perf_counter() - self._started - communicating - waiting), communicating, waiting]
        memory = self._scope.peak_bytes(), self._scope.limit_bytes
        return [self.samples, *(round(each, 4) for each in seconds), traffic.sent_bytes, *memory]

    def ranks(self, figures: list[list[Any]]) -> list[Rank]:
        return [Rank(rank, *self._places[rank] + own) for rank, own in enumerate(figures)]
