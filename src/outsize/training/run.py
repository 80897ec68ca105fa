"""`Run`: what came of training."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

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
    """

    model: nn.Module = field(repr=False)
    losses: NDArray[np.float64] = field(repr=False)
    step: int
    stop_reason: str
    report: Report
    weights_path: Path | None
