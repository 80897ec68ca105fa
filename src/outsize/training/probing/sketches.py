"""Sketches: a few random projections that stand for a sample or a tensor, and that rounding hardly moves."""

import functools
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.runtime import private
from outsize.runtime.rng import seed_of
from outsize.training.attributes.values import pieces_of

_PROJECTIONS, _AT_ONCE, _DEEPEST = 3, 2**15, 8
# As shares of the norm. Whole numbers are summed in double precision, and so are not quite exact either.
_ROUNDING, _ROUNDING_OF_HALVES, _ROUNDING_OF_SUMS = 2e-5, 2e-2, 1e-11
_ROLES = ("input", "target", "weight")


class Sketch(NamedTuple):
    """A few random projections of some values. The sketch of several things is the sum of theirs.

    Attributes:
        outline: A checksum of the shapes.
        squares: The sum of the squares of the values.
        rounding: By what share of their norm the values may differ and be the same.
        is_image: Another decoder may give slightly other values.
    """

    outline: int = 0
    squares: float = 0.0
    projections: tuple[float, ...] = (0.0,) * _PROJECTIONS
    rounding: float = _ROUNDING_OF_SUMS
    is_image: bool = False
    is_finite: bool = True


def total(sketches: Iterable[Any]) -> Sketch:
    outlines, squares, projections, roundings, images, finite = zip(Sketch(), *sketches, strict=True)
    summed = tuple(map(math.fsum, zip(*projections, strict=True)))
    return Sketch(sum(outlines) % 2**32, math.fsum(squares), summed, max(roundings), any(images), all(finite))


def are_close(first: Any, second: Any, tolerance: float = 0.0) -> bool:
    """Either may be a plain list, as a checkpoint gives it."""
    one, other = Sketch(*first), Sketch(*second)
    most = max(tolerance, one.rounding, other.rounding) * math.sqrt(max(one.squares, other.squares))
    pairs = zip(one.projections, other.projections, strict=True)
    return one.outline == other.outline and all(abs(a - b) <= most for a, b in pairs)


def sketch(value: Any, key: object = "", most: int | None = None) -> Sketch:
    """Of all that is in a sample, a batch or an output.

    Args:
        key: Sets it apart from others in a sum.
        most: Of a larger array, only pieces with about this many elements in all are read, evenly spread.
    """
    return total(_of_array(each, seed_of(key, at), most) for at, each in enumerate(_arrays_in(value, _DEEPEST)))


def fields_of(sample: Any) -> dict[str, Any]:
    """A tuple's have the names that a dict's would."""
    if isinstance(sample, Mapping):
        return {str(key): each for key, each in itertools.islice(sample.items(), 64)}
    if isinstance(sample, list | tuple) and len(sample) in (2, 3):
        return dict(zip(_ROLES, sample, strict=False))
    return {"content": sample}


def noise(count: int, key: object) -> NDArray[np.float64]:
    """Numbers from -1 to 1 that are the same on every machine."""
    return np.random.RandomState(seed_of("probe", key) % 2**32).uniform(-1, 1, count)


@functools.cache
def _directions() -> NDArray[np.float64]:
    """None of their entries is near 0, so that a change of a single value shows."""
    drawn = noise(_PROJECTIONS * _AT_ONCE, "directions").reshape(_PROJECTIONS, -1)
    return drawn + np.copysign(0.5, drawn)


def _arrays_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from [value] if private.has_plain_storage(value) else private.parts_of(value)
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_path = not isinstance(value, str) or (os.sep in text and ("://" in text or os.path.exists(text)))  # noqa: PTH110
        # A file goes by its last name, so that the data may move.
        yield from _arrays_in((text.rpartition(os.sep)[2] if is_path else text).encode(errors="replace"), depth)
    elif isinstance(value, bytes | bytearray):
        yield np.asarray(zlib.crc32(value) % 2**16)
    elif isinstance(value, int | float | np.generic) or hasattr(value, "getbands"):
        yield from _arrays_in(np.asarray(value), depth)
    elif isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind in "biuf":
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and depth:
        yield from _arrays_in(value.ravel()[:_AT_ONCE].tolist(), depth - 1)
    elif isinstance(value, list | tuple) and value and set(map(type, value)) <= {int, float, bool}:
        yield from _arrays_in(np.asarray(value), depth - 1)
    elif depth and not isinstance(value, type):
        inner = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for each in [inner[key] for key in sorted(inner, key=str)] if isinstance(inner, Mapping) else inner:
            yield from _arrays_in(each, depth - 1)


def _of_array(array: Any, seed: int, most: int | None) -> Sketch:
    directions, shape, kind = _directions(), tuple(array.shape), str(array.dtype)
    stride = max(1, math.prod(shape) // most) if most else 1
    if stride > 1 and len(array) >= 4 * stride:  # So that a file's other rows are not read.
        rows = max(1, _AT_ONCE * len(array) // math.prod(shape))
        parts = (array[at : at + rows] for at in range(0, len(array), rows * stride))
        pieces: Iterable[Any] = (piece for part in parts for piece in pieces_of(part, _AT_ONCE))
    else:
        pieces = itertools.islice(pieces_of(array, _AT_ONCE), 0, None, stride)
    squares, projections, is_finite = 0.0, np.zeros(_PROJECTIONS), True
    for at, piece in enumerate(pieces):
        if isinstance(piece, Tensor):  # A copy, since a storage that NumPy has seen cannot be spilled as freely.
            piece = (piece.abs() if piece.is_complex() else piece).to("cpu", torch.float64, copy=True).numpy()
        flat = np.asarray(piece, np.float64).ravel()
        if not (square := np.einsum("i,i", flat, flat)) < 1e60:
            # Fill values would hide all others.
            flat, is_finite = np.where(np.abs(flat) < 1e27, flat, 0.7 + np.isnan(flat)), False
            square = np.einsum("i,i", flat, flat)
        squares += float(square)
        projections += np.einsum("ij,j", directions[:, : len(flat)], flat) * directions[:, (seed + at) % _AT_ONCE]
    is_coarse = "float" in kind and array.dtype.itemsize < 4
    rounding = _ROUNDING_OF_HALVES if is_coarse else _ROUNDING if "float" in kind else _ROUNDING_OF_SUMS
    outline = zlib.crc32(repr((seed, shape)).encode())
    return Sketch(outline, squares, tuple(projections.tolist()), rounding, len(shape) > 2, is_finite)
