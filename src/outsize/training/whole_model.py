"""The model in its own library's format, which a run leaves beside its weights: `model.keras` or `pretrained/`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outsize.runtime.frameworks import framework_of
from outsize.training.learner import Learner
from outsize.training.library_losses import is_pretrained
from outsize.weights import run_folder

# `from_pretrained` would read those of an earlier step.
_OF_A_MODEL = ("config.json", "adapter_config.json", "adapter_model.safetensors", "model*.safetensors*")


def name_of(learner: Learner) -> str | None:
    """In the run's folder. A plain module of torch has none."""
    if not (learner.job.loss or learner.job.step) and is_pretrained(learner.model):
        return run_folder.PRETRAINED
    return framework_of(learner.model).model_file


def save(learner: Learner, path: Path, say: Callable[[str], None]) -> None:
    """A failure is told, and leaves no model of an earlier step to pass for this one."""
    try:
        if path.name == run_folder.PRETRAINED:
            _save_pretrained(learner, path)
        else:
            path.unlink(missing_ok=True)
            with learner.averaged():
                framework_of(learner.model).save(learner.model, path)
    except Exception as error:  # Such as a layer with no `get_config`.
        say(f"The model could not be saved as {path.suffix or path}, but `load_weights` reads the run: {error!s:.300}")


def _save_pretrained(learner: Learner, folder: Path) -> None:
    """With the tokenizer of its collator. What the user has added to the folder stays."""
    partial, tokenizer = (
        folder.with_name(f".{folder.name}"),
        getattr(learner.job.loading[0].collate_fn, "tokenizer", None),
    )
    parts: list[Any] = [learner.model, *[tokenizer] * (tokenizer is not None)]
    shutil.rmtree(partial, ignore_errors=True)
    for outdated in [each for pattern in _OF_A_MODEL for each in folder.glob(pattern)]:
        outdated.unlink()
    try:
        for part in parts:
            part.save_pretrained(partial)
        # Nothing opens the folder without its config, so that comes last.
        for file in sorted(filter(Path.is_file, partial.rglob("*")), key=lambda each: each.name in _OF_A_MODEL[:2]):
            (target := folder / file.relative_to(partial)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
