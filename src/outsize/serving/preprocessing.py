"""Taking an input through a job's own transforms, as its validation would."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outsize.data.arrays import read_in
from outsize.data.loading.loader import loader_with
from outsize.data.loading.settings import Settings
from outsize.data.sources import samples_of
from outsize.data.trees import copied
from outsize.serving import trees
from outsize.training.job import Job
from outsize.training.validating import evaluating

_PLAIN_LOADING: dict[str, Any] = {
    "share": None,
    "lengths": None,
    "echo": 1,
    "feeders": (),
    "drop_last": False,
    "num_workers": 0,
    "keep": False,
}


def input_of(sample: Any) -> Any:
    """A dict with no `input` is all input."""
    if isinstance(sample, Mapping):
        return sample.get("input", sample)
    return sample[0] if isinstance(sample, list | tuple) and not isinstance(sample[0], int | float) else sample


class Preprocessing:
    """The transforms expect whole samples, so each input is put into the place of that of one of the job's own.

    Attributes:
        template: That sample, before any transform.
    """

    def __init__(self, job: Job) -> None:
        self.settings = job.loading[1] or job.loading[0]
        bare = {"transform": None, "batch_transform": None, "device": None, "shuffle": False, "is_evaluating": True}
        with loader_with(self.settings, **_PLAIN_LOADING, **bare, batch_size=1, collate_fn=list) as loader:
            (sample,) = read_in(next(iter(loader)))
        self.template = trees.rows(sample, 0) if self.settings.are_batches else sample

    def example(self) -> Any:
        return trees.map_tensors(lambda each: each[None], input_of(self.template))

    def target(self) -> Tensor | None:
        template = self.template
        has_target = "target" in template if isinstance(template, Mapping) else input_of(template) is not template
        found = trees.map_tensors(torch.clone, template[self._key(1)]) if has_target else None
        return found if isinstance(found, Tensor) else None

    def sample(self, input: Any, target: Tensor | None = None) -> Any:
        """With the types that the job's data has. A mask that is not given is empty."""
        own = input_of(self.template)
        if own is self.template:
            return _like(own, input)
        sample = dict(self.template) if isinstance(self.template, Mapping) else list(self.template)
        sample[self._key(0)], mask = _like(own, input), self.target()
        if target is None and mask is not None and mask.dim() > 1 and isinstance(input, Tensor):
            sizes = dict(zip(own.shape, input.shape, strict=False))
            target = mask.new_zeros([sizes.get(size, size) for size in mask.shape])
        if target is not None:
            sample[self._key(1)] = _like(self.template[self._key(1)], target)
        return copied(sample if isinstance(sample, dict) else tuple(sample))

    def settings_for(self, samples: list[Any], like: Settings, **changes: Any) -> Settings:
        if like.are_batches:  # Its transform takes batches.
            samples = [trees.rows(each, None) for each in samples]
        source = dataclasses.replace(samples_of(samples), are_batches=like.are_batches)
        return dataclasses.replace(like, samples=source, **_PLAIN_LOADING | changes)

    def __call__(self, inputs: Any, device: torch.device | None) -> Any:
        samples = [self.sample(trees.rows(inputs, at)) for at in range(trees.row_count(inputs))]
        settings = self.settings_for(samples, self.settings, batch_size=len(samples), shuffle=False, device=device)
        with loader_with(settings) as loader, evaluating(settings.batch_transform):
            return input_of(next(iter(loader)))

    def _key(self, place: int) -> Any:
        return ("input", "target")[place] if isinstance(self.template, Mapping) else place


def _like(own: Any, value: Any) -> Any:
    if isinstance(own, Tensor) or not isinstance(value, Tensor):
        return value
    return value.item() if isinstance(own, int | float) else value.numpy()[()]
