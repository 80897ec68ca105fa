"""Taking inputs through what prepares a job's samples: its transforms, without their random parts."""

import dataclasses
import functools
import os
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.data.buffers import Buffers
from outsize.data.collating import Collation, Mismatch
from outsize.data.derandomizing.fixed_draw import EachAlone, FixedDraw
from outsize.data.derandomizing.library_steps import allowing_missing_keys
from outsize.data.formats.files import is_sample
from outsize.data.loading.settings import Settings
from outsize.data.loading.steps import Failure, SeedKeys, Step
from outsize.data.samples import copied, input_of, target_of, with_input, with_target
from outsize.data.sources import samples_of
from outsize.runtime.rng import Generators, generator_of
from outsize.runtime.trees import moved
from outsize.serving import batch_trees
from outsize.serving.geometry.grid_map import GridMap
from outsize.serving.geometry.locating import Locator, on_its_file
from outsize.training.evaluation_data import PLAIN_LOADING, first_sample, unaugmented, without_randomness
from outsize.training.job import Job
from outsize.training.validating import evaluating


class Prepared(NamedTuple):
    """A batch as the model takes it.

    Attributes:
        target: What has become of the masks that went along.
        samples: Before they were collated.
        maps: Where each lies on its input, if that is known already.
    """

    input: Any
    target: Any
    samples: list[Any]
    maps: list[GridMap] | None = None


