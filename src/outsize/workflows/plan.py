"""`plan`: what a job will take, before it is trained."""

import dataclasses
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from outsize.data.errors import check_count
from outsize.memory.budget import Budget, BudgetOptions, budget, resolve
from outsize.memory.cards import Card, card_named
from outsize.memory.dispatch.engine import engine
from outsize.memory.dispatch.limits import Bound
from outsize.memory.errors import BudgetError
from outsize.memory.planning.loop_recorder import LoopRecorder, StepRecorded
from outsize.memory.planning.modelling import modelled
from outsize.memory.planning.projection import DeviceUsage, Projection, least_limit
from outsize.memory.planning.recorder import Recording
from outsize.memory.planning.replay import least_room
from outsize.memory.sizes import MIB, parse_limit
from outsize.parallel.choosing import Footprint
from outsize.parallel.scaling import Scaling
from outsize.parallel.step_cost import Network
from outsize.parallel.timing import timed_step
from outsize.training.job import Job
from outsize.training.model_setup import prepared_model
from outsize.training.recording import batch_size_of, largest_sample, record_on_fake_tensors, record_step
from outsize.training.seeding import seeded
from outsize.workflows.loading_speed import epoch_figures
from outsize.workflows.plan_result import Plan
from outsize.workflows.script import run_script, usual_device

_POINTS_ON_THE_CURVE = 12
_MOST_SAMPLES_IN_A_BATCH = 2**20


