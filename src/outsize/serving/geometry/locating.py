"""Where a prepared input lies on the one that was given."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.errors import DataError
from outsize.serving.geometry import probing
from outsize.serving.geometry.grid_map import GridMap, Shape
from outsize.serving.geometry.resampling import restored

# Takes one input and its mask to what the job's transforms make of them.
Prepare = Callable[[Tensor, Tensor | None], tuple[Any, Any]]
_REMEDY = (
    "So a prediction cannot be put back on its input. Give what is random as the job's `augment`, resize with `size` "
    "or `spacing` of `data.open`, or use one of MONAI's invertible transforms."
)


class Locator:
    """Locates the inputs of one job. A mask shows best where its transforms move points, or else the input.

    Attributes:
        has_moved: Some input has been found moved.
    """

    def __init__(self, input: Tensor, target: Tensor | None, *, has_channels_last: bool) -> None:
        self.has_moved, self._has_channels_last = False, has_channels_last
        self._mask: Tensor | None = None
        self._spatial = slice(None) if input.dim() == 2 else slice(-1) if has_channels_last else slice(1, None)
        is_its_own_target = target is not None and target.is_floating_point() and _is_same(input, target)
        for spatial in (self._spatial, slice(1, None), slice(-1), slice(None)):
            if target is not None and _place_in(target.shape, input.shape[spatial]) and not is_its_own_target:
                self._mask, self._spatial, self._of_mask = (
                    target,
                    spatial,
                    _place_in(target.shape, input.shape[spatial]),
                )
                break
        else:  # As Pillow and OpenCV have it.
            is_last = input.dim() == 3 and input.shape[-1] <= 4 < input.shape[0]
            self._spatial = slice(-1) if is_last else self._spatial
        self._labels = [0, 1] if self._mask is None else _two_labels(self._mask)
        self._last: GridMap | None = None
        self._unmoved: set[Shape] = set()

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def mask_for(self, input: Tensor, pattern: Tensor | None = None) -> Tensor | None:
        """One like the job's own, with a pattern in it. `None` if the job's targets are no masks."""
        if self._mask is None or self._of_mask is None or input.dim() < len(input.shape[self._spatial]):
            return None
        pattern = probing.blocks(tuple(input.shape[self._spatial])) if pattern is None else pattern
        return _spread(pattern, self._labels, self._mask, self._of_mask)

    def by_affine(self, input: Tensor, transformed: Any, affine: Any) -> list[GridMap]:
        """MONAI keeps a tensor's affine true. That began as the identity, or as the sample's own."""
        if not getattr(transformed, "applied_operations", None):
            return []
        original, last = tuple(input.shape[self._spatial]), transformed.affine
        firsts = [np.eye(len(last)), *([] if affine is None else [affine])]
        return [GridMap.between(last, transformed.shape[-len(original) :], first, original) for first in firsts]

    def locate(
        self, input: Tensor, prepared: Tensor, of_monai: list[GridMap], mask: Any, prepare: Prepare
    ) -> GridMap | None:
        """`None` if the job has no masks, and the input does not tell.

        Args:
            of_monai: What `by_affine` gives. What MONAI has cropped is taken for background.
            mask: What came out for `mask_for(input)`.
        """
        original, shape = tuple(input.shape[self._spatial]), self._grid(prepared).shape[1:]
        if len(original) != len(shape):
            return None
        unmoved, given = GridMap.padding(shape, original), self.mask_for(input)
        if shape == original and (original in self._unmoved if given is None else _is_same(given, mask)):
            return unmoved
        found = self._probed(input, shape, prepare, of_monai)
        is_cut = found and found not in of_monai and self._cuts_off(input, found)
        if not self.has_mask and (is_cut or not found):
            found = unmoved if shape == original else None
        elif not found:
            raise DataError(f"The job's transform moves the input's points in a way that cannot be undone. {_REMEDY}")
        elif is_cut:
            raise DataError(f"The job's transform cuts off a part of the input. {_REMEDY}")
        if found and found.is_identity:
            self._unmoved.add(original)
        self._last, self.has_moved = found, self.has_moved or not (found and found.is_identity)
        return found

    def stitched(self, input: Tensor, patch: Tensor, prepare: Prepare) -> tuple[Tensor, GridMap] | None:
        """The whole input as prepared by a transform that also cuts a patch. `None` if that has cut off nothing.

        The input is rolled, to bring each part under the patch in turn. That leaves its mean and its extremes as they
        are, so the transform scales each part as it would in training.
        """
        found = self._probed(input, self._grid(patch).shape[1:], prepare, [])
        if not found or not self._cuts_off(input, found):
            return None
        refusal = DataError(f"The job's transform cuts off a part of the input. {_REMEDY}")
        if not found.is_exact or not (axes := found.axes):
            raise refusal
        extent, mask, self.has_moved = found.extent(), self.mask_for(input), True
        corner, sizes = np.array([each.start for each in extent]), [each.stop - each.start for each in extent]
        on_part = found.then(GridMap.padding(found.original, sizes, -corner))
        whole, moved_mask = (
            torch.empty(len(self._grid(patch)), *found.original, dtype=patch.dtype),
            prepare(input, mask)[1],
        )
        starts = [[*range(0, size - own, own), size - own] for size, own in zip(found.original, sizes, strict=True)]
        for start in itertools.product(*starts):
            part, other = prepare(input.roll((corner - start).tolist(), list(range(input.dim()))[self._spatial]), mask)
            if part.shape != patch.shape or (mask is not None and not _is_same(moved_mask, other)):
                raise refusal  # Where it cuts follows from the input.
            place = [slice(at, at + own) for at, own in zip(start, sizes, strict=True)]
            whole[(slice(None), *place)] = restored(self._grid(part).cpu(), on_part)
        flipped = [1 + own for own, axis in enumerate(axes) if found.matrix[axis, own] < 0]
        whole = whole.permute(0, *(1 + axis for axis in axes)).flip(flipped).to(patch.device)
        return whole.movedim(0, -1) if self._has_channels_last else whole, found.turning(found.original)

    def _probed(self, input: Tensor, shape: torch.Size, prepare: Prepare, of_monai: list[GridMap]) -> GridMap | None:
        original = tuple(input.shape[self._spatial])
        guesses = list(self._guesses(tuple(shape), original))
        levels = [input.min().item(), input.max().item()]
        levels[1] += levels[0] == levels[1]

        def by_mask(pattern: Tensor) -> Tensor:
            found = prepare(input, self.mask_for(input, pattern))[1]
            return found.reshape(-1, *shape) if found.numel() == shape.numel() else self._grid(found)

        def by_input(pattern: Tensor) -> Tensor:
            return self._grid(prepare(_spread(pattern, levels, input, self._spatial), self.mask_for(input))[0])

        for move in [by_mask] * self.has_mask + [by_input]:
            try:
                found = probing.find_map(lambda each: _plain(move(each)), original, of_monai, guesses)  # noqa: B023
            except MemoryError:
                raise
            except Exception:  # The transform cannot do with a pattern there.
                continue
            if found and found.shape == shape:
                return found
        return None

    def _guesses(self, shape: Shape, original: Shape) -> Iterator[GridMap]:
        gap = np.subtract(original, shape)
        yield from (GridMap.padding(shape, original, start) for start in (0, gap // 2, -(-gap // 2), gap))
        yield GridMap.stretching(shape, original)
        if self._last and self._last.axes:
            yield GridMap(self._last.matrix, shape, original)
            turned = self._last.turning(original)
            yield GridMap.stretching(shape, turned.shape).then(turned)

    def _cuts_off(self, input: Tensor, found: GridMap) -> bool:
        """Whether a part is missing that is not all of one value, as the air around a head is."""
        if found.covers_the_original() or not found.axes:
            return not found.covers_the_original()
        outside = [
            part
            for dim, inside in enumerate(found.extent(), self._spatial.start or 0)
            for part in input.tensor_split([inside.start, inside.stop], dim)[::2]
        ]
        return len({float(extreme) for part in outside if part.numel() for extreme in part.aminmax()}) > 1

    def _grid(self, prepared: Tensor) -> Tensor:
        return prepared.movedim(-1, 0) if self._has_channels_last else prepared


def on_its_file(loaded: Any) -> GridMap | None:
    """For what MONAI has loaded and transformed. It reads an image with x first, and a scan as it is stored."""
    meta = getattr(loaded, "meta", {})
    if "original_affine" not in meta or "spatial_shape" not in meta:
        return None
    original = tuple(int(size) for size in meta["spatial_shape"])
    found = GridMap.between(loaded.affine, loaded.shape[-len(original) :], meta["original_affine"], original)
    return found if len(original) == 3 else found.then(GridMap(np.eye(3)[[1, 0, 2]], original, original[::-1]))


def _place_in(shape: Shape, spatial: Shape) -> slice | None:
    """Of those spatial sizes in a mask's shape, which may have channels at either end."""
    places = (slice(None), slice(1, None), slice(-1))
    return next((each for each in places if len(spatial) in (2, 3) and shape[each] == spatial), None)


def _spread(pattern: Tensor, values: list[Any], like: Tensor, spatial: slice) -> Tensor:
    """The pattern in those two values, with the type and the channels of `like`."""
    grid = torch.tensor(values).to(like.dtype)[pattern.int()]
    if spatial == slice(None):
        return grid
    return torch.stack([grid] * like.shape[0 if spatial.start else -1], 0 if spatial.start else -1)


def _two_labels(mask: Tensor) -> list[Any]:
    """The lowest that it has. A target of measurements has its extremes."""
    values = mask.double().nan_to_num().unique()
    if mask.is_floating_point() and (values % 1).any():
        return [values[0].item(), values[-1].item() + (len(values) == 1)]
    values = values[values >= 0].long().tolist()
    return values[:2] if len(values) > 1 else [0, max([1, *values])]


def _is_same(one: Tensor, other: Any) -> bool:
    is_comparable = isinstance(other, Tensor) and one.squeeze().shape == other.squeeze().shape
    return is_comparable and torch.equal(_plain(one.squeeze()), _plain(other.squeeze()))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor).to("cpu", torch.float32)