class Preprocessing:
    """A job's transforms, as they are applied to new inputs.

    The transforms expect whole samples, so each input is put into the place of that of one of the job's own.

    Attributes:
        template: That sample, before any transform.
        takes_paths: Its input names a file, which the transform loads.
        keeps_crops: An input gets the size that it had in training, as a classifier may need.
    """

    def __init__(self, job: Job, device: torch.device | None = None, *, has_channels_last: bool = False) -> None:
        self._given, self._has_channels_last = dataclasses.replace(unaugmented(job), device=device), has_channels_last
        sample = first_sample(self._given)
        self.template = batch_trees.rows(sample, 0) if self._given.are_batches else sample
        own = input_of(self.template)
        self.takes_paths = isinstance(own, str | os.PathLike) and is_sample(os.fspath(own))
        has_masks = self.locator.has_mask if self.locator else isinstance(target_of(self.template), str | os.PathLike)
        self.keeps_crops = not (has_masks and (self.locator or self.takes_paths))

    def example(self) -> Any:
        return batch_trees.as_batch(input_of(self.template))

    def target(self) -> Tensor | None:
        found = batch_trees.as_tensors(copied(target_of(self.template)))
        return found if isinstance(found, Tensor) else None

    def sample(self, input: Any, target: Tensor | None = None, affine: Any = None) -> Any:
        """With the types that the job's data has."""
        sample = with_input(self.template, _like(input_of(self.template), input))
        if target is not None:
            sample = with_target(sample, _like(target_of(self.template), target))
        if isinstance(sample, dict) and affine is not None and "affine" in sample:
            sample = sample | {"affine": affine}
        if isinstance(sample, dict) and self.takes_paths and isinstance(sample.get("target"), str | os.PathLike):
            sample = {key: value for key, value in sample.items() if key != "target"}
        return copied(sample)

    def settings_for(self, samples: list[Any], like: Settings, **changes: Any) -> Settings:
        if like.are_batches:  # Its transform takes batches.
            samples = [batch_trees.rows(each, None) for each in samples]
        source = dataclasses.replace(samples_of(samples), are_batches=like.are_batches)
        plain: dict[str, Any] = PLAIN_LOADING | {"is_evaluating": like.is_evaluating}
        return dataclasses.replace(like, samples=source, **plain | changes)

    @functools.cached_property
    def settings(self) -> Settings:
        """With the transforms as they are applied."""
        settings, notes = without_randomness(self._given, keeps_crops=self.keeps_crops)
        for note in notes:
            warnings.warn(note, stacklevel=1)
        if self.takes_paths:
            return dataclasses.replace(settings, transform=allowing_missing_keys(settings.transform))
        return settings

    @functools.cached_property
    def _steps(self) -> dict[str, Step]:
        functions = {name: getattr(self.settings, name) for name in ("transform", "collate_fn")}
        return {name: Step(name, each, is_foreign=True) for name, each in functions.items() if each is not None}

    @functools.cached_property
    def locator(self) -> Locator | None:
        """`None` unless an input is one array."""
        if not isinstance(input := batch_trees.as_tensors(input_of(self.template)), Tensor):
            return None
        return Locator(input, self.target(), has_channels_last=self._has_channels_last)

    @property
    def is_idle(self) -> bool:
        return not self._steps and self.settings.batch_transform is None

    @functools.cached_property
    def _patch_shape(self) -> Any:
        """Of a prepared input, if a crop that was meant for training's patches may be left in the transforms."""
        own = self.settings
        is_fixed = isinstance(own.transform, FixedDraw) or isinstance(own.batch_transform, EachAlone)
        if self.keeps_crops or not self.locator or not is_fixed:
            return None
        example = batch_trees.rows(self.example(), 0)
        found = self._prepared([self.sample(example, self.locator.mask_for(example))], own.device)
        return getattr(found.input, "shape", None)

    def leave_out_crops(self) -> bool:
        """For a model that gives a value for each point. Whether that is new."""
        if not self.keeps_crops:
            return False
        self.keeps_crops = False
        for name in ("settings", "_steps", "_patch_shape"):
            vars(self).pop(name, None)
        return True

    def __call__(self, inputs: Any, device: torch.device | None, affines: list[Any] | None = None) -> Prepared:
        rows = [batch_trees.rows(inputs, at) for at in range(batch_trees.row_count(inputs))]
        masks = [self.locator.mask_for(each) if self.locator else None for each in rows]
        affines = affines or [None] * len(rows)
        found = self._prepared(list(map(self.sample, rows, masks, affines)), device)
        if not self._patch_shape or not self.locator or found.input.shape[1:] != self._patch_shape[1:]:
            return found
        prepares = [functools.partial(self._one, affine=each, device=device) for each in affines]
        wholes = list(map(self.locator.stitched, rows, found.input, prepares))
        if not any(wholes):
            return found
        if not all(wholes):
            raise Mismatch((), 0, "is cut in one and not in the other")
        return Prepared(
            torch.stack([each[0] for each in wholes if each]), None, [], [each[1] for each in wholes if each]
        )

    def locate(
        self, input: Any, prepared: Prepared, at: int, affine: Any, device: torch.device | None
    ) -> GridMap | None:
        """Where a batch's sample lies on the `input` that it was made of, or on the file that this names."""
        if prepared.maps:
            return prepared.maps[at]
        tracked = input_of(prepared.samples[at])
        if self.takes_paths:
            return on_its_file(tracked)
        if not self.locator:
            return None
        mask = prepared.target[at] if isinstance(prepared.target, Tensor) and prepared.target.dim() else None
        if affine is None and isinstance(self.template, dict):
            affine = self.template.get("affine")  # As `sample` leaves it.
        of_monai, prepare = (
            self.locator.by_affine(input, tracked, affine),
            functools.partial(self._one, affine=affine, device=device),
        )
        return self.locator.locate(input, prepared.input[at], of_monai, mask, prepare)

    def _one(self, input: Tensor, mask: Tensor | None, affine: Any, device: torch.device | None) -> tuple[Any, Any]:
        found = self._prepared([self.sample(input, mask, affine)], device)
        return found.input[0], found.target[0] if isinstance(found.target, Tensor) else None

    def _prepared(self, samples: list[Any], device: torch.device | None) -> Prepared:
        are_batches = self._given.are_batches
        samples = self._run("transform", [batch_trees.rows(each, None) for each in samples] if are_batches else samples)
        if "collate_fn" in self._steps:
            (batch,) = self._run("collate_fn", [samples])
        else:
            collation = Collation(samples, Buffers(pinned=False), are_batches=are_batches)
            for copy in collation.copies:
                copy()
            batch = collation.batch
        batch = moved(batch, device)
        if (transform := self.settings.batch_transform) is not None:
            generators = Generators.of_data(transform, generator_of(device))
            with evaluating(transform), generators.seeded("predicting"):
                batch = transform(batch)
        input = input_of(batch)
        return Prepared(input.as_subclass(Tensor) if isinstance(input, Tensor) else input, target_of(batch), samples)

    def _run(self, name: str, values: list[Any]) -> list[Any]:
        if name not in self._steps:
            return values
        zeros = [0] * len(values)  # No result follows from a sample's place.
        results, _ = self._steps[name].run(values, SeedKeys("predicting", zeros, zeros), owns_generators=True)
        for failure in (each for each in results if type(each) is Failure):
            failure.error.add_note(f"This happened in the job's `{name}`, which prepares the inputs.")
            raise failure.error
        return results


def _like(own: Any, value: Any) -> Any:
    if isinstance(value, str | bytes):
        text = value.decode() if isinstance(value, bytes) and not isinstance(own, bytes) else value
        return text.encode() if isinstance(own, bytes) and isinstance(text, str) else text
    if isinstance(own, Tensor) or not isinstance(value, Tensor):
        return value
    return value.item() if isinstance(own, int | float) else np.asarray(value)[()]
