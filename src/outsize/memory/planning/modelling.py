"""A projection for a GPU that is not here, from a step that was recorded on the CPU and the card's figures."""

import dataclasses
from fractions import Fraction
from typing import cast

import torch

from outsize.memory.cards import LAUNCH_SECONDS, Card
from outsize.memory.dispatch.engine import engine
from outsize.memory.dispatch.limits import Bound
from outsize.memory.ops.forecast import forecast
from outsize.memory.planning import profiling
from outsize.memory.planning.projection import Projection
from outsize.memory.planning.recorder import Recording
from outsize.memory.planning.replay import Costs
from outsize.memory.policy.eviction import Link
from outsize.memory.sizes import GIB, MIB, Limit
from outsize.memory.tiers import gpu
from outsize.memory.tiers.tier import Tier

# CUDA's context, and cuBLAS's workspaces, which torch allocates.
_CONTEXT_BYTES, _BASE_BYTES = 400 * MIB, 20 * MIB


@dataclasses.dataclass
class _AbsentGpu:
    """As much of a `Tier` as a projection asks for."""

    card: Card
    device = torch.device("cuda", 0)
    largest_margin, keeps_addresses = gpu.MARGIN, False

    def usual_margin(self, room_bytes: int) -> int:
        return gpu.MARGIN + gpu.usual_slack(room_bytes, expands=True)

    def held_and_available_bytes(self) -> tuple[int, int]:
        return 0, self.card.memory_bytes - _CONTEXT_BYTES - gpu.library_bytes(self.card.memory_bytes)


def modelled(recording: Recording, card: Card, limit: Limit, *, exact: bool) -> tuple[Projection, Bound]:
    """Kernels and copies take the card's time. The engine's own Python takes what it is measured to take here."""
    tier = cast(Tier, _AbsentGpu(card))
    for kernel, example in recording.examples.items():
        profiling.weigh(kernel, example)
        kernel.total_bytes -= kernel.workspace_bytes  # That of the CPU's kernel.
        kernel.workspace_bytes = kernel.spare_bytes = 0
        with engine().exclusively():
            call = profiling.call_of(example, with_data=False)
            if (results := forecast(call).results) is not None:
                kernel.seconds = max(card.kernel_seconds(call, results), LAUNCH_SECONDS)
    link = Link(wear_seconds_a_byte=0.0)
    for speed in (link.writes, link.reads):
        speed.record(GIB, card.copy_seconds(GIB))
    python = profiling.seconds_of_an_operation()
    costs = Costs(link, 2 * python, 0.0, python, python, runs_ahead=True)
    bound = Bound.resolve(limit, tier, exact=exact)
    if bound.limit_bytes > (most := tier.held_and_available_bytes()[1]):
        bound = Bound.resolve(Limit("total", Fraction(most)), tier, exact=exact)
    return Projection(recording.trace, costs, tier, exact, _BASE_BYTES, _BASE_BYTES, 0), bound
