"""Which way of sharing a job among devices is fastest, as a projection from one device's measurements."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from outsize.memory.sizes import format_size
from outsize.parallel.step_cost import Network, StepCost

# The simplest way is chosen unless another is this much faster.
_WORTH_THE_TROUBLE = 1.1
_MICRO_BATCHES_FOR_A_STAGE = 4
# Gathering the weights for the forward and the backward pass and scattering the gradients, over an all-reduce.
_SHARDED_TRAFFIC = 1.5


class Footprint(NamedTuple):
    """A step's memory on one device with no limit, and what a lack of it costs.

    Attributes:
        state_bytes: Weights, gradients and the optimizer's state.
        boundary_bytes: What one stage hands to the next.
        slowdown: Of a step that would take so many bytes, inside the limit.
    """

    base_bytes: int
    state_bytes: int
    activation_bytes: int
    boundary_bytes: int
    slowdown: Callable[[float], float]

    def nbytes(self, state_share: float, activation_share: float) -> int:
        return int(self.base_bytes + self.state_bytes * state_share + self.activation_bytes * activation_share)


@dataclass(frozen=True)
class Way:
    """One way to share a job among some devices, as projected.

    Attributes:
        name: `"data"`, `"sharded"`, `"spatial"` or `"pipeline"`.
        options: The arguments for `fit`.
        speedup: Over one device, inside the same limit.
        device_bytes: What each device would hold if it had no limit.
        reason: What speaks for it.
    """

    name: str
    options: dict[str, int | str]
    speedup: float
    device_bytes: int
    reason: str

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in self.options.items())
        return f"{self.name}, {self.speedup:.2g}x, {format_size(self.device_bytes)} each: {options}"


def ways_for(devices: int, step: StepCost, memory: Footprint, network: Network) -> list[Way]:
    """The one to choose comes first, and then the others by their speed."""
    batch, groups = step.batch_size, min(devices, step.batch_size)
    samples, alone = math.ceil(batch / groups), step.alone_seconds
    replicated, computing = memory.nbytes(1, samples / batch), step.computing_seconds(samples)
    reason = "nothing that the other ways save is worth what they send"
    ways = [Way("data", {"processes": groups}, alone / step.seconds(groups, samples, network), replicated, reason)]

    if groups > 1:
        nbytes = memory.nbytes(1 / groups, samples / batch)
        own = computing * memory.slowdown(nbytes) / memory.slowdown(replicated)
        seconds = own + _SHARDED_TRAFFIC * step.exchange_seconds(groups, own, network)
        reason = f"the weights and their state take {format_size(memory.state_bytes)}, which a copy would have to spill"
        ways.append(Way("sharded", {"processes": groups, "shard": "weights"}, alone / seconds, nbytes, reason))

    if dealt := step.dealt.get(parts := devices // groups):
        seconds = dealt.seconds + dealt.sent_bytes / network.bytes_per_second + dealt.hops * network.latency
        seconds += step.exchange_seconds(groups, dealt.seconds, network)
        options: dict[str, int | str] = {"spatial": parts, "processes": groups} if groups > 1 else {"spatial": parts}
        reason = f"a batch of {batch:,} cannot keep {devices:,} devices busy, and a sample's halos and sums are small"
        ways.append(Way("spatial", options, alone / seconds, memory.nbytes(1, samples / batch / parts), reason))

    if 1 < devices <= step.layers:
        cuts = min(batch, _MICRO_BATCHES_FOR_A_STAGE * devices) if step.overlaps else 1  # They would change a norm.
        nbytes, rows = memory.nbytes(1 / devices, 1 / devices), math.ceil(batch / cuts)
        own = step.computing_seconds(rows) / memory.slowdown(memory.nbytes(1, rows / batch)) * memory.slowdown(nbytes)
        handing_on = 2 * (memory.boundary_bytes / cuts / network.bytes_per_second + network.latency)
        seconds = (cuts + devices - 1) * (own / devices + handing_on)
        reason = f"stages send only activations, where copies would exchange {format_size(step.gradient_bytes)}"
        ways.append(Way("pipeline", {"stages": devices, "micro_batches": cuts}, alone / seconds, nbytes, reason))
    return sorted(ways, key=lambda way: -way.speedup * (_WORTH_THE_TROUBLE if way.name == "data" else 1))
