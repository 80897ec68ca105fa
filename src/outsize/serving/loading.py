"""From a run folder or a file to a model in memory."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from outsize.memory.budget import Budget
from outsize.runtime import frameworks
from outsize.serving.exported import CARD_VERSION, ExportedProgram, OnnxModel
from outsize.serving.loaded_model import LoadedModel
from outsize.training.attributes import saving
from outsize.training.card import Card
from outsize.training.job import Job
from outsize.training.job_file import job_without_training
from outsize.training.model_setup import place_on_gpu, prepared_model
from outsize.training.seeding import seeded
from outsize.weights import run_folder, safetensors_file
from outsize.weights.errors import WeightsError
from outsize.weights.loading import load_weights
from outsize.weights.model_state import STEP
from outsize.weights.sources import file_for

_TRUST = "trust_code=True (--trust-code)"
Loaded = TypeVar("Loaded", bound=LoadedModel)
Model = LoadedModel | Callable[..., Any] | str | os.PathLike[str]


def open_model(
    kind: type[Loaded],
    path: str | os.PathLike[str],
    scope: Budget,
    named: torch.device | None = None,
    *,
    job: Job | None = None,
    model: nn.Module | None = None,
    trust_code: bool = False,
) -> Loaded:
    """As `load`, inside a budget that has been entered."""
    if not (path := Path(path).expanduser()).exists():
        raise WeightsError(f"{path} does not exist. Check the path.")
    if path.suffix in (".onnx", ".pt2"):
        return _exported(kind, path, job, named, trust_code=trust_code)
    card = Card.read(path if path.is_dir() else path.parent)
    if job is None and model is None and trust_code and card.job_file:
        job = _job_at(Path(card.job_file))
    if job is None and card.has_transform and model is None:
        raise _needs_code(path, card)
    if job is not None:
        own = Card.of(job)
        stored = {name: value for name in ("classes", "opening", "table") if (value := getattr(card, name))}
        card = dataclasses.replace(own, **stored)
    if model is None and job is not None:
        with seeded(job.seed):
            model = prepared_model(job, scope, named)[0]
    model = _whole_model(path, card) if model is None else model
    file = weights_in(path)
    load_weights(model, file)
    gpu = _placed(model, named, scope)
    saving.give_to_the_model(model, saving.changes_for(file), gpu)
    return kind(model.eval(), card, job, gpu, version_of(file))


def predictor_for(model: Model, device: torch.device | None, scope: Budget, *, trust_code: bool = False) -> LoadedModel:
    if isinstance(model, str | os.PathLike):
        return open_model(LoadedModel, model, scope, device, trust_code=trust_code)
    if isinstance(model, LoadedModel):
        if device and device != (model.device or torch.device("cpu")):
            if isinstance(model.model, OnnxModel):
                model.model = OnnxModel(model.model.source, device)
            model.device = _placed(model.model, device, scope)
        return model
    if not callable(model):
        raise TypeError(f"The model is a module, a function or a path, not an object of type {type(model).__name__}.")
    return LoadedModel(model, device=_placed(model, device, scope))


def weights_in(path: Path) -> Path:
    return path / run_folder.BEST if (path / run_folder.BEST).is_file() else file_for(path)


def version_of(file: Path) -> str:
    return safetensors_file.File(file).metadata.get(STEP, "1") if file.suffix == ".safetensors" else "1"


def _placed(model: Any, named: torch.device | None, scope: Budget) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None if isinstance(model, OnnxModel) else named
    if named and named.type == "cpu":
        model.to(named)
    return place_on_gpu(model, named, scope.device)


def _exported(
    kind: type[Loaded], path: Path, job: Job | None, device: torch.device | None, *, trust_code: bool
) -> Loaded:
    if path.suffix == ".pt2" and not trust_code:
        raise WeightsError(f"Reading {path} unpickles parts of it, which can run code. If you trust it, say {_TRUST}.")
    model = OnnxModel(path, device) if path.suffix == ".onnx" else ExportedProgram(path, device)
    if model.card.get("version", 1) not in (1, CARD_VERSION):
        raise WeightsError(f"{path} was exported by a newer outsize. Upgrade, or export it again.")
    names = ("classes", "opening", "has_transform", "table", "has_pack_transform")
    card = Card(**{name: model.card[name] for name in names if name in model.card})
    return kind(model, card, job, device=device if path.suffix == ".pt2" else None)


def _job_at(file: Path) -> Job:
    advice = "Give the `job` (--job) or the `model`."
    if not file.is_file():
        raise WeightsError(f"The run's job was defined in {str(file)!r}, which is not here. {advice}")
    if (job := job_without_training(file)) is None:
        raise WeightsError(f"{file} has no `job` at its top level, outside any function. {advice}")
    return job


def _whole_model(path: Path, card: Card) -> nn.Module:
    """From a file in a framework's own format, which needs no code of the user's."""
    for framework in frameworks.installed():
        file = path / str(framework.model_file) if path.is_dir() else path
        if framework.model_file and file.suffix == Path(framework.model_file).suffix and file.is_file():
            try:
                return framework.load_model(file)
            except WeightsError as error:
                raise WeightsError(error.cause, str(_needs_code(path, card))) from None
    raise _needs_code(path, card)


def _needs_code(path: Path, card: Card) -> WeightsError:
    way = f"To run {card.job_file!r}, where its job was defined, say {_TRUST}. Or give" if card.job_file else "Give"
    return WeightsError(f"{path} has weights, and they need code. {way} the `job` (--job) or the `model`.")
