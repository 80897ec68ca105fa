"""A job's data as loaders: one to train on, and one to validate on."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from outsize.data.affines import as_given, with_affine
from outsize.data.loading.loader import Loader, settings_of
from outsize.data.loading.sampling import options_of
from outsize.data.loading.settings import Settings
from outsize.data.sources import samples_of
from outsize.data.wrappers import classes_within, cropped_in_the_middle, numbered_as
from outsize.nn.augment import Augment

_FOR_VALIDATION: dict[str, Any] = {"drop_last": False, "echo": 1, "feeders": (), "is_evaluating": True}


def training_settings(data: Any, options: dict[str, Any], defaults: dict[str, Any]) -> Settings:
    if isinstance(data, DataLoader):
        own: dict[str, Any] = options | {"shuffle": False} | options_of(data)
        if twice := [name for name in ("batch_size", "collate_fn", "shuffle") if options[name] != defaults[name]]:
            raise TypeError(f"`data` is a DataLoader, so give `{twice[0]}` to that and not to the job.")
        settings = settings_of(Loader(**own))
    elif not isinstance(data, Loader):
        settings = settings_of(Loader(data, **options))
    elif twice := [name for name in options if name != "seed" and options[name] != defaults[name]]:
        raise TypeError(f"`data` is a Loader, so give `{twice[0]}` to that and not to the job.")
    else:
        settings = settings_of(data)
    if not settings.samples.stream and not len(settings.samples):
        raise ValueError("`data` has no samples. Check the path or the filter that made it.")
    return settings


@dataclasses.dataclass(frozen=True, eq=False)
class _Augmented:
    """A transform, and then the job's `augment`."""

    transform: Callable[[Any], Any]
    augment: Callable[[Any], Any]

    def __call__(self, sample: Any) -> Any:
        return self.augment(self.transform(sample))


def with_augment(settings: Settings, augment: Callable[[Any], Any] | None) -> Settings:
    if augment is None:
        return settings
    if settings.feeders:
        raise TypeError("The Loader's feeders do not know the job's `augment`. Give `fit` the `feeders` instead.")
    name = "batch_transform" if isinstance(augment, Augment) else "transform"
    own, augment = getattr(settings, name), with_affine(augment)
    changes: dict[str, Any] = {name: augment if own is None else _Augmented(own, augment)}
    return dataclasses.replace(settings, **changes)


def with_validation(settings: Settings, validation: Any) -> tuple[Settings, Settings | None]:
    """A share is the same samples in every run with that seed, and none of them is trained on."""
    if validation is None:
        return settings, None
    if isinstance(validation, Loader):
        return settings, _like_the_training(dataclasses.replace(settings_of(validation), **_FOR_VALIDATION), settings)
    if isinstance(validation, DataLoader):
        own = settings_of(Loader(**options_of(validation)))
        changes = {name: getattr(own, name) for name in ("samples", "batch_size", "collate_fn", "draws")}
        changes |= {"shuffle": False, "lengths": None} | _FOR_VALIDATION
        return settings, _like_the_training(dataclasses.replace(settings, **changes), settings)
    evaluating = dataclasses.replace(settings, shuffle=False, draws=None, **_FOR_VALIDATION)
    if not isinstance(validation, int | float):
        samples = samples_of(validation)
        if not samples.stream and not len(samples):
            raise ValueError("`validation` has no samples. Check the path or the filter that made it.")
        own = dataclasses.replace(evaluating, samples=samples, lengths=None, keep="auto")
        return settings, _like_the_training(own, settings)
    if not 0 < validation < 1:
        raise ValueError(f"`validation` is a share above 0 and below 1, or data of its own, not {validation!r}.")
    if settings.samples.stream or settings.samples.are_batches:
        raise ValueError("No share can be held out of a stream or a PyDataset. Give `validation` data of its own.")
    if (held_out := max(1, round(validation * (total := len(settings.samples))))) >= total:
        raise ValueError(f"Holding out {validation:.0%} of {total} samples leaves none to train on.")
    training = dataclasses.replace(settings, share=range(held_out, total))
    return training, _reading(dataclasses.replace(evaluating, share=range(held_out)), settings.samples.source)


def _like_the_training(validation: Settings, training: Settings) -> Settings:
    """With the training's numbers for the classes. Data that lacks a class would have numbered the rest anew."""
    source, found = validation.samples.source, classes_within(training.samples.source)
    return _reading(validation, numbered_as(source, found[0]) if len(found) == 1 else source)


def _reading(validation: Settings, source: Any) -> Settings:
    """From that source, with what is random in training alone switched off."""
    if isinstance(module := as_given(validation.transform), nn.Module):
        # A copy on the same tensors, since the training's workers go on with the module itself.
        shared = {id(each): each for each in (*module.parameters(), *module.buffers())}
        validation = dataclasses.replace(validation, transform=with_affine(copy.deepcopy(module, shared).eval()))
    if (source := cropped_in_the_middle(source)) is validation.samples.source:
        return validation
    samples = dataclasses.replace(samples_of(source), chooser=validation.samples.chooser)
    return dataclasses.replace(validation, samples=samples)
