"""A job's data as it is outside of training: prepared, and not augmented."""

import dataclasses
from typing import Any

import torch

from outsize.data.arrays import read_in
from outsize.data.derandomizing.trials import derandomized, makes_the_task
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.loading.settings import Settings
from outsize.data.trees import input_of
from outsize.training.job import Job
from outsize.training.validating import evaluating

PLAIN_LOADING: dict[str, Any] = {
    "share": None,
    "lengths": None,
    "echo": 1,
    "feeders": (),
    "drop_last": False,
    "num_workers": 0,
    "keep": False,
    "shuffle": False,
    "is_evaluating": True,
}
_INEXACT = (
    "The `{}` both prepares and draws random numbers, and the two could not be told apart. Outside of training it is "
    "held to its mildest draw. Move what is random to `augment`."
)


def unaugmented(job: Job) -> Settings:
    """The validation's settings, or else the training's without `augment`."""
    return job.loading[1] or (job if job.augment is None else dataclasses.replace(job, augment=None)).loading[0]


def first_batch(settings: Settings, **changes: Any) -> Any:
    """Before the `batch_transform`. `None` if this process has no samples."""
    with loader_with(settings, **PLAIN_LOADING | {"batch_transform": None} | changes) as loader:
        return next(iter(loader), None)


def first_sample(settings: Settings, transform: Any = None) -> Any:
    found = first_batch(settings, transform=transform, batch_size=1, collate_fn=list, device=None)
    return found and read_in(found[0])


def without_randomness(
    settings: Settings, *, keeps_crops: bool = True, keeps_the_task: bool = False
) -> tuple[Settings, list[str]]:
    """With both transforms derandomized, and what the user should know of that."""
    notes = []
    for name in ("transform", "batch_transform"):
        if (transform := getattr(settings, name)) is None:
            continue
        size = settings.batch_size and min(settings.batch_size, 2)
        sample = first_sample(settings) if name == "transform" else first_batch(settings, batch_size=size)
        with evaluating(settings.batch_transform), torch.no_grad():
            if sample is None or (keeps_the_task and makes_the_task(transform, sample)):
                continue
            found = derandomized(transform, sample, keeps_crops=keeps_crops)
        changes: dict[str, Any] = {name: found.transform}
        settings = dataclasses.replace(settings, **changes)
        notes += [] if found.is_exact else [_INEXACT.format(name)]
    return settings, notes


def for_validation(job: Job, gpu: torch.device | None) -> tuple[Settings | None, list[str]]:
    """The settings to validate with, and notes. A `Loader` that has transforms of its own is taken as it is."""
    if (settings := job.loading[1]) is None:
        return None, []
    settings = dataclasses.replace(settings, device=gpu or settings.device)
    if isinstance(job.validation, Loader) and not _shares_a_transform(job, settings):
        return settings, []
    settings, notes = without_randomness(settings, keeps_the_task=True)
    if job.augment is not None and not isinstance(job.validation, Loader) and _may_differ_in_size(job, settings):
        settings = dataclasses.replace(settings, batch_size=1)
    return settings, notes


def _shares_a_transform(job: Job, validation: Settings) -> bool:
    training = settings_of(job.data) if isinstance(job.data, Loader) else job
    own = settings_of(job.validation) if isinstance(job.validation, Loader) else validation
    return own.transform is training.transform and own.batch_transform is training.batch_transform


def _may_differ_in_size(job: Job, validation: Settings) -> bool:
    """Whether it may be `augment` that gives the samples one size, as by cutting patches."""
    if validation.are_batches or validation.collate_fn or validation.samples.padding:
        return False
    samples = [first_sample(validation, each.transform) for each in (job.loading[0], validation)]
    return len({getattr(input_of(each), "shape", None) for each in samples}) > 1
