"""A run's result, as the command prints it."""

import dataclasses
import json

from outsize.training.run import Run
from outsize.training.run_log import without_nan
from outsize.weights.averaging.files import Average


def average_as_text(result: Average) -> str:
    rows = {
        "averaged": f"{len(result.averaged):,} tensors of {len(result.correlations):,} models",
        "copied": result.copied and f"{len(result.copied):,} from the first",
        "correlation": f"{min(result.correlations):.3f} with the first, at least",
        "refreshed": result.refreshed and f"{result.refreshed:,} batch norms",
        "model": result.path,
    }
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items() if value)


def run_as_json(run: Run) -> str:
    plain = ("step", "stop_reason", "validation_losses", "validations", "best_step", "saving_seconds", "notes")
    result = {name: getattr(run, name) for name in plain} | {"losses": run.losses.tolist()}
    paths = {"weights_path": run.weights_path, "best_path": run.best_path}
    reports = {"report": dataclasses.asdict(run.report), "loading": dataclasses.asdict(run.loading)}
    result["ranks"] = list(map(dataclasses.asdict, run.ranks))
    return json.dumps(without_nan(result | {name: path and str(path) for name, path in paths.items()} | reports))
