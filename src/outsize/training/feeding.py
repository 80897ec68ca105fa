"""A job's data as loaders: one to train on, and one to validate on."""

import dataclasses
from typing import Any

from outsize.data.loading.loader import Loader, settings_of
from outsize.data.loading.settings import Settings
from outsize.data.sources import samples_of

_FOR_VALIDATION: dict[str, Any] = {"drop_last": False, "echo": 1, "feeders": (), "is_evaluating": True}


def training_settings(data: Any, options: dict[str, Any], defaults: dict[str, Any]) -> Settings:
    if not isinstance(data, Loader):
        settings = settings_of(Loader(data, **options))
    elif twice := [name for name in options if name != "seed" and options[name] != defaults[name]]:
        raise TypeError(f"`data` is a Loader, so give `{twice[0]}` to that and not to the job.")
    else:
        settings = settings_of(data)
    if not settings.samples.stream and not len(settings.samples):
        raise ValueError("`data` has no samples. Check the path or the filter that made it.")
    return settings


def with_validation(settings: Settings, validation: Any) -> tuple[Settings, Settings | None]:
    """A share is the same samples in every run with that seed, and none of them is trained on."""
    if validation is None:
        return settings, None
    if isinstance(validation, Loader):
        return settings, dataclasses.replace(settings_of(validation), **_FOR_VALIDATION)
    evaluating = dataclasses.replace(settings, shuffle=False, **_FOR_VALIDATION)
    if not isinstance(validation, int | float):
        samples = samples_of(validation)
        if not samples.stream and not len(samples):
            raise ValueError("`validation` has no samples. Check the path or the filter that made it.")
        return settings, dataclasses.replace(evaluating, samples=samples, lengths=None, keep="auto")
    if not 0 < validation < 1:
        raise ValueError(f"`validation` is a share above 0 and below 1, or data of its own, not {validation!r}.")
    if settings.samples.stream or settings.samples.are_batches:
        raise ValueError("No share can be held out of a stream or a PyDataset. Give `validation` data of its own.")
    if (held_out := max(1, round(validation * (total := len(settings.samples))))) >= total:
        raise ValueError(f"Holding out {validation:.0%} of {total} samples leaves none to train on.")
    training = dataclasses.replace(settings, share=range(held_out, total))
    return training, dataclasses.replace(evaluating, share=range(held_out))
