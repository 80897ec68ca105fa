"""`Run`: what came of training."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outsize.data.loading.report import LoaderReport
from outsize.memory.report import Report


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """The result of `fit`.

    Attributes:
        model: The trained model.
        losses: The loss of each step, from step 1.
        step: How many steps were taken.
        stop_reason: `"steps"`, `"epochs"` or `"interrupted"`. More reasons may be added.
        report: What the budget did.
        weights_path: The safetensors file of the model, if there was a `run_dir`.
        validation_losses: By the step after which each was taken: the last of each epoch, and of the run.
        loading: How long the training waited for data, and for which stage.
    """

    model: nn.Module = field(repr=False)
    losses: NDArray[np.float64] = field(repr=False)
    step: int
    stop_reason: str
    report: Report
    weights_path: Path | None
    validation_losses: dict[int, float] = field(default_factory=dict, repr=False)
    loading: LoaderReport = field(default_factory=LoaderReport, repr=False)
