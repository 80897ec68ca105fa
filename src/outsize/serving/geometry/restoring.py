"""A batch's outputs, on the grids that its inputs came on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.data.errors import DataError
from outsize.serving import batch_trees
from outsize.serving.geometry.grid_map import GridMap, Shape
from outsize.serving.geometry.resampling import restored


@dataclass(frozen=True)
class Layout:
    """The grid that a model has seen.

    Attributes:
        seen: Its spatial shape. It is empty unless the input is one image or volume.
        locate: Where a sample, by its place in the batch, lies on the input that was given. `None` if that is unknown.
    """

    seen: Shape
    has_channels_last: bool
    locate: Callable[[int], GridMap | None]

    def is_grid(self, output: Any) -> bool:
        """Whether it has a value for each point, also if the model has squeezed it."""
        if not self.seen or not isinstance(output, Tensor):
            return False
        count = len(self.seen)
        return output.shape[-count:] == self.seen or (
            self.has_channels_last and output.shape[-count - 1 : -1] == self.seen
        )

    def restored(
        self, outputs: Any, origins: Sequence[GridMap | None], *, labels: bool = False, as_masks: bool = False
    ) -> list[Any]:
        """As one batch if nothing has to move, and else as batches of one.

        Args:
            origins: Where each input that was given lies on its file.
            labels: Give the highest channel's number. The outputs are then one tensor.
            as_masks: A grid that cannot be placed is an error, and one that is coarser than the input is enlarged.
        """
        own = [self._on_the_input(each, as_masks=as_masks) for each in batch_trees.tensors_of(outputs)]
        places = [self._on_the_origin(at, origin, as_masks) for at, origin in enumerate(origins) if any(own)]
        maps = [[each and place and each.then(place) for each in own] for place in places]
        if all(each is None or each.is_identity for row in maps for each in row):
            return [self._labels(outputs) if labels else outputs]
        move = functools.partial(self._moved, labels=labels)
        samples = [batch_trees.tensors_of(batch_trees.rows(outputs, slice(at, at + 1))) for at in range(len(origins))]
        return [
            batch_trees.rebuilt(outputs, list(map(move, each, row))) for each, row in zip(samples, maps, strict=True)
        ]

    def _on_the_origin(self, at: int, origin: GridMap | None, as_masks: bool) -> GridMap | None:
        if (place := self.locate(at)) is None and as_masks:
            raise DataError(
                "The job's transform cuts off a part of the input, or moves it in a way that cannot be told. Let "
                "`data.open` read and resize the files, or MONAI's `LoadImaged` and its invertible transforms."
            )
        return place.then(origin) if place and origin and place.original == origin.shape else place

    def _on_the_input(self, output: Any, *, as_masks: bool) -> GridMap | None:
        if not self.seen or not isinstance(output, Tensor) or output.dim() - len(self.seen) not in (1, 2):
            return None
        shape = tuple(self._channels_first(output).shape[2:])
        if shape == self.seen:
            return GridMap.padding(shape, shape)
        if not as_masks or max(shape) == 1 or (output.dim() == len(self.seen) + 1 and output.is_floating_point()):
            return None
        fine, coarse = sorted([shape, self.seen], reverse=True)
        stride = round(max(fine) / max(coarse))
        if stride == 1 or any(abs(own - size / stride) >= 1 for own, size in zip(coarse, fine, strict=True)):
            raise DataError(
                f"The model gives {list(shape)} for an input of {list(self.seen)}, so where that lies is not known. "
                "Pad or resize it in the model, or write the scores to {name}.npy."
            )
        return GridMap.stretching(shape, self.seen)

    def _moved(self, output: Tensor, where: GridMap | None, *, labels: bool) -> Tensor:
        if where is None:
            return self._labels(output) if labels else output
        if labels:
            _require_classes(output, axis := -1 if self.has_channels_last else 1, output.dim() == len(self.seen) + 2)
            dtype = _label_type(output, axis)
            return restored(self._channels_first(output)[0], where, lambda each: each.argmax(0, keepdim=True).to(dtype))
        grid = restored(self._channels_first(output)[0], where)
        if output.dim() == len(self.seen) + 1:
            return grid
        return (grid.movedim(0, -1) if self.has_channels_last else grid)[None]

    def _channels_first(self, output: Tensor) -> Tensor:
        if output.dim() == len(self.seen) + 1:
            return output[:, None]
        return output.movedim(-1, 1) if self.has_channels_last else output

    def _labels(self, scores: Tensor) -> Tensor:
        axis = -1 if self.has_channels_last else 1
        _require_classes(scores, axis, scores.dim() > 1)
        return scores.argmax(axis).to(_label_type(scores, axis))


def _require_classes(scores: Tensor, axis: int, has_channels: bool) -> None:
    if not has_channels or scores.shape[axis] < 2:
        raise ValueError(
            "`labels` needs a channel for each class. For a single one, apply your threshold to the scores."
        )
    if scores.numel() and scores.amax().isnan():
        raise DataError(
            "The model's scores have NaN, for which there is no label. A normalisation spreads one NaN in a scan over "
            "all of it. If that is the cause, begin the job's transform with `nan_to_num`."
        )


def _label_type(scores: Tensor, axis: int) -> torch.dtype:
    return torch.uint8 if scores.dim() > 2 and scores.shape[axis] <= 256 else torch.int64
