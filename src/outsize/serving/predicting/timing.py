"""How fast a model predicts on each device that is here."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from outsize.memory.budget import BudgetOptions
from outsize.serving import batch_trees
from outsize.serving.exported import OnnxModel
from outsize.serving.loaded_model import LoadedModel
from outsize.serving.loading import predictor_for
from outsize.serving.predicting.inputs import Inputs
from outsize.serving.predicting.sizing import Sizer

_SECONDS, _LEAST_RUNS = 1.5, 3


@dataclass(frozen=True)
class Timing:
    """From the host to the host, with the job's transforms, and without reading files."""

    device: str
    median_ms: float
    worst_ms: float
    samples_a_second: float
    batch_size: int

    def __str__(self) -> str:
        one = f"one sample in {self.median_ms:,.2f} ms, at worst {self.worst_ms:,.2f}"
        return f"{self.device}: {one}; {self.samples_a_second:,.1f} a second in batches of {self.batch_size}"


def timings(predictor: LoadedModel, inputs: Any, budget_options: BudgetOptions, batch_size: int | None) -> list[Timing]:
    with closing(Inputs(inputs, predictor.card).chunks()) as chunks:
        one = next(chunks)[:1].inputs
    gpus = [torch.device("cuda", at) for at in range(torch.cuda.device_count())]
    found = []
    for device in [torch.device("cpu"), *gpus]:
        with budget_options._replace(device=device).budget() as scope:
            try:
                predictor = predictor_for(predictor, device, scope)
            except ValueError:
                if isinstance(predictor.model, OnnxModel):  # Its runtime has no CUDA.
                    continue
                raise
            with predictor.evaluating():
                (sizer := Sizer(scope, batch_size)).run(predictor.forward, one)
                batch = batch_trees.rows(one, [0] * (size := sizer.size_for(one)))
                alone = _seconds(predictor.forward, one)
                together = statistics.median(_seconds(predictor.forward, batch) if size > 1 else alone)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        found.append(
            Timing(f"{device} ({name})", 1e3 * statistics.median(alone), 1e3 * max(alone), size / together, size)
        )
    return found


def _seconds(forward: Callable[[Any], Any], inputs: Any) -> list[float]:
    """Without the first run, which chooses kernels."""
    found: list[float] = []
    while len(found) <= _LEAST_RUNS or sum(found[1:]) < _SECONDS:
        started = time.perf_counter()
        forward(inputs)
        found.append(time.perf_counter() - started)
    return found[1:]
