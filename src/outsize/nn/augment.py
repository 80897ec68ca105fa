"""`Augment`: random rotation, shift, scale, flip and crop of a whole batch, on its device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from outsize.nn.coordinates import (
    are_objects,
    is_named_as_geometry,
    may_be_geometry,
    moved_boxes,
    moved_objects,
    moved_points,
)
from outsize.nn.extents import extent_of, is_padding
from outsize.runtime import private


class Augment(nn.Module):
    """A `batch_transform` for 2D and 3D batches. Each sample is moved in its own way, and its mask along with it.

    ```python
    outsize.Loader(scans, 4, batch_transform=outsize.Augment(rotate=15, scale=0.1, flip=[0]), device="cuda")
    ```

    It takes a tensor, `[input, target, ...]` or a dict with those keys. What comes in from outside is 0.
    After `eval()`, it only crops, in the middle.

    Args:
        rotate: Up to this many degrees either way, about each axis.
        shift: Up to this share of the size either way, along each axis.
        scale: Enlarge or shrink by up to this share, or by a factor between two.
        flip: The spatial axes to flip, half of the time each. `True` is the last: left with right.
        crop: Take a part of this size, at a random place.
        foreground: The share of crops that are around a random point of the mask that is not 0.
        channels_last: Where the channels are.
        targets: What a target is that does not have the input's size: `"labels"` stay, and `"boxes"` and `"points"`
            move. By default, one that may tell where something is raises an error.
    """

    def __init__(
        self,
        *,
        rotate: float = 0,
        shift: float = 0,
        scale: float | tuple[float, float] = 0,
        flip: bool | Sequence[int] = False,
        crop: int | Sequence[int] | None = None,
        foreground: float = 0,
        channels_last: bool = False,
        targets: Literal["labels", "boxes", "points"] | None = None,
    ) -> None:
        super().__init__()
        self.scale = (1 - scale, 1 + scale) if isinstance(scale, int | float) else tuple(scale)
        if not (0 <= rotate <= 180 and 0 <= shift <= 1 and len(self.scale) == 2 and 0 < self.scale[0] <= self.scale[1]):
            raise ValueError(
                "`rotate` is 0 to 180 degrees, `shift` 0 to 1, and `scale` below 1 or two factors above 0."
            )
        if not isinstance(flip, bool | Sequence):
            raise TypeError(f"`flip` is True or a list of axes, such as [{flip!r:.20}].")
        if targets not in (None, "labels", "boxes", "points"):
            raise ValueError(f'`targets` is "labels", "boxes" or "points", not {targets!r:.60}.')
        if not 0 <= foreground <= 1 or (foreground and crop is None):
            raise ValueError("`foreground` is a share from 0 to 1, and needs a `crop`.")
        self.targets, self.foreground = targets, foreground
        self.flip = [-1] * flip if isinstance(flip, bool) else list(flip)
        self.rotate, self.shift, self.crop, self.channels_last = rotate, shift, crop, channels_last

    @property
    def is_idle_in_evaluation(self) -> bool:
        return self.crop is None

    def forward(self, batch: Any) -> Any:
        if isinstance(batch, Tensor):
            return self._moved({"input": batch})["input"]
        is_named = isinstance(batch, Mapping)
        if is_named and "input" not in batch:
            raise ValueError(f"Augment needs a batch with an `input`, and this has the keys {list(batch)}.")
        if is_named:
            return self._moved(dict(batch))
        return list(self._moved(dict(zip(["input", "target", *range(2, len(batch))], batch, strict=False))).values())

    def _moved(self, parts: dict[Any, Any]) -> dict[Any, Any]:
        if not isinstance(input := parts["input"], Tensor) or input.dim() not in (4, 5):
            got = list(input.shape) if isinstance(input, Tensor) else type(input).__name__
            raise ValueError(f"Augment takes batches with channels and 2 or 3 spatial dimensions, not {got}.")
        if not self.training and self.crop is None:
            return parts
        size = list(self._channels_first(input, input.dim()).shape[2:])
        grids = {key: self._channels_first(p, input.dim()) for key, p in parts.items() if isinstance(p, Tensor)}
        grids = {key: grid for key, grid in grids.items() if list(grid.shape[2:]) == size}
        if has_coordinates := self.targets in ("boxes", "points"):
            grids.pop("target", None)
        has_objects = are_objects(parts.get("target"))
        others = {
            key: part for key, part in parts.items() if key not in grids and not (has_objects and key == "target")
        }
        self._refuse_what_would_stay(others, len(size))
        spacing = _voxel_sizes(parts.get("affine"), len(input), len(size))
        if "target" in grids and not private.is_fake(grids["target"]) and is_padding(grids["target"]).any():
            moved = self._each_in_its_extent(grids, spacing)
        else:
            moved, theta = self._resampled(grids, spacing)
        parts = parts | {key: self._as_given(grid, parts[key]) for key, grid in moved.items()}
        if has_objects:
            crop = list(moved["input"].shape[2:])
            parts["target"] = [moved_objects(*each, size, crop) for each in zip(parts["target"], theta, strict=True)]
        elif has_coordinates and "target" in parts:
            parts["target"] = self._coordinates(parts["target"], theta, size, list(moved["input"].shape[2:]))
        return parts

    def _refuse_what_would_stay(self, others: dict[Any, Any], axes: int) -> None:
        if self.targets is None and may_be_geometry(others.get("target"), axes):
            raise ValueError(
                "The target may be boxes, points or a mask of another size, which would no longer fit the moved input. "
                'Give Augment targets="boxes" or "points" to move it, or "labels" if it stays true.'
            )
        named = [key for key, part in others.items() if is_named_as_geometry(key) and not _is_text(part)]
        if named and self.targets != "labels":
            raise ValueError(
                f"Augment does not move the batch's {named[0]!r}, which would no longer fit the input. Make boxes or "
                'points the `target`, or give targets="labels" if it stays true.'
            )

    def _coordinates(self, target: Any, theta: Tensor, size: list[int], crop: list[int]) -> Any:
        move, width = (moved_boxes, 2 * len(size)) if self.targets == "boxes" else (moved_points, len(size))
        if not all(isinstance(each, Tensor) and each.dim() and each.shape[-1] % width == 0 for each in target):
            raise ValueError(f"For {self.targets}, each sample's target is a tensor with {width} numbers for each.")
        moved = [move(each, own, size, crop) for each, own in zip(target, theta, strict=True)]
        return torch.stack(moved) if isinstance(target, Tensor) else moved

    def _each_in_its_extent(self, grids: dict[Any, Tensor], spacing: Tensor) -> dict[Any, Tensor]:
        """So that the padding stays where a loss expects it."""
        rows = []
        for row, target in enumerate(grids["target"]):
            alone = {at: grid[row : row + 1] for at, grid in grids.items()}
            if not all(extent := extent_of(target, target.dim() - 1, channels_last=False)):
                rows.append(moved := self._resampled(alone, spacing[row])[0])
                moved["target"].fill_(target.flatten()[0])  # No point has a label, and none may get a 0 from outside.
                continue
            own = (slice(None), slice(None), *map(slice, extent))
            rows.append(moved := self._resampled({at: grid[own] for at, grid in alone.items()}, spacing[row])[0])
            for at in grids if self.crop is None else ():
                inside, moved[at] = moved[at], alone[at].clone()
                moved[at][own] = inside
        return {at: torch.cat([moved[at] for moved in rows]) for at in grids}

    def _resampled(self, grids: dict[Any, Tensor], spacing: Tensor) -> tuple[dict[Any, Tensor], Tensor]:
        """And the motion that was drawn."""
        count, _, *size = (input := grids["input"]).shape
        crop = size if self.crop is None else [self.crop] * len(size) if isinstance(self.crop, int) else list(self.crop)
        if len(crop) != len(size) or min(crop) < 1 or not all(-len(size) <= axis < len(size) for axis in self.flip):
            raise ValueError(f"`crop` and `flip` have to suit the {len(size)} spatial dimensions of the batch.")
        dtype = torch.promote_types(input.dtype, torch.float32) if input.is_floating_point() else torch.float32
        drawn = self._draw(count, size, crop, spacing)
        if self.foreground and self.training:
            self._aim_at_the_foreground(drawn, grids.get("target"), crop)
        theta = drawn.to(input.device, dtype)
        with torch.autocast(theta.device.type, enabled=False):
            points = affine_grid(theta, [count, 1, *crop], align_corners=False)
        moved = {}
        for at, grid in grids.items():
            values = grid_sample(
                grid.to(dtype), points, "bilinear" if at == "input" else "nearest", align_corners=False
            )
            moved[at] = (values if grid.is_floating_point() else values.round()).to(grid.dtype)
        return moved, drawn

    def _aim_at_the_foreground(self, drawn: Tensor, masks: Tensor | None, crop: list[int]) -> None:
        """A crop stays inside the input as far as it can."""
        if masks is None:
            raise ValueError("`foreground` needs a target that is a mask of the input's size.")
        own, part = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in (masks.shape[2:], crop))
        for theta, mask, chance in zip(drawn, masks, torch.rand(len(masks), device="cpu").tolist(), strict=True):
            if chance < self.foreground and not private.is_fake(mask) and (point := _random_point((mask > 0).any(0))):
                corner = (own.new_tensor(point) - (part / 2).floor()).minimum(own - part).clamp(min=0)
                theta[:, -1] = ((2 * corner + part - own) / own).flip(0)

    def _draw(self, count: int, size: list[int], crop: list[int], spacing: Tensor) -> Tensor:
        """From the output's points to the input's. Drawn on the CPU, so that it is the same for every device."""
        axes = len(size)
        own, part = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in (size, crop))
        matrix, centre = torch.diag_embed(own.new_ones(count, axes)), (own - part) % 2 / -2 + own.new_zeros(count, axes)
        if self.training:
            angles, shifts, places, flips, factors = torch.rand(5, count, axes, dtype=torch.float64, device="cpu")
            for at, (one, other) in enumerate([(0, 1), (0, 2), (1, 2)][: 1 if axes == 2 else 3]):
                angle = (2 * angles[:, at] - 1) * math.radians(self.rotate)
                turn = torch.diag_embed(torch.ones_like(angles))
                turn[:, one, one], turn[:, one, other] = angle.cos(), -angle.sin()
                turn[:, other, one], turn[:, other, other] = angle.sin(), angle.cos()
                matrix = matrix @ turn
            matrix = matrix * (spacing[..., None, :] / spacing[..., :, None])  # It turns in millimetres.
            for axis in self.flip:
                matrix[:, :, axis] *= 1 - 2 * (flips[:, axis, None] < 0.5).double()
            matrix /= self.scale[0] + (self.scale[1] - self.scale[0]) * factors[:, :1, None]
            slack = (own - part).abs()
            centre = (places * (slack + 1)).floor() - slack / 2 + (2 * shifts - 1) * self.shift * own
        # Up to here in voxels, or a rotation would shear what is not square. The grid has its axes in reverse.
        theta = torch.cat([(matrix * part / own[:, None]).flip(2), (2 * centre / own)[:, :, None]], 2)
        return theta.flip(1)

    def _channels_first(self, tensor: Tensor, dimensions: int) -> Tensor:
        if tensor.dim() == dimensions - 1:
            return tensor[:, None]
        return tensor.movedim(-1, 1) if self.channels_last and tensor.dim() == dimensions else tensor

    def _as_given(self, moved: Tensor, given: Tensor) -> Tensor:
        return moved[:, 0] if moved.dim() > given.dim() else moved.movedim(1, -1) if self.channels_last else moved


def _voxel_sizes(affine: Any, count: int, axes: int) -> Tensor:
    """Of each sample, by the affine that `data.open` gives a scan. Without one, they are cubes."""
    if axes == 3 and isinstance(affine, Tensor) and affine.shape == (count, 4, 4):
        return affine[:, :3, :3].to("cpu", torch.float64).norm(dim=1)
    return torch.ones(count, axes, dtype=torch.float64, device="cpu")


def _random_point(mask: Tensor) -> list[int]:
    """Axis by axis, since a list of all that are true would be large. Empty if none is."""
    point = []
    while mask.dim() and (counts := mask.reshape(len(mask), -1).sum(1).cpu()).any():
        point.append(int(torch.multinomial(counts.double(), 1)))
        mask = mask[point[-1]]
    return point


def _is_text(part: Any) -> bool:
    return isinstance(part, list | tuple) and all(isinstance(each, str) for each in part)
