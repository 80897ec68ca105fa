"""Where a prepared input lies on the one that was given."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.errors import DataError
from outsize.serving.geometry import probing
from outsize.serving.geometry.grid_map import GridMap, Shape

# Takes one input and its mask to what the job's transforms make of them.
Prepare = Callable[[Tensor, Tensor | None], tuple[Any, Any]]
_REMEDY = (
    "So a prediction cannot be put back on its input. Give what is random as the job's `augment`, resize with `size` "
    "or `spacing` of `data.open`, or use one of MONAI's invertible transforms."
)


class Locator:
    """Finds that for one job's transforms. A mask shows best where they move points, and without one the input does.

    Attributes:
        has_moved: Some input has been found moved.
    """

    def __init__(self, input: Tensor, target: Tensor | None, *, has_channels_last: bool) -> None:
        self.has_moved, self._has_channels_last = False, has_channels_last
        self._mask: Tensor | None = None
        self._spatial = slice(None) if input.dim() == 2 else slice(-1) if has_channels_last else slice(1, None)
        for spatial in (self._spatial, slice(1, None), slice(-1), slice(None)):
            if target is not None and _place_in(target.shape, input.shape[spatial]) and not _is_same(input, target):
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
        guesses = [*of_monai, *self._guesses(tuple(shape), original)]
        found = self._probed(input, shape, prepare, guesses)
        if found is None and not self.has_mask:
            found = unmoved if shape == original else None
        elif found is None:
            raise DataError(f"The job's transform moves the input's points in a way that cannot be undone. {_REMEDY}")
        elif found not in of_monai and not found.covers_the_original() and not self._is_blank_outside(input, found):
            raise DataError(f"The job's transform cuts off a part of the input. {_REMEDY}")
        if found and found.is_identity:
            self._unmoved.add(original)
        self._last, self.has_moved = found, self.has_moved or not (found and found.is_identity)
        return found

    def _probed(self, input: Tensor, shape: torch.Size, prepare: Prepare, guesses: list[GridMap]) -> GridMap | None:
        levels = [input.min().item(), input.max().item()]
        levels[1] += levels[0] == levels[1]

        def by_mask(pattern: Tensor) -> Tensor:
            found = prepare(input, self.mask_for(input, pattern))[1]
            return found.reshape(-1, *shape) if found.numel() == shape.numel() else self._grid(found)

        def by_input(pattern: Tensor) -> Tensor:
            return self._grid(prepare(_spread(pattern, levels, input, self._spatial), self.mask_for(input))[0])

        for move in [by_mask] * self.has_mask + [by_input]:
            try:
                found = probing.find_map(lambda each: _plain(move(each)), guesses[0].original, guesses)  # noqa: B023
            except MemoryError:
                raise
            except Exception:  # The transform cannot do with a pattern there.
                continue
            if found and found.shape == shape:
                return found
        return None

    def _guesses(self, shape: Shape, original: Shape) -> Iterator[GridMap]:
        yield GridMap.padding(shape, original)
        yield GridMap.stretching(shape, original)
        if self._last and (axes := self._last.axes):
            yield GridMap(self._last.matrix, shape, original)
            turned = [original[axis] for axis in axes]  # With the last one's turns and flips, and resized.
            matrix = np.eye(len(shape) + 1)
            matrix[:-1, :-1] = signs = np.sign(self._last.matrix[:-1, :-1])
            matrix[:-1, -1] = (signs.sum(1) < 0) * (np.array(original) - 1)
            yield GridMap.stretching(shape, turned).then(GridMap(matrix, tuple(turned), original))

    def _is_blank_outside(self, input: Tensor, found: GridMap) -> bool:
        """Whether all that was cut off is of one value, as the air around a head is."""
        if not found.axes:
            return False
        ends = np.sort(
            found.matrix[:-1] @ np.array([[*[-0.5] * len(found.shape), 1], [*np.subtract(found.shape, 0.5), 1]]).T
        )
        first, outside = self._spatial.start or 0, []
        for dim, (low, high) in enumerate((ends + 0.5).round().clip(0).astype(int).tolist(), first):
            outside += [part for part in input.tensor_split([low, high], dim)[::2] if part.numel()]
        return len({float(extreme) for part in outside for extreme in part.aminmax()}) <= 1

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
