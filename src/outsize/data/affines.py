"""Keeping a scan's affine true through a transform, for MONAI's steps and for `Augment`."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.data.monai_masks import GIVE_A_CHANNEL
from outsize.nn.augment import Augment
from outsize.runtime.reachable import is_users_code, names_in, objects_in

Transform = Callable[[Any], Any]
_MOVING_STEPS = ("monai.transforms.spatial", "monai.transforms.croppad")
_STEPS_IN_MILLIMETRES = re.compile(r"(Spacing|Orientation)(d|D|Dict)?")


@dataclass(frozen=True, eq=False)
class WithAffine:
    """A transform that gets a scan's affine where MONAI looks for it. Otherwise `Spacingd` takes any voxel for 1 mm."""

    transform: Transform

    def __call__(self, sample: Any) -> Any:
        if not _is_scan(sample) or type(sample["input"]) is not Tensor:
            return self.transform(sample)
        size = sample["input"].shape[-3:]
        grids = {key: each for key, each in sample.items() if type(each) is Tensor and each.shape[-3:] == size}
        try:
            moved = self.transform(sample | {key: _as_if_loaded(each, sample["affine"]) for key, each in grids.items()})
        except (RuntimeError, ValueError) as error:
            if "target" in grids and grids["target"].dim() == 3:
                error.add_note(f"MONAI moves a mask only if it has a channel. If yours has none yet: {GIVE_A_CHANNEL}")
            raise
        return _changed(moved, lambda scan: getattr(scan["input"], "affine", scan["affine"]))


def with_affine(transform: Any) -> Any:
    """The transform itself, unless it has a step of MONAI that moves points."""
    parts = [each.value for each in objects_in(transform)] if callable(transform) and "monai" in sys.modules else []
    is_needed = any(map(_moves_by_monai, parts)) and not any(isinstance(each, WithAffine) for each in parts)
    return WithAffine(transform) if is_needed else transform


def as_given(transform: Any) -> Any:
    return transform.transform if isinstance(transform, WithAffine) else transform


def ahead_of(batch_transform: Any, transform: Transform) -> Transform:
    """The transform as it has to be for an `Augment` that rotates by the affine, which may have gone out of date."""
    parts = (each.value for each in objects_in(batch_transform))
    rotates = any(isinstance(each, Augment) and each.training and each.rotate for each in parts)
    return functools.partial(_with_cubes_if_regridded, transform) if rotates else transform


def _with_cubes_if_regridded(transform: Transform, sample: Any) -> Any:
    if not _is_scan(sample):
        return transform(sample)
    size, affine = sample["input"].shape[1:], torch.as_tensor(sample["affine"]).clone()

    def true_or_cubes(scan: dict[str, Any]) -> Any:
        is_stale = scan["input"].shape[1:] != size and torch.equal(torch.as_tensor(scan["affine"]), affine)
        is_tracked = isinstance(transform, WithAffine) and hasattr(scan["input"], "affine")
        return torch.eye(4, dtype=affine.dtype) if is_stale and not is_tracked else scan["affine"]

    return _changed(transform(sample), true_or_cubes)


def _moves_by_monai(part: Any) -> bool:
    if is_users_code(part):  # It may make the step as it runs.
        return any(map(_STEPS_IN_MILLIMETRES.fullmatch, names_in(part)))
    return str(type(part).__module__).startswith(_MOVING_STEPS)


def _is_scan(sample: Any) -> bool:
    if type(sample) is not dict:
        return False
    return getattr(sample.get("input"), "ndim", 0) == 4 and getattr(sample.get("affine"), "shape", None) == (4, 4)


def _as_if_loaded(grid: Tensor, affine: Any) -> Any:
    meta = {"original_channel_dim": 0 if grid.dim() > 3 else "no_channel"}
    return importlib.import_module("monai.data").MetaTensor(grid, affine, meta)


def _changed(result: Any, affine_of: Callable[[dict[str, Any]], Any]) -> Any:
    """A transform's result with another affine. A list has several patches."""
    if type(result) is list:
        return [_changed(each, affine_of) for each in result]
    return result | {"affine": affine_of(result)} if _is_scan(result) else result
