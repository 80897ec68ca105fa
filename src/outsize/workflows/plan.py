"""`plan`: what a job will take, before it is trained."""

import gc
import math
import platform
import shutil
from collections.abc import Callable

import torch

from outsize.memory.bounds import Bound
from outsize.memory.budget import LEAST_ROOM, Budget, budget, checked_device
from outsize.memory.engine import engine
from outsize.memory.pager import SLACK_BETWEEN_RUNS
from outsize.memory.planning import rehearsal
from outsize.memory.planning.fragmentation import peak_under_glibc
from outsize.memory.planning.replay import Outcome, least_room, replay
from outsize.memory.planning.trace import Trace
from outsize.memory.sizes import MIB, parse_limit
from outsize.memory.tiers.tier import UNLIMITED
from outsize.training.job import Job
from outsize.training.seeding import seeded
from outsize.training.tracing import largest_sample, trace_step
from outsize.workflows.plan_result import Plan

_POINTS_ON_THE_CURVE = 12
_MOST_SAMPLES_IN_A_BATCH = 2**20


def plan(job: Job, *, memory: int | str | Budget = "auto", device: str | torch.device | None = None) -> Plan:
    """Tell what a job needs and how fast it will be, without training it or taking the memory.

    ```python
    plan = outsize.plan(job, memory="8GiB")
    print(plan)
    ```

    Args:
        job: What would be trained. Its model is not changed.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        device: Where it would train, as for `fit`.

    Raises:
        BudgetError: The model cannot run on fake tensors, and a real step does not fit in the limit.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`plan` takes an outsize.Job, not an object of type {type(job).__name__}.")
    named = None if device is None else checked_device(device)
    scope = memory if isinstance(memory, Budget) else budget(memory, device=named)
    held_before = {device: pager.used_bytes() for device, pager in engine().pagers.items()}
    parked_before = sum(pager.ledger.parked_bytes() for pager in engine().pagers.values())
    with seeded(job.seed):
        index, samples_seen = largest_sample(job.data)
        step = trace_step(job, index, scope, named)
        trace, tier = step.trace, engine().tier(step.device)
        for kernel, example in step.examples.items():
            rehearsal.weigh(kernel, example)
        plain = trace.peak()
        least, hardest = least_room(trace, exact=scope.exact)
        limit_bytes, held = scope.bound_on(step.device).limit_bytes, tier.used_bytes() - step.own_bytes
        is_tight = held + sum(plain.values()) + tier.largest_margin > limit_bytes
        # Under a limit that is too low, the plan's own measurements still need some room.
        with scope if held + least + 128 * MIB <= limit_bytes else budget("+128MiB", device=step.device):
            costs = rehearsal.measure_costs(step.device)
            for kernel, example in step.examples.items():
                rehearsal.time_kernel(kernel, example, step.device, is_tight=is_tight)
    gc.collect()
    tier.release_unused()
    # By now it includes the kernels' code and caches.
    base = tier.used_bytes() + engine().pagers[step.device].ledger.parked_bytes() - parked_before - step.own_bytes
    fixed = base - step.input_bytes + tier.usual_margin(least)

    def outcome(limit: int) -> Outcome:
        bound = Bound.resolve(parse_limit(limit), tier, exact=scope.exact)
        tiling = (scope.bound_on(step.device) if limit == limit_bytes else bound).tiling or (0, UNLIMITED)
        return replay(trace, limit - base + step.input_bytes - tier.usual_margin(limit - base), *tiling, costs)

    def runs(scaled: Trace) -> bool:
        on_disk = base + sum(scaled.peak().values()) - limit_bytes
        return fixed + least_room(scaled, exact=scope.exact)[0] + SLACK_BETWEEN_RUNS <= limit_bytes and on_disk <= free

    free, batch_size = shutil.disk_usage(scope.report().spill_dir).free, min(job.batch_size, len(job.data))
    is_on_glibc = step.device.type == "cpu" and platform.libc_ver()[0] == "glibc"
    plain["fragmentation"] = max(0, peak_under_glibc(trace) - sum(plain.values())) if is_on_glibc else 0
    plain_bytes = base + sum(plain.values())
    to_enter = held_before.get(step.device, 0) + tier.usual_margin(0) + LEAST_ROOM
    least_bytes = math.ceil((max(fixed + least, to_enter) + SLACK_BETWEEN_RUNS // 4) / MIB) * MIB
    at_limit = outcome(max(limit_bytes, least_bytes))
    span = max(1.1 * plain_bytes - least_bytes, 16 * MIB)
    limits = [least_bytes + int(span * (n / (_POINTS_ON_THE_CURVE - 1)) ** 2.5) for n in range(_POINTS_ON_THE_CURVE)]
    largest = max(trace.operations, key=lambda operation: operation.kernel.total_bytes).kernel
    return Plan(
        device=str(step.device),
        limit_bytes=limit_bytes,
        plain_bytes=plain_bytes,
        plain_parts={"base": base, **plain},
        largest_operation=largest.name,
        largest_operation_bytes=largest.total_bytes,
        least_bytes=least_bytes,
        least_operation=hardest.kernel.name,
        fits=least_bytes <= limit_bytes and at_limit.disk_bytes <= free,
        seconds_per_step=at_limit.seconds,
        disk_bytes=at_limit.disk_bytes,
        free_disk_bytes=free,
        largest_batch=_largest(lambda size: runs(trace.scaled(size / batch_size))),
        largest_unspilled_batch=_largest(
            lambda n: base + sum(trace.scaled(n / batch_size).peak().values()) <= limit_bytes
        ),
        curve=[(limit, outcome(limit).seconds) for limit in limits],
        samples_seen=samples_seen,
        samples=len(job.data),
        real_step_reason=step.real_step_reason,
    )


def _largest(holds: Callable[[int], bool]) -> int:
    """The largest size that holds, to within 2%. It is 0 if none does."""
    good, bad = 0, 1
    while bad <= _MOST_SAMPLES_IN_A_BATCH and holds(bad):
        good, bad = bad, bad * 4
    while bad <= _MOST_SAMPLES_IN_A_BATCH and bad - good > max(1, good // 50):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
