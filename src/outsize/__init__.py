"""Train what doesn't fit: state a memory limit, and an unedited PyTorch model trains inside it."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outsize import data
    from outsize import kernel as kernel
    from outsize import spark as spark
    from outsize.data.loading.loader import Loader
    from outsize.memory.budget import budget
    from outsize.memory.errors import BudgetError
    from outsize.memory.tiling.axes import register_tiling
    from outsize.nn.augment import Augment
    from outsize.nn.ragged import ragged
    from outsize.parallel.data_parallel.custom_loop import replicas
    from outsize.parallel.data_parallel.diloco import diloco
    from outsize.parallel.errors import RankError
    from outsize.parallel.pipeline.units import branches
    from outsize.serving.comparing.compare import Comparison, compare
    from outsize.serving.errors import ExportError
    from outsize.serving.exporting.export import export
    from outsize.serving.exporting.exporter import Export
    from outsize.serving.predicting.predict import predict
    from outsize.serving.predictor import Predictor, load
    from outsize.training.callbacks import Callback
    from outsize.training.job import Job
    from outsize.training.preview import Preview
    from outsize.training.run import Run
    from outsize.weights.averaging.files import Average
    from outsize.weights.errors import WeightsError
    from outsize.weights.exchange.exchange import Exchange
    from outsize.weights.exchange.versions import Version
    from outsize.weights.loading import load_weights
    from outsize.workflows.average import average
    from outsize.workflows.doctor import doctor
    from outsize.workflows.fit import fit
    from outsize.workflows.mining.mine import mine
    from outsize.workflows.plan import plan
    from outsize.workflows.plan_result import Plan
    from outsize.workflows.population.population import population
    from outsize.workflows.population.result import Population

__all__ = [
    "Augment",
    "Average",
    "BudgetError",
    "Callback",
    "Comparison",
    "Exchange",
    "Export",
    "ExportError",
    "Job",
    "Loader",
    "Plan",
    "Population",
    "Predictor",
    "Preview",
    "RankError",
    "Run",
    "Version",
    "WeightsError",
    "average",
    "branches",
    "budget",
    "compare",
    "data",
    "diloco",
    "doctor",
    "export",
    "fit",
    "load",
    "load_weights",
    "mine",
    "plan",
    "population",
    "predict",
    "ragged",
    "register_tiling",
    "replicas",
]

# Each name is imported on first use, so that `outsize --help` does not wait for torch.
_HOMES = {
    "Augment": "outsize.nn.augment",
    "Average": "outsize.weights.averaging.files",
    "BudgetError": "outsize.memory.errors",
    "Callback": "outsize.training.callbacks",
    "Comparison": "outsize.serving.comparing.compare",
    "Exchange": "outsize.weights.exchange.exchange",
    "Export": "outsize.serving.exporting.exporter",
    "ExportError": "outsize.serving.errors",
    "Job": "outsize.training.job",
    "Loader": "outsize.data.loading.loader",
    "Plan": "outsize.workflows.plan_result",
    "Population": "outsize.workflows.population.result",
    "Predictor": "outsize.serving.predictor",
    "Preview": "outsize.training.preview",
    "RankError": "outsize.parallel.errors",
    "Run": "outsize.training.run",
    "Version": "outsize.weights.exchange.versions",
    "WeightsError": "outsize.weights.errors",
    "average": "outsize.workflows.average",
    "branches": "outsize.parallel.pipeline.units",
    "budget": "outsize.memory.budget",
    "compare": "outsize.serving.comparing.compare",
    "diloco": "outsize.parallel.data_parallel.diloco",
    "doctor": "outsize.workflows.doctor",
    "export": "outsize.serving.exporting.export",
    "fit": "outsize.workflows.fit",
    "load": "outsize.serving.predictor",
    "load_weights": "outsize.weights.loading",
    "mine": "outsize.workflows.mining.mine",
    "plan": "outsize.workflows.plan",
    "population": "outsize.workflows.population.population",
    "predict": "outsize.serving.predicting.predict",
    "ragged": "outsize.nn.ragged",
    "register_tiling": "outsize.memory.tiling.axes",
    "replicas": "outsize.parallel.data_parallel.custom_loop",
}


if sys.platform == "win32":
    # Torch's allocator there keeps freed memory. It reads this as it loads, here and in every child process.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "0")


def __getattr__(name: str) -> Any:
    if name in ("data", "kernel", "spark"):
        return importlib.import_module(f"outsize.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext outsize` calls."""
    importlib.import_module("outsize.memory.magic").CellBudget(shell)


def __dir__() -> list[str]:
    return __all__
