"""What a step costs one worker, as measured, and what the network adds to that."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# From one process to another in a data centre, through both kernels.
_USUAL_LATENCY = 1e-4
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


class DealtCost(NamedTuple):
    """One worker's part of a step on one sample, with the messages that it waits for one after the other."""

    seconds: float
    sent_bytes: int
    hops: int


@dataclass(frozen=True)
class StepCost:
    """The measured cost of a step.

    Attributes:
        by_samples: The seconds of one of several workers for that many, with nothing to wait for.
        calls: Among the workers, of which `buckets` carry gradients.
        overlaps: Gradients are sent during the backward pass, since the model has no batch norm.
        layers: That have weights.
        dealt: By the number of workers that share one sample.
    """

    batch_size: int
    alone_seconds: float
    by_samples: dict[int, float]
    gradient_bytes: int
    calls: int
    buckets: int
    overlaps: bool
    is_on_gpu: bool
    layers: int = 1
    dealt: dict[int, DealtCost] = field(default_factory=dict)

    def seconds(self, workers: int, samples: int, network: Network) -> float:
        if workers == 1:
            return self.alone_seconds
        computing = self.computing_seconds(samples)
        return computing + self.exchange_seconds(workers, computing, network)

    def computing_seconds(self, samples: int) -> float:
        sizes = sorted(self.by_samples)
        return float(np.interp(samples, sizes, np.maximum.accumulate([self.by_samples[each] for each in sizes])))

    def exchange_seconds(self, workers: int, computing: float, network: Network) -> float:
        """What summing the gradients adds to a step."""
        sending = 2 * (workers - 1) / workers * self.gradient_bytes / network.bytes_per_second
        hidden = min(sending, _BACKWARD_SHARE * computing) * (1 - 1 / max(1, self.buckets)) * self.overlaps
        hops = 2 * (math.log2(workers) if self.is_on_gpu else workers - 1)  # NCCL's tree, or gloo's ring.
        return sending - hidden + self.calls * hops * network.latency
