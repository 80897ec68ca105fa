"""Boxes and points in a batch: telling that a target may be such, and moving them with their image."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outsize.runtime import private

_NAMES = re.compile(r"box|point|landmark|polygon|mask", re.IGNORECASE)


def is_named_as_geometry(key: Any) -> bool:
    return bool(_NAMES.search(str(key))) and "attention" not in str(key)


def may_be_geometry(value: Any, axes: int) -> bool:
    """Whether it may tell where something is in an image with that many axes. Classes and single numbers do not."""
    if isinstance(value, Mapping):
        return any(is_named_as_geometry(key) or may_be_geometry(each, axes) for key, each in value.items())
    if isinstance(value, list | tuple):
        return any(may_be_geometry(each, axes) for each in value)
    if not isinstance(value, Tensor) or value.dim() < 2 or private.is_fake(value):
        return False
    if value.squeeze(1).dim() > 2:
        return True
    if not value.is_floating_point():
        return value.shape[-1] in (axes, 2 * axes) and bool((value > 1).any())
    are_classes = ((value == 0) | (value == 1)).all() or ((value.sum(-1) - 1).abs() < 1e-2).all()
    return value.shape[-1] % axes == 0 and not are_classes


def moved_points(points: Tensor, theta: Tensor, size: list[int], crop: list[int]) -> Tensor:
    """One sample's, each as `x, y` or `x, y, z` in pixels from the corner. `theta` is as `affine_grid` takes it."""
    own, part = (torch.tensor(each[::-1], dtype=torch.float64, device="cpu") for each in (size, crop))
    matrix = torch.linalg.inv(theta[:, :-1]) * part[:, None] / own
    offset = part / 2 - matrix @ ((theta[:, -1] + 1) * own / 2)
    dtype = torch.promote_types(points.dtype, torch.float32)
    rows = points.reshape(-1, 1, len(size)).to(dtype)
    return ((rows * matrix.to(rows)).sum(-1) + offset.to(rows)).view(points.shape)


def moved_boxes(boxes: Tensor, theta: Tensor, size: list[int], crop: list[int]) -> Tensor:
    """Each as its first corner and then its last. It becomes the box around its corners, within the image."""
    axes = len(size)
    ends = boxes.reshape(-1, 2, axes)
    corners = torch.stack([ends[:, list(each), range(axes)] for each in itertools.product((0, 1), repeat=axes)], 1)
    corners = moved_points(corners, theta, size, crop)
    corners = corners.clamp(min=0).minimum(corners.new_tensor(crop[::-1]))
    is_filler = (ends[:, 1] <= ends[:, 0]).all(1, keepdim=True)
    return torch.where(is_filler, ends.flatten(1), torch.cat([corners.amin(1), corners.amax(1)], 1)).view(boxes.shape)


def are_objects(target: Any) -> bool:
    """Whether it has a dict of boxes and their labels for each sample, as `data.open` gives for COCO and YOLO."""
    return isinstance(target, list) and all(
        isinstance(each, Mapping) and {*each} == {"boxes", "labels"} for each in target
    )


def moved_objects(objects: Mapping[str, Tensor], theta: Tensor, size: list[int], crop: list[int]) -> dict[str, Tensor]:
    """Those that have left the image are dropped."""
    boxes = moved_boxes(objects["boxes"], theta, size, crop)
    is_inside = (boxes[:, len(size) :] > boxes[:, : len(size)]).all(1)
    return {"boxes": boxes[is_inside], "labels": objects["labels"][is_inside]}
