"""What more workers would gain, from the measured time of a step and what has to cross the network."""

import math
from dataclasses import dataclass

from outsize.memory.sizes import format_size
from outsize.parallel.choosing import Footprint, Way, ways_for
from outsize.parallel.step_cost import Network, StepCost

MOST_WORKERS, PROJECTED = 1024, (8, 64)
# Twice the workers have to be this much faster, and the best number this much faster than one.
_WORTH_DOUBLING, _WORTH_LEAVING = 1.2, 1.3


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The predicted speed-up on several workers.

    Each worker is a machine or a GPU like the one that `plan` ran on.

    Attributes:
        speedup: Over one, for `workers`.
        best_workers: Past that, twice as many gain less than a fifth. It is 1 if no number is worth it.
        speedups: By the number of workers, for the job's own batch size. It cannot occupy more workers than samples.
        growing_speedups: In samples a second, if each worker gets a batch of that size. That is another training.
        exchanged_bytes: The gradients of a step.
        ways: For `workers`, 8 and 64 devices, the ways to share the job, with the one to choose first. The figures
            above are those of data parallelism.
    """

    workers: int
    network: str
    speedup: float
    best_workers: int
    speedups: dict[int, float]
    growing_speedups: dict[int, float]
    exchanged_bytes: int
    ways: dict[int, list[Way]]

    @staticmethod
    def of(step: StepCost, workers: int, network: str, memory: Footprint) -> "Scaling":
        link, batch = Network.parse(network), step.batch_size
        powers = [2**power for power in range(MOST_WORKERS.bit_length())]
        counts = sorted({*powers, workers})
        fixed = {n: step.alone_seconds / step.seconds(min(n, batch), math.ceil(batch / n), link) for n in counts}
        best = 1
        for count in powers:
            best = count if fixed[count] >= fixed[best] * _WORTH_DOUBLING ** math.log2(count / best) else best
        return Scaling(
            workers=workers,
            network=network,
            speedup=fixed[workers],
            best_workers=best if fixed[best] >= _WORTH_LEAVING else 1,
            speedups=fixed,
            growing_speedups={n: n * step.alone_seconds / step.seconds(n, batch, link) for n in counts},
            exchanged_bytes=step.gradient_bytes,
            ways={count: ways_for(count, step, memory, link) for count in sorted({workers, *PROJECTED})},
        )

    def rows(self) -> list[tuple[str, str]]:
        best = self.best_workers
        advice = f"use up to {best:,} workers, for {self.speedups[best]:.2g}x: more do not pay"
        chosen, *others = self.ways[self.workers]
        table = [
            (f"  {n:,}", f"{each:7.2f}x  {self.growing_speedups[n]:9.2f}x")
            for n, each in self.speedups.items()
            if n > 1
        ]
        return [
            (
                f"{self.workers:,} workers",
                f"{self.speedup:.2f}x over {self.network}, with {format_size(self.exchanged_bytes)} to exchange a step",
            ),
            (
                "advice",
                advice
                if best > 1
                else "stay on one machine"
                if chosen.speedup < _WORTH_LEAVING
                else "copies do not pay",
            ),
            ("workers", "one batch  a batch each"),
            *table,
            ("choose", str(chosen)),
            ("  because", chosen.reason),
            *(("  and not", str(way)) for way in others),
            *((f"{count} devices", str(self.ways[count][0])) for count in PROJECTED if count != self.workers),
            ("note", f"a projection, from this device's measured steps and a network of {self.network}"),
        ]
