"""`Run`: what came of training."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn

from outsize.data.loading.report import LoaderReport
from outsize.memory.report import Report
from outsize.runtime.notebooks import ShownAsPrinted
from outsize.training.attributes.tracking import Change
from outsize.training.strategy import Rank

_MOST_METRICS = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class Run(ShownAsPrinted):
    """The result of `fit`.

    Attributes:
        model: The trained model.
        losses: The loss of each step, from step 1 even after a resume.
        step: How many steps were taken.
        stop_reason: `"steps"`, `"epochs"`, `"time"`, `"patience"`, `"interrupted"` or `"non-finite"`. More may come.
        report: What the budget did.
        weights_path: The safetensors file of the model, if there was a `run_dir` and it could be saved. After a loss
            that is not finite, that of the last good checkpoint.
        validation_losses: By the step after which each was taken: each that was due, and the last of the run.
        loading: How long the training waited for data, and for which stage.
        validations: Likewise by step: the loss, its parts and the metrics.
        best_step: That of the best validation.
        best_path: Its weights, if there was a `run_dir`.
        saving_seconds: What this call spent on checkpoints.
        ranks: What each process did, if there were several. `report` and `loading` are then the first one's.
        notes: What went wrong or was out of the ordinary, as it was said on stderr.
    """

    model: nn.Module = field(repr=False)
    losses: NDArray[np.float64] = field(repr=False)
    step: int
    stop_reason: str
    report: Report
    weights_path: Path | None
    validation_losses: dict[int, float] = field(default_factory=dict, repr=False)
    loading: LoaderReport = field(default_factory=LoaderReport, repr=False)
    validations: dict[int, dict[str, float]] = field(default_factory=dict, repr=False)
    best_step: int | None = None
    best_path: Path | None = None
    saving_seconds: float = field(default=0.0, repr=False)
    notes: list[str] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list, repr=False)
    # What training has changed besides the weights, for a process that has to hand the model on.
    _changes: list[Change] = field(default_factory=list, repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The loss, its parts and the metrics of the last validation. Empty if there was none."""
        return next(reversed(self.validations.values()), {})

    def __str__(self) -> str:
        metrics = list(self.metrics.items())[:_MOST_METRICS]
        rows = {
            "stopped": f"after step {self.step} ({self.stop_reason})",
            "loss": f"{self.losses[0]:.4g} at first, {self.losses[-1]:.4g} at last" if self.step else None,
            "validation": ", ".join(f"{name} {value:.4g}" for name, value in metrics),
            "model": self.weights_path,
            "best": self.best_path and f"{self.best_path}, of step {self.best_step}",
        }
        lines = [f"{name:<12} {value}" for name, value in rows.items() if value]
        return "\n".join([*lines, str(self.report), str(self.loading)])
