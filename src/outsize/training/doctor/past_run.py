"""Judging a run by its log: has the model learned too little, or the training data too well?"""

import bisect
import math
from pathlib import Path

import numpy as np

from outsize.training.doctor.findings import Finding, Findings
from outsize.training.run_log import read_log
from outsize.weights.errors import RunFolderError
from outsize.weights.run_folder import LOG

_LEAST_VALIDATIONS = 3


def judge_run(run_dir: Path) -> Findings:
    steps, losses, held_out, cause = _read(run_dir)
    if cause:
        return Findings([Finding("non-finite", cause, "Give `doctor` the job, to find out why.")])
    if len(held_out) < _LEAST_VALIDATIONS or len(steps) < 2:
        return Findings(
            notes=[f"To judge the fit, a run needs {_LEAST_VALIDATIONS} validations. It has {len(held_out)}."]
        )

    def training(start: float, stop: float) -> float:
        """The mean over the lines that cover these steps."""
        span = slice(min(bisect.bisect_right(steps, start), len(steps) - 1), bisect.bisect_left(steps, stop) + 1)
        return float(np.average(losses[span], weights=np.diff([0, *steps])[span]))

    end, best_step = max(held_out), min(held_out, key=held_out.__getitem__)
    first, earlier, last = losses[0], training(0.5 * end, 0.75 * end), training(0.75 * end, end)
    best, latest = held_out[best_step], held_out[end]
    seen = f"The training loss went from {first:.3g} to {last:.3g}. The validation loss is {latest:.3g}"

    has_turned = latest > best + 0.1 * abs(best) and last < 0.9 * training(best_step - 1, best_step)
    if latest > last + 0.5 * abs(last) and (has_turned or latest - last > 0.25 * abs(first - last)):
        fix = (
            "More data or augmentation helps most. Otherwise try a smaller model, weight decay or dropout, and not a "
            "larger model. `patience` stops in time, and best.safetensors has the best weights."
        )
        return Findings([Finding("overfitting", f"{seen}, and was best at step {best_step:,}, with {best:.3g}.", fix)])
    is_falling = last < earlier - 0.03 * abs(earlier)
    if first > 0 and last > (0.6 if is_falling or latest > 1.15 * last else 0.25) * first:
        fit_options = "It is still falling" if is_falling else "It has levelled off"
        fix = (
            "Train for longer first, and then try a larger model."
            if is_falling
            else "Try a larger model, or less regularisation."
        )
        message = f"{seen}. So the model does not even fit the data that it trains on. {fit_options}."
        return Findings([Finding("underfitting", message, f"{fix} More data or a smaller model will not help.")])
    return Findings(notes=[f"{seen}. The size of the model suits the data." + " It is still learning." * is_falling])


def _read(run_dir: Path) -> tuple[list[int], list[float], dict[int, float], str | None]:
    if not (run_dir / LOG).is_file():
        raise RunFolderError(f"{run_dir} has no {LOG}, so it is not the folder of a run. Give the `run_dir` of `fit`.")
    losses, held_out, cause = {}, {}, None
    try:
        for line in read_log(run_dir):
            if line["event"] == "steps" and line["loss"] is not None:
                losses[int(line["step"])] = float(line["loss"])
            elif line["event"] == "validation" and "loss" in line["metrics"]:
                held_out[int(line["step"])] = math.inf if (loss := line["metrics"]["loss"]) is None else float(loss)
            cause = line.get("cause")
    except (KeyError, TypeError, ValueError):
        raise RunFolderError(f"{run_dir / LOG} is not a log of outsize. Give the `run_dir` of `fit`.") from None
    return list(losses), list(losses.values()), held_out, cause
