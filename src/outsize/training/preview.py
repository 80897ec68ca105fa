"""`Preview`: a picture of a predicted mask over its image or scan, after each validation."""

import colorsys
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from outsize.nn.extents import extent_of
from outsize.runtime.durable import whole_file
from outsize.runtime.frameworks import framework_of
from outsize.training.callbacks import Callback, Progress
from outsize.training.metric_inputs import may_be_probabilities

_HEIGHT, _OPACITY, _LINE = 256, 0.45, 22
# Okabe and Ito's, which those who are colour-blind can tell apart.
_COLOURS = [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (204, 121, 167)]
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Preview(Callback):
    """A callback that draws the first validation sample: the input, its mask, and the prediction, with a legend.

    A scan gets a row for each axis, through the plane that has the most of its mask.

    Args:
        path: A PNG file. By default `preview.png` in the `run_dir`. `{step}` in it keeps one for each validation.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = path
        self._picture: Image.Image | None = None

    def on_train_begin(self, progress: Progress) -> None:
        if self._path is None and progress.run_dir is None:
            raise ValueError("`Preview` needs a path, or a `run_dir`.")

    def on_validation_batch_end(self, progress: Progress, input: Any, output: Any, target: Any) -> None:
        if self._picture is not None:
            return
        if not all(isinstance(each, Tensor) for each in (input, output, target)) or output.dim() not in (4, 5):
            raise ValueError("`Preview` is for a job with a `loss`, whose output is a mask of an image or a scan.")
        if framework_of(progress.model).has_channels_last(progress.model):
            input, output, target = (
                e.movedim(-1, 1) if e.dim() == output.dim() else e for e in (input, output, target)
            )
        self._picture = _drawn(input[0, 0], output[0], target[0], progress.classes or [])

    def on_validation_end(self, progress: Progress, logs: dict[str, float]) -> None:
        picture, self._picture = self._picture, None
        if picture is not None:
            given = self._path and os.fspath(self._path).replace("{step}", str(progress.step))
            (path := Path(given or Path(progress.run_dir or "", "preview.png"))).parent.mkdir(
                parents=True, exist_ok=True
            )
            with whole_file(path) as file:
                picture.save(file, "PNG")


def _drawn(image: Tensor, scores: Tensor, target: Tensor, classes: list[str]) -> Image.Image:
    extent = tuple(map(slice, extent_of(target, image.dim(), channels_last=False)))
    if target.dim() > image.dim():
        target = target.argmax(0) if len(target) > 1 else target[0]
    predicted = scores.argmax(0) if len(scores) > 1 else scores[0] > (0.5 if may_be_probabilities(scores) else 0)
    grids = [each.as_subclass(Tensor)[extent] for each in (image, target, predicted)]
    rows = [grids] if image.dim() == 2 else [_planes(grids, axis) for axis in (2, 1, 0)]
    planes = [(_values(image), [_values(mask).round().astype(int) for mask in masks]) for image, *masks in rows]
    panels = [[_panel(image, mask) for mask in (None, *masks)] for image, masks in planes]
    width = max(row[0].width for row in panels)
    shown = np.unique(np.concatenate([masks for _, masks in planes], axis=None)).tolist()
    legend = _legend({n: classes[n] if n < len(classes) else str(n) for n in shown if n > 0}, 3 * width)
    picture = Image.new("RGB", (3 * width, len(panels) * _HEIGHT + legend.height))
    picture.paste(legend, (0, len(panels) * _HEIGHT))
    for y, row in enumerate(panels):
        for x, panel in enumerate(row):
            picture.paste(panel, (x * width + (width - panel.width) // 2, y * _HEIGHT))
    for x, title in enumerate(("input", "mask", "prediction")):
        ImageDraw.Draw(picture).text(
            (x * width + 6, 4), title, "white", font_size=14, stroke_width=1, stroke_fill="black"
        )
    return picture


def _planes(grids: list[Tensor], axis: int) -> list[Tensor]:
    """With the front or the top of a scan in RAS order upwards."""
    counts = (grids[1] > 0).sum([other for other in range(3) if other != axis])
    at = int(counts.argmax()) if counts.any() else len(counts) // 2
    return [each.select(axis, at).T.flip(0) for each in grids]


def _values(plane: Tensor) -> np.ndarray:
    return plane.to("cpu", torch.float32, copy=True).nan_to_num().numpy()


def _colour(label: int) -> tuple[int, ...]:
    if label <= len(_COLOURS):
        return _COLOURS[label - 1]
    shade = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 1, 1 - label % 3 / 4)
    return tuple(round(255 * each) for each in shade)


def _legend(names: dict[int, str], width: int) -> Image.Image:
    font = ImageFont.load_default(14)
    pitch = 2 * _LINE + int(max(map(font.getlength, names.values()), default=0))
    columns = max(1, width // pitch)
    legend = Image.new("RGB", (width, -(-len(names) // columns) * _LINE))
    draw = ImageDraw.Draw(legend)
    for place, (label, name) in enumerate(names.items()):
        x, y = place % columns * pitch, place // columns * _LINE
        draw.rectangle((x + 6, y + 4, x + _LINE - 2, y + _LINE - 4), _colour(label))
        draw.text((x + _LINE + 2, y + 2), name, "white", font)
    return legend


def _panel(values: np.ndarray, labels: np.ndarray | None) -> Image.Image:
    low, high = np.percentile(values, [0.5, 99.5])
    pixels = np.repeat(255 * ((values - low) / (high - low or 1)).clip(0, 1)[..., None], 3, -1)
    for label in np.unique(labels[labels > 0]).tolist() if labels is not None else []:
        pixels[labels == label] = (1 - _OPACITY) * pixels[labels == label] + _OPACITY * np.array(_colour(label))
    size = max(1, min(4 * _HEIGHT, _HEIGHT * pixels.shape[1] // pixels.shape[0])), _HEIGHT
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