def plan(
    job: Job,
    *,
    memory: int | str | Budget = "auto",
    device: str | torch.device | None = None,
    workers: int | None = None,
    network: str = "1Gbit",
) -> Plan:
    """Tell what a job needs and how fast it will be, without training it or taking the memory.

    ```python
    plan = outsize.plan(job, memory="8GiB")
    print(plan)
    ```

    Args:
        job: What would be trained. Its model is not changed.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself. It may be a larger machine's.
        device: Where it would train, as for `fit`. Or a card that need not be here, such as `"RTX3060"` or `"H100"`,
            for a modelled answer.
        workers: Also tell what this many machines or GPUs would gain. That times real steps, inside the limit.
        network: Between them: a rate and perhaps a one-way delay, such as `"10Gbit"` or `"100Mbit,20ms"`.

    Returns:
        A `Plan`. It prints as a table.

    Raises:
        BudgetError: The model cannot run on fake tensors, and a real step does not fit in the limit.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`plan` takes an outsize.Job, not an object of type {type(job).__name__}.")
    Network.parse(network)
    if workers is not None:
        check_count("workers", workers, least=1)
    if card := card_named(device):
        return _plan_for_a_card(job, card, BudgetOptions.of(memory), workers)
    scope, named = resolve(memory, device, for_any_machine=True)
    before, loading = DeviceUsage.now(), job.loading[0]
    with seeded(job.seed):
        sample, samples_seen = largest_sample(loading)
        recording, real_step_reason = record_step(job, sample, scope, named)
        projection = Projection.measure(recording, scope, before)

    found, scaling = _plan_of(projection, scope.bound_on(recording.device), scope, batch_size_of(loading)), None
    if workers and found.least_bytes <= found.limit_bytes:
        with scope, seeded(job.seed), warnings.catch_warnings(action="ignore"):
            step = timed_step(job, *prepared_model(job, scope, named), scope, workers)
        scaling = Scaling.of(step, workers, network, _footprint(found))
    return dataclasses.replace(
        found,
        scaling=scaling,
        samples_seen=samples_seen,
        samples=samples_seen if loading.samples.stream else len(loading.samples),
        real_step_reason=real_step_reason,
        **epoch_figures(loading, found.seconds_per_step, shares_cores=recording.device.type == "cpu"),
    )


def _footprint(found: Plan) -> Footprint:
    base, (limits, seconds) = found.plain_parts["base"], zip(*found.curve, strict=True)
    state = sum(found.plain_parts.get(name, 0) for name in ("weights", "gradients", "optimizer"))

    def slowdown(nbytes: float) -> float:
        """As if the whole job had the same share of what it needs."""
        share = (found.limit_bytes - base) / max(1, nbytes - base)
        return float(np.interp(base + share * (found.plain_bytes - base), limits, seconds) / seconds[-1])

    boundary = min(found.largest_operation_bytes // 3, found.plain_parts.get("activations", 0))
    return Footprint(base, state, found.plain_bytes - base - state, boundary, slowdown)


def _plan_for_a_card(job: Job, card: Card, options: BudgetOptions, workers: int | None) -> Plan:
    if workers:
        raise ValueError(f"`workers` times real steps, which takes a real device, and {card.name} is modelled.")
    scope, loading = budget(device="cpu", spill_dir=options.spill_dir), job.loading[0]
    with seeded(job.seed):
        sample, samples_seen = largest_sample(loading)
        recording, real_step_reason = record_step(job, sample, scope, None)
    return dataclasses.replace(
        _modelled_plan(recording, card, options, batch_size_of(loading)),
        samples_seen=samples_seen,
        samples=samples_seen if loading.samples.stream else len(loading.samples),
        real_step_reason=real_step_reason,
    )


def _modelled_plan(recording: Recording, card: Card, options: BudgetOptions, batch_size: int) -> Plan:
    with budget(device="cpu", spill_dir=options.spill_dir) as scope:
        projection, bound = modelled(recording, card, parse_limit(options.limit), exact=options.exact)
    return dataclasses.replace(_plan_of(projection, bound, scope, batch_size), device=card.name, is_modelled=True)


def plan_script(script: Path, arguments: list[str], options: BudgetOptions) -> Plan | None:
    """Run an unedited script inside the limit until it has taken two steps, and plan from the second.

    Gives `None` if it ends before that.
    """
    card = card_named(options.device)
    on_this_machine = options._replace(limit="auto", device="cpu") if card else options
    scope, named = resolve(on_this_machine.budget(for_any_machine=True), on_this_machine.device)
    recorder, before = LoopRecorder(named or torch.device(usual_device())), DeviceUsage.now()
    try:
        with budget(device="cpu", exact=scope.exact), scope, engine().recomputer.paused(), recorder:
            run_script(str(script), arguments, is_module=False)
    except StepRecorded:  # Its traceback keeps the script's tensors alive.
        assert recorder.recording
        recording = recorder.recording._replace(device=named or scope.device)
        if card:
            return _modelled_plan(recording, card, options, batch_size=1)
        return _plan_of(Projection.measure(recording, scope, before), scope.bound_on(recording.device), scope, 1)
    except SystemExit as stop:
        if stop.code:
            raise
    return None


def _plan_of(projection: Projection, bound: Bound, scope: Budget, batch_size: int) -> Plan:
    least_bytes, parts = projection.least_bytes(), projection.plain_parts()
    limit_bytes, free_disk_bytes = bound.limit_bytes, shutil.disk_usage(scope.report().spill_dir).free
    outcome = projection.under(bound if least_bytes <= limit_bytes else least_bytes)
    largest = max((operation.kernel for operation in projection.trace.operations), key=lambda each: each.total_bytes)

    def runs(size: int) -> bool:
        on_disk = projection.unspilled_bytes(size / batch_size) - limit_bytes
        return on_disk <= free_disk_bytes and projection.least_bytes(size / batch_size) <= limit_bytes

    return Plan(
        device=str(projection.tier.device),
        limit_bytes=limit_bytes,
        plain_bytes=sum(parts.values()),
        plain_parts=parts,
        largest_operation=largest.name,
        largest_operation_bytes=largest.total_bytes,
        least_bytes=least_bytes,
        least_operation=least_room(projection.trace, exact=projection.exact)[1].kernel.name,
        fits=least_bytes <= limit_bytes and outcome.disk_bytes <= free_disk_bytes,
        seconds_per_step=outcome.seconds,
        disk_bytes=outcome.disk_bytes,
        written_bytes=outcome.written_bytes,
        read_bytes=outcome.read_bytes,
        free_disk_bytes=free_disk_bytes,
        largest_batch=_largest(runs),
        largest_unspilled_batch=_largest(lambda size: projection.unspilled_bytes(size / batch_size) <= limit_bytes),
        curve=[(limit, projection.under(limit).seconds) for limit in _limits(least_bytes, sum(parts.values()))],
        samples_seen=0,
        samples=0,
        real_step_reason="the script's second",
    )


def for_the_whole_step(error: BudgetError, job: Job, scope: Budget, named: torch.device | None) -> BudgetError:
    """The engine knows only the operations that it has seen. A job's step can be recorded to its end."""
    if error.option != "limit":
        return error
    try:
        with seeded(job.seed):
            recording = record_on_fake_tensors(job, largest_sample(job.loading[0])[0], named or scope.device)
            least = least_limit(recording, exact=scope.exact)
    except Exception:  # The model needs real values.
        return error
    return error.amended(max(error.needed_bytes, least))


def _limits(least_bytes: int, plain_bytes: int) -> list[int]:
    """Closer together at the low end, where the time changes fastest."""
    span = max(1.1 * plain_bytes - least_bytes, 16 * MIB)
    return [least_bytes + int(span * (n / (_POINTS_ON_THE_CURVE - 1)) ** 2.5) for n in range(_POINTS_ON_THE_CURVE)]


def _largest(holds: Callable[[int], bool]) -> int:
    """The largest size that holds, to within 2%. It is 0 if none does."""
    good, bad = 0, 1
    while bad <= _MOST_SAMPLES_IN_A_BATCH and holds(bad):
        good, bad = bad, bad * 4
    while bad <= _MOST_SAMPLES_IN_A_BATCH and bad - good > max(1, good // 50):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
