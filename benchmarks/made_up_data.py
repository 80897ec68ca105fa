"""Made-up data for the benchmarks of loading, and the usual way to read it."""

import io
import math
import random
from pathlib import Path

import numpy as np
from PIL import Image

CROP = 224


def write_arrays(folder: Path, count: int) -> list[Path]:
    """Each of 27 MB."""
    paths = [folder / f"{number:03}.npy" for number in range(count)]
    for number, path in enumerate(paths):
        np.save(path, np.random.default_rng(number).random((3, 1500, 1500), np.float32))
    return paths


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Noise whose strength falls with its frequency, as a photograph's does. At 500 x 375 it takes 110 kB."""
    generator, (width, height) = np.random.default_rng(0), size
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height))) + 2 / width
    contents = []
    for _ in range(16):
        grey, *tints = np.fft.irfft2(
            np.fft.rfft2(generator.normal(size=(4, height, width))) / frequency**1.2, (height, width)
        )
        pixels = grey + 0.3 * np.stack(tints)
        pixels = (128 + 50 * (pixels - pixels.mean()) / pixels.std()).clip(0, 255).astype(np.uint8)
        Image.fromarray(np.moveaxis(pixels, 0, -1)).save(file := io.BytesIO(), "JPEG", quality=90)
        contents.append(file.getvalue())
    paths = [folder / f"{number:05}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(contents[number % len(contents)])
    return paths


def random_resized_crop(file: Path | io.BytesIO, *, reduced: bool = False) -> np.ndarray:
    """torchvision's recipe, in Pillow. `reduced` adds the decoding at a smaller size that outsize does."""
    with Image.open(file) as image:
        box = _box(*image.size)
        if reduced:
            width, scale = image.width, min(box[2] - box[0], box[3] - box[1]) / CROP
            image.draft(None, (math.ceil(image.width / scale), math.ceil(image.height / scale)))
            box = tuple(edge * image.width // width for edge in box)
        return np.array(image.crop(box).resize((CROP, CROP), Image.BILINEAR))


def _box(columns: int, rows: int) -> tuple[int, ...]:
    for _ in range(10):
        area, aspect = rows * columns * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if height <= rows and width <= columns:
            break
    else:
        height = width = min(rows, columns)
    left, top = random.randint(0, columns - width), random.randint(0, rows - height)
    return left, top, left + width, top + height
