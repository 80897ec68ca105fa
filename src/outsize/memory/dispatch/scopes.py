"""The budgets that are entered now. The strictest of their bounds hold, and each counts all that happens."""

import functools
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch

from outsize.memory.dispatch.engine import CPU, engine
from outsize.memory.dispatch.limits import Bound
from outsize.memory.dispatch.watchers import watchers
from outsize.memory.ops.calls import Call
from outsize.memory.sizes import Limit
from outsize.memory.tiers import cuda
from outsize.memory.timeline import timeline

PAGED = "paged "
USE_THE_CPU = (
    "Keep the model and the data on the CPU (for Keras, set KERAS_TORCH_DEVICE=cpu). "
    'Or, to bound only the memory of the process, say so with device="cpu".'
)


@dataclass(eq=False)
class Scope:
    """One budget's bounds and accounts.

    Attributes:
        limit: What is stated for each GPU that is used. `None` if the limit is the process's, come what may.
        host_bound: What holds for the process once the limit has gone to a GPU.
        device: The device that the limit is reported for.
        is_share: The host's limit was stated as a share of what is available.
        is_supervised: It is the whole job's, whose supervisor counts the other processes.
        stores_all: Nothing is to be dropped or deferred.
    """

    limit: Limit | None
    host_bound: Bound
    exact: bool
    spill_dir: Path
    bounds: dict[torch.device, Bound]
    device: torch.device = CPU
    peak_bytes: Counter[torch.device] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    is_share: bool = False
    is_supervised: bool = False
    stores_all: bool = False
    obstacle: str | None = None
    first_entered: float = 0.0
    last_active: float = 0.0

    def extend_to(self, gpu: torch.device) -> None:
        if self.limit is None or gpu in self.bounds:
            return
        self.bounds[gpu] = Bound.resolve(self.limit, engine().tier(gpu), exact=self.exact)
        if self.device == CPU:
            self.device, self.bounds[CPU] = gpu, self.host_bound


class ActiveScopes:
    """The scopes that are entered, in any thread."""

    def __init__(self) -> None:
        self._scopes: list[Scope] = []
        self._counts: Counter[str] = Counter()
        self._high_water: Counter[torch.device] = Counter()

    def add(self, scope: Scope) -> None:
        with engine().exclusively():
            engine().on_unbounded_device, engine().is_inherited = self._bound_or_refuse, False
            for gpu in cuda.devices_in_use():
                scope.extend_to(gpu)
            self.settle_accounts()
            if not self._scopes and not any(map(scope.counts.get, ("spilled_bytes", "recomputed_ops", "deferred_ops"))):
                for pager in engine().pagers.values():
                    pager.note_if_all_resident()
            self._scopes.append(scope)
            scope.first_entered = scope.first_entered or time.perf_counter()
            self._apply()

    def remove(self, scope: Scope) -> None:
        with engine().exclusively():
            try:
                if len(self._scopes) == 1:  # Every tensor has to be whole without the engine.
                    engine().store_all()
            finally:
                self.settle_accounts()
                self._scopes.remove(scope)
                self._apply()

    def settle_accounts(self) -> None:
        pagers, scopes = list(engine().pagers.items()), set(self._scopes)
        counts = Counter(
            spilled_bytes=sum(pager.tier.link.writes.nbytes for _, pager in pagers),
            recomputed_ops=engine().recomputer.recomputed_ops,
            tiled_ops=engine().runner.tiled_ops,
            deferred_ops=engine().deferrer.deferred_ops,
            read_bytes=sum(pager.tier.link.reads.nbytes for _, pager in pagers),
            steps=engine().recomputer.steps,
            **{PAGED + name: count for name, count in engine().runner.paged_ops.items()},
            microseconds=round(time.perf_counter() * 1e6),
            **{activity: round(seconds * 1e6) for activity, seconds in timeline.seconds.items()},
        )
        for scope in scopes:
            scope.counts += counts - self._counts
            scope.last_active, scope.obstacle = time.perf_counter(), engine().recomputer.obstacle or scope.obstacle
        self._counts, engine().recomputer.obstacle = counts, None
        for device, pager in pagers:
            # The system's high-water mark is exact, but tells of this stretch only if it rose during it.
            mark = pager.tier.high_water_bytes()
            peak = max(pager.used_bytes(), pager.peak_bytes, mark * (mark > self._high_water[device]))
            self._high_water[device], pager.peak_bytes = mark, 0
            for scope in scopes:
                scope.peak_bytes[device] = max(scope.peak_bytes[device], peak)

    def _bound_or_refuse(self, device: torch.device, call: Call) -> None:
        if device.type == "meta" or all(scope.limit is None for scope in self._scopes):
            return
        if device.type not in cuda.DEVICE_TYPES:
            raise RuntimeError(f"{call.op.func} runs on {device}, whose memory a budget cannot bound. {USE_THE_CPU}")
        with engine().exclusively():
            for scope in self._scopes:
                scope.extend_to(device)
            self._high_water[device] = engine().tier(device).high_water_bytes()
            self._apply()

    def _apply(self) -> None:
        engine().fast_path.reset()
        engine().recomputer.stores_all = any(scope.stores_all for scope in self._scopes)
        before, engine().tilings, engine().rooms = engine().tilings, {}, {}
        for device, pager in engine().pagers.items():
            if bounds := [scope.bounds[device] for scope in self._scopes if device in scope.bounds]:
                bound = functools.reduce(Bound.stricter, bounds)
                if device not in before:
                    pager.tier.open()
                pager.tier.set_limit(bound.limit_bytes)
                pager.tier.spill_to(self._scopes[-1].spill_dir)
                engine().tilings[device], engine().rooms[device] = bound.tiling, bound.room_bytes
        own = [scope for scope in self._scopes if not scope.is_supervised]
        engine().host_pager.share.configure(
            counts_children=bool(own), follows_machine=bool(own) and all(scope.is_share for scope in own)
        )
        watchers().monitor.wake()
        with ExitStack() as closing:
            for device in before.keys() - engine().tilings.keys():
                closing.callback(engine().pagers[device].close)


active = ActiveScopes()
