"""A recorded step together with this machine's measurements, and what follows from them under any limit."""

import gc
import math
import platform
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from outsize.memory.budget import Budget, budget
from outsize.memory.dispatch.engine import LEAST_ROOM, engine
from outsize.memory.dispatch.limits import Bound
from outsize.memory.offload.pager import SLACK_BETWEEN_RUNS
from outsize.memory.planning import profiling
from outsize.memory.planning.fragmentation import peak_under_cudas_allocator, peak_under_glibc
from outsize.memory.planning.recorder import Recording
from outsize.memory.planning.replay import Costs, ReplayResult, least_room, replay
from outsize.memory.planning.trace import StepTrace
from outsize.memory.sizes import MIB, parse_limit
from outsize.memory.tiers.tier import UNLIMITED, Tier

_ROOM_TO_PROFILE = 128 * MIB
# oneDNN keeps one for each shape of slab, and small slabs have more shapes.
_COMPILED_KERNELS_OF_A_CONVOLUTION = MIB // 2


def slack_bytes(trace: StepTrace) -> int:
    """What a run at the least limit takes besides its tensors, beyond what profiling shows."""
    convolutions = {id(each.kernel) for each in trace.operations if each.kernel.name.startswith("convolution")}
    return SLACK_BETWEEN_RUNS + _COMPILED_KERNELS_OF_A_CONVOLUTION * len(convolutions)


def least_limit(recording: Recording, *, exact: bool) -> int:
    """For the recorded step, on top of all that is held now. It runs no kernel, and so takes no memory."""
    for kernel, example in recording.examples.items():
        profiling.weigh(kernel, example)
    held, tier = DeviceUsage.now().resident[recording.device], engine().tier(recording.device)
    return held + least_room(recording.trace, exact=exact)[0] + tier.largest_margin + slack_bytes(recording.trace)


class DeviceUsage(NamedTuple):
    """What each device holds, and has evicted."""

    resident: Counter[torch.device]
    offloaded: Counter[torch.device]

    @classmethod
    def now(cls) -> "DeviceUsage":
        gc.collect()
        holdings = cls(Counter(), Counter())
        for device, pager in engine().pagers.items():
            with engine().lock:
                pager.tier.release_unused()
            holdings.resident[device], holdings.offloaded[device] = (
                pager.used_bytes(),
                pager.registry.offloaded_bytes(),
            )
        return holdings


@dataclass(frozen=True)
class Projection:
    """A recorded step with its measured costs.

    Attributes:
        base_bytes: What is held besides the trace's storages, the kernels' code and caches included.
        fixed_bytes: The part of that which cannot be moved out.
        entry_bytes: What is held when a budget would be entered.
    """

    trace: StepTrace
    costs: Costs
    tier: Tier
    exact: bool
    base_bytes: int
    fixed_bytes: int
    entry_bytes: int

    @classmethod
    def measure(cls, recording: Recording, scope: Budget, before: DeviceUsage) -> "Projection":
        device, trace, tier = recording.device, recording.trace, engine().tier(recording.device)
        for kernel, example in recording.examples.items():
            profiling.weigh(kernel, example)
        room = scope.bound_on(device).limit_bytes - tier.used_bytes() + recording.own_bytes
        is_tight = sum(trace.peak().values()) + tier.largest_margin > room
        has_room = least_room(trace, exact=scope.exact)[0] + _ROOM_TO_PROFILE <= room
        with scope if has_room else budget(f"+{_ROOM_TO_PROFILE}", device=device):
            costs = profiling.measure_costs(device)
            for kernel, example in recording.examples.items():
                profiling.time_kernel(kernel, example, device, is_tight=is_tight)
        after = DeviceUsage.now()
        base = after.resident[device] + after.offloaded[device] - before.offloaded[device] - recording.own_bytes
        return cls(trace, costs, tier, scope.exact, base, base - recording.input_bytes, before.resident[device])

    def plain_parts(self) -> dict[str, int]:
        parts = self.trace.peak()
        held = 0
        if self.tier.device.type != "cpu":
            held = peak_under_cudas_allocator(self.trace)
        elif platform.libc_ver()[0] == "glibc":
            held = peak_under_glibc(self.trace)
        unused = max(0, held - sum(parts.values()))
        return {"base": self.base_bytes, **parts, "fragmentation": unused}

    def unspilled_bytes(self, batches: float) -> int:
        """The limit in which a batch of that many times the size needs no spilling."""
        return self.base_bytes + sum(self.trace.scaled(batches).peak().values()) + self.tier.largest_margin

    def least_bytes(self, batches: float = 1) -> int:
        room = least_room(self.trace.scaled(batches), exact=self.exact)[0]
        # Where addresses stay, a budget finds the inputs and spills them as it is entered.
        on_entry = self.entry_bytes - (self.base_bytes - self.fixed_bytes) * self.tier.keeps_addresses + LEAST_ROOM
        least = max(max(self.fixed_bytes + room, on_entry) + self.tier.usual_margin(room), self.entry_bytes)
        return math.ceil((least + slack_bytes(self.trace)) / MIB) * MIB

    def under(self, bound: Bound | int) -> ReplayResult:
        if isinstance(bound, int):
            bound = Bound.resolve(parse_limit(bound), self.tier, exact=self.exact)
        room = bound.limit_bytes - self.fixed_bytes
        slab_bytes, whole_bytes = bound.tiling or (0, UNLIMITED)
        return replay(self.trace, room - self.tier.usual_margin(room), slab_bytes, whole_bytes, self.costs)
