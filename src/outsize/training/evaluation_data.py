"""A job's data as it is outside of training: prepared, and not augmented."""

import dataclasses
import itertools
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import DataLoader

from outsize.data.affines import as_given
from outsize.data.arrays import read_in
from outsize.data.derandomizing.fixed_draw import EachAlone, FixedDraw
from outsize.data.derandomizing.trials import derandomized, makes_the_task, sample_to_try
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.loading.settings import Settings
from outsize.data.samples import input_of, size_of
from outsize.training.job import Job
from outsize.training.validating import evaluating

PLAIN_LOADING: dict[str, Any] = {
    "share": None,
    "draws": None,
    "lengths": None,
    "echo": 1,
    "feeders": (),
    "drop_last": False,
    "num_workers": 0,
    "keep": False,
    "shuffle": False,
    "is_evaluating": True,
}
_MOST_TRIED, _BYTES_TO_TRY = 32, 2**25
_INEXACT = (
    "The `{}` both prepares and draws random numbers, and the two could not be told apart. Outside of training it is "
    "held to its mildest draw. Move what is random to `augment`."
)


def unaugmented(job: Job) -> Settings:
    """The validation's settings, or else the training's without `augment`."""
    return job.loading[1] or (job if job.augment is None else dataclasses.replace(job, augment=None)).loading[0]


def first_sample(settings: Settings, transform: Any = None) -> Any:
    with closing(_samples(settings, transform)) as samples:
        return next(samples, None)


def _samples(settings: Settings, transform: Any = None) -> Generator[Any, None, None]:
    with closing(_batches(settings, transform=transform, collate_fn=list, device=None)) as batches:
        yield from (read_in(each[0]) for each in batches)


def _batches(settings: Settings, **changes: Any) -> Generator[Any, None, None]:
    """The first few, of one sample each and before the `batch_transform`."""
    plain = PLAIN_LOADING | {"batch_transform": None, "batch_size": 1}
    with loader_with(settings, **plain | changes) as loader:
        nbytes = 0
        for batch in itertools.islice(loader, _MOST_TRIED):
            yield batch
            if (nbytes := nbytes + size_of(batch)) > _BYTES_TO_TRY:
                return


def without_randomness(
    settings: Settings, *, keeps_crops: bool = True, keeps_the_task: bool = False
) -> tuple[Settings, list[str]]:
    """With both transforms derandomized, and what the user should know of that."""
    notes = []
    for name in ("transform", "batch_transform"):
        if (transform := getattr(settings, name)) is None:
            continue
        samples = _samples(settings) if name == "transform" else _batches(settings)
        with evaluating(settings.batch_transform), torch.no_grad(), closing(samples):
            sample = sample_to_try(transform, samples)
            if sample is None or (keeps_the_task and makes_the_task(transform, sample)):
                continue
            found, is_exact = derandomized(transform, sample, keeps_crops=keeps_crops)
        is_of_batches = name == "batch_transform" and isinstance(found, FixedDraw)
        changes: dict[str, Any] = {name: EachAlone(found) if is_of_batches else found}  # type: ignore[arg-type]
        settings = dataclasses.replace(settings, **changes)
        notes += [] if is_exact else [_INEXACT.format(name)]
    return settings, notes


def for_validation(job: Job, gpu: torch.device | None) -> tuple[Settings | None, list[str]]:
    """The settings to validate with, and notes. A `Loader` that has transforms of its own is taken as it is."""
    if (settings := job.loading[1]) is None:
        return None, []
    settings = dataclasses.replace(settings, device=gpu or settings.device)
    if isinstance(job.validation, Loader) and not _shares_a_transform(job, settings):
        return settings, []
    settings, notes = without_randomness(settings, keeps_the_task=True)
    # A model sees the padding, so a sample's scores would depend on which other shares its batch.
    is_padded = settings.samples.padding and not settings.are_batches and not isinstance(job.validation, DataLoader)
    if not isinstance(job.validation, Loader) and (is_padded or _may_differ_in_size(job, settings)):
        settings = dataclasses.replace(settings, batch_size=1)
    return settings, notes


def _shares_a_transform(job: Job, validation: Settings) -> bool:
    training = settings_of(job.data) if isinstance(job.data, Loader) else job
    own = settings_of(job.validation) if isinstance(job.validation, Loader) else validation
    return as_given(own.transform) is as_given(training.transform) and own.batch_transform is training.batch_transform


def _may_differ_in_size(job: Job, validation: Settings) -> bool:
    """Whether it may be `augment` that gives the samples one size, as by cutting patches."""
    if job.augment is None or validation.are_batches or validation.collate_fn or validation.samples.padding:
        return False
    samples = [first_sample(validation, each.transform) for each in (job.loading[0], validation)]
    return len({getattr(input_of(each), "shape", None) for each in samples}) > 1
