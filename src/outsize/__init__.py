"""Train what doesn't fit: state a memory limit, and an unedited PyTorch model trains inside it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outsize.memory.budget import budget
    from outsize.memory.errors import BudgetError
    from outsize.training.job import Job
    from outsize.training.run import Run
    from outsize.workflows.fit import fit
    from outsize.workflows.plan import plan
    from outsize.workflows.plan_result import Plan

__all__ = ["BudgetError", "Job", "Plan", "Run", "budget", "fit", "plan"]

# Each name is imported on first use, so that `outsize --help` does not wait for torch.
_HOMES = {
    "BudgetError": "outsize.memory.errors",
    "Job": "outsize.training.job",
    "Plan": "outsize.workflows.plan_result",
    "Run": "outsize.training.run",
    "budget": "outsize.memory.budget",
    "fit": "outsize.workflows.fit",
    "plan": "outsize.workflows.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
