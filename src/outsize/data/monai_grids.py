"""Keeping a scan, its mask and its affine on one grid through MONAI's spatial transforms."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outsize.data.errors import DataError
from outsize.runtime.reachable import objects_in

Transform = Callable[[Any], Any]
_REMEDY = 'Put `EnsureChannelFirstd("target", channel_dim="no_channel")` before it.'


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
                error.add_note(f"MONAI moves a mask only if it has a channel. If yours has none by then: {_REMEDY}")
            raise
        return list(map(_with_new_affine, moved)) if type(moved) is list else _with_new_affine(moved)


def with_affine(transform: Any) -> Any:
    """The transform itself, unless it has a spatial step of MONAI."""
    kinds = {type(each.value) for each in objects_in(transform)} if "monai" in sys.modules else set()
    moves = any(str(kind.__module__).startswith("monai.transforms.spatial") for kind in kinds)
    return WithAffine(transform) if callable(transform) and moves and WithAffine not in kinds else transform


def as_given(transform: Any) -> Any:
    return transform.transform if isinstance(transform, WithAffine) else transform


def _is_scan(sample: Any) -> bool:
    if type(sample) is not dict:
        return False
    return getattr(sample.get("input"), "ndim", 0) == 4 and getattr(sample.get("affine"), "shape", None) == (4, 4)


def _as_if_loaded(grid: Tensor, affine: Any) -> Any:
    meta = {"original_channel_dim": 0 if grid.dim() > 3 else "no_channel"}
    return importlib.import_module("monai.data").MetaTensor(grid, affine, meta)


def _with_new_affine(sample: Any) -> Any:
    if not _is_scan(sample) or not hasattr(sample["input"], "affine"):
        return sample
    return sample | {"affine": sample["input"].affine}


def require_moved_alike(sample: Any) -> None:
    """MONAI takes the first axis for channels, which a mask of class numbers lacks. Its trace tells what it saw."""
    for each in sample[:1] if isinstance(sample, list) else [sample]:  # A list has several patches.
        if isinstance(each, Mapping) and (mask_sizes := _sizes_seen(each.get("target"))):
            for name, size in _sizes_seen(each.get("input")).items():
                if mask_sizes.get(name) == size[1:]:
                    raise DataError(
                        f"MONAI's {name} has taken the mask's first axis for channels, so the mask no longer lies on "
                        f"the input. {_REMEDY}"
                    )


def _sizes_seen(grid: Any) -> dict[str, tuple[int, ...]]:
    steps = getattr(grid, "applied_operations", ())
    return {step["class"]: tuple(step["orig_size"]) for step in steps if "orig_size" in step}
