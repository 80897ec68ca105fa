"""What more workers would gain, from the measured time of a step and what has to cross the network."""

import math
import re
from dataclasses import dataclass

import numpy as np

from outsize.memory.sizes import format_size

MOST_WORKERS = 1024
# From one process to another in a data centre, through both kernels.
_USUAL_LATENCY = 1e-4
# Twice the workers have to be this much faster, and the best number this much faster than one.
_WORTH_DOUBLING, _WORTH_LEAVING = 1.2, 1.3
_BACKWARD_SHARE = 2 / 3
_NETWORK = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?) ?([kKMGT])(bit|bit/s|bps|b/s|B/s)(?: ?, ?(\d{1,9}(?:\.\d{1,9})?) ?(us|ms|s))?"
)


@dataclass(frozen=True)
class Network:
    """The link between workers."""

    bytes_per_second: float
    latency: float

    @staticmethod
    def parse(text: str) -> "Network":
        if not isinstance(text, str) or not (found := _NETWORK.fullmatch(text.strip())) or not float(found[1]):
            raise ValueError(
                f'`network` is a rate, and perhaps a one-way delay: "1Gbit", "125MB/s" or "100Mbit,20ms". '
                f"Not {text!r:.60}."
            )
        rate = float(found[1]) * 1000 ** ("KMGT".index(found[2].upper()) + 1) / (1 if found[3] == "B/s" else 8)
        return Network(
            rate, float(found[4]) * {"us": 1e-6, "ms": 1e-3, "s": 1}[found[5]] if found[4] else _USUAL_LATENCY
        )


@dataclass(frozen=True)
class StepCost:
    """The measured cost of a step.

    Attributes:
        by_samples: The seconds of one of several workers for that many, with nothing to wait for.
        calls: Among the workers, of which `buckets` carry gradients.
        overlaps: Gradients are sent during the backward pass.
    """

    batch_size: int
    alone_seconds: float
    by_samples: dict[int, float]
    gradient_bytes: int
    calls: int
    buckets: int
    overlaps: bool
    is_on_gpu: bool

    def seconds(self, workers: int, samples: int, network: Network) -> float:
        if workers == 1:
            return self.alone_seconds
        sizes = sorted(self.by_samples)
        computing = float(np.interp(samples, sizes, np.maximum.accumulate([self.by_samples[each] for each in sizes])))
        sending = 2 * (workers - 1) / workers * self.gradient_bytes / network.bytes_per_second
        hidden = min(sending, _BACKWARD_SHARE * computing) * (1 - 1 / max(1, self.buckets)) * self.overlaps
        hops = 2 * (math.log2(workers) if self.is_on_gpu else workers - 1)  # NCCL's tree, or gloo's ring.
        return computing + sending - hidden + self.calls * hops * network.latency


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
    """

    workers: int
    network: str
    speedup: float
    best_workers: int
    speedups: dict[int, float]
    growing_speedups: dict[int, float]
    exchanged_bytes: int

    @staticmethod
    def of(step: StepCost, workers: int, network: str) -> "Scaling":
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
        )

    def rows(self) -> list[tuple[str, str]]:
        best = self.best_workers
        advice = f"use up to {best:,} workers, for {self.speedups[best]:.2g}x: more do not pay"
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
            ("advice", advice if best > 1 else "stay on one machine"),
            ("workers", "one batch  a batch each"),
            *table,
        ]
