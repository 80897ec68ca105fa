"""Finding by trial the least random form of a function that cannot be taken apart."""

import math
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from outsize.data.derandomizing.fixed_draw import FixedDraw
from outsize.data.derandomizing.library_steps import without_random_steps
from outsize.data.samples import copied, input_of, leaves, target_of, with_input
from outsize.runtime.reachable import is_users_file
from outsize.runtime.rng import Generators, generator_of

Transform = Callable[[Any], Any]
_SEEDS, _SEEDS_IF_LARGE, _LARGE = 32, 12, 2**21
_SEEDS_IF_SMALL, _SMALL = 1000, 2**14
_THUMBNAIL_SIDE, _LEAST_LIKENESS = 32, 0.5


class Derandomized(NamedTuple):
    """What is left of a transform.

    Attributes:
        transform: `None` if nothing is.
        is_exact: No trace of a draw was seen in it.
    """

    transform: Transform | None
    is_exact: bool = True


class _Draw(NamedTuple):
    """One result, in short.

    Attributes:
        likeness: Its correlation with the input, which is 1 if it is only scaled.
        calls: Those that the user's code has made for it. A branch that is not taken makes none.
    """

    transform: FixedDraw
    shape: tuple[int, ...]
    likeness: float
    moments: tuple[float, float]
    calls: int

    def is_like(self, other: "_Draw") -> bool:
        return self[1:4] == other[1:4]


def sample_to_try(transform: Transform, samples: Iterable[Any]) -> Any:
    """The first on which it draws, and that is not blank. It may draw only for long clips, or for one class."""
    found = None
    for sample in samples:
        if not draws(transform, sample):
            found = sample if found is None else found
        elif (values := _values(sample)) is None or values.min() < values.max():
            return sample
        else:
            found = sample
    return found


def derandomized(transform: Transform, sample: Any, *, keeps_crops: bool) -> Derandomized:
    """Without libraries' random steps. What still draws is left out if it only augments, and else held to one draw.

    Args:
        keeps_crops: The result has the size that it has in training.
    """
    found = _by_trial(without_random_steps(transform, keeps_crops=keeps_crops), sample, keeps_crops=keeps_crops)
    if keeps_crops and not found.is_exact:  # A crop has to lie somewhere, so only the rest counts.
        return found._replace(is_exact=derandomized(transform, sample, keeps_crops=False).is_exact)
    return found


def _by_trial(transform: Transform, sample: Any, *, keeps_crops: bool) -> Derandomized:
    if not draws(transform, sample):
        return Derandomized(transform)
    if (given := _values(sample)) is None:
        given = torch.zeros(0)
    seeds = [f"fixed,{n}" for n in range(_SEEDS if given.numel() < _LARGE else _SEEDS_IF_LARGE)]
    plain = [FixedDraw(transform, seed) for seed in seeds]
    generators = _generators(plain[0], sample)
    found = [_tried(each, sample, given, generators) for each in plain]
    if all(each.is_like(found[0]) for each in found):
        return Derandomized(min(found, key=lambda each: each.calls).transform)
    with suppress(Exception):  # It cannot do with numbers that are all alike.
        found += [_tried(FixedDraw(transform, seed, is_centred=True), sample, given, generators) for seed in seeds]
    best = _most_neutral(found, len(plain), tuple(given.shape))
    is_cropped = given.numel() > math.prod(best.shape) and len({each.moments for each in found}) > 2
    if sum(map(best.is_like, found)) > 2 and not is_cropped:
        return Derandomized(best.transform)
    if _only_augments(best, found[: len(plain)], sample, generators, keeps_crops=keeps_crops):
        return Derandomized(None)
    if not 0 < given.numel() <= _SMALL or is_cropped:
        return Derandomized(best.transform, is_exact=False)
    # A small sample can be tried until a draw that is one of a few hundred, such as no shift at all, has come up.
    found, is_discrete = [best], False
    for count in range(_SEEDS_IF_SMALL):
        draw = _tried(FixedDraw(transform, f"more,{count}", best.transform.is_centred), sample, given, generators)
        is_discrete = is_discrete or any(map(draw.is_like, found))
        found.append(draw)
        if any(each.likeness == 1 for each in found) if is_discrete else count > _SEEDS_IF_SMALL // 10:
            break
    best = _most_neutral(found, len(found), tuple(given.shape))
    return Derandomized(best.transform, is_exact=is_discrete and best.likeness == 1)


def draws(transform: Transform, sample: Any) -> bool:
    generators = _generators(transform, sample)
    for _ in range(2):  # The first call may import a library, which makes generators.
        with generators.seeded("trial"):
            before = generators.states()
            transform(copied(sample))
            if generators.states() == before:
                return False
    return True


def makes_the_task(transform: Transform, sample: Any) -> bool:
    """Whether its random numbers are what there is to learn: noise to remove, a turn to name, or views to match."""
    if (given := _values(sample)) is None or not draws(transform, sample):
        return False
    results = [_result(FixedDraw(transform, f"task,{n}"), sample) for n in range(8)]
    before, after = (_arrays(each) for each in (sample, results[0]))
    views = [sum(each.shape == own[0].shape for each in own) if own else 0 for own in (before, after)]
    if views[1] > views[0] or (len(after) > len(before) and target_of(sample) is None):
        return True
    if (
        (target := _tensor(target_of(sample))) is not None
        and target.shape == given.shape
        and torch.equal(target, given)
    ):
        return True
    labels = [target_of(each) for each in results]
    return len({int(each) for each in labels if _is_whole_number(each)}) > 1


def _is_whole_number(value: Any) -> bool:
    is_scalar = isinstance(value, int | np.integer) or (isinstance(value, Tensor) and value.numel() == 1)
    return is_scalar and not torch.as_tensor(value).is_floating_point()


def _generators(transform: Transform, sample: Any) -> Generators:
    device = next((each.device for each in leaves(sample) if isinstance(each, Tensor)), None)
    return Generators.of_data(transform, generator_of(device))


def _result(fixed: FixedDraw, sample: Any, generators: Generators | None = None) -> Any:
    with (generators or _generators(fixed, sample)).seeded(fixed.fixed_seed):
        return fixed(copied(sample))


def _tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor).cpu().double()
    is_image = hasattr(value, "getbands")  # Pillow's.
    array = np.asarray(value) if is_image or isinstance(value, np.ndarray | np.number | int | float) else None
    return torch.from_numpy(array.astype(float)) if array is not None and array.dtype.kind in "biuf" else None


def _arrays(sample: Any) -> list[Tensor]:
    return [each for each in map(_tensor, leaves(sample)) if each is not None and each.numel() > 1]


def _values(sample: Any) -> Any:
    """Those of its input, or of the largest array in that. `None` if it has none, as a path."""
    return max(_arrays(input_of(sample)), key=Tensor.numel, default=None)


def _tried(fixed: FixedDraw, sample: Any, given: Tensor, generators: Generators) -> _Draw:
    calls, profiler = [0], sys.getprofile()

    def count(frame: Any, event: str, _: Any) -> None:
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        calls[0] += caller is not None and is_users_file(caller.f_code.co_filename)

    if profiler is None:  # Another one could not be put back.
        sys.setprofile(count)
    try:
        result = _result(fixed, sample, generators)
    finally:
        if profiler is None:
            sys.setprofile(None)
    if (values := _values(result)) is None:  # Such as text.
        return _Draw(fixed, (), 0, (zlib.crc32(repr(input_of(result)).encode()), 0), calls[0])
    pair = (values, given) if values.shape == given.shape else (_thumbnail(values), _thumbnail(given))
    likeness = 0.0
    if pair[0].shape == pair[1].shape:
        likeness = float(torch.corrcoef(torch.stack([each.flatten() for each in pair]))[0, 1].nan_to_num())
    moments = float(values.mean().nan_to_num()), float(values.std().nan_to_num())
    return _Draw(fixed, tuple(values.shape), round(likeness, 6), moments, calls[0])


def _thumbnail(values: Tensor) -> Tensor:
    """Grey and of one size, wherever its channels are."""
    values = values.squeeze()
    while values.dim() > 2 and min(values.shape) <= 4:
        values = values.mean(values.shape.index(min(values.shape)))
    return (
        interpolate(values[None, None], _THUMBNAIL_SIDE, mode="nearest-exact")
        if 0 < values.dim() < 4 and values.numel()
        else values
    )


def _most_neutral(found: list[_Draw], plain: int, shape: tuple[int, ...]) -> _Draw:
    """The most like the input, and of the least work. Then a centred one, and the most usual in brightness."""
    usual = np.median([each.moments for each in found[:plain]], 0)

    def rank(each: _Draw) -> tuple[float, ...]:
        order = 1 if each.shape == shape else -1  # A crop may look like the whole by chance.
        gap = float(np.abs(each.moments - usual).sum())
        return *(-round(each.likeness, 4), each.calls)[::order], not each.transform.is_centred, gap

    return min(found, key=rank)


def _only_augments(best: _Draw, plain: list[_Draw], sample: Any, generators: Generators, *, keeps_crops: bool) -> bool:
    """Whether any sample could be one of its own results: it changes no value on average, and resizes nothing."""
    own, given = input_of(sample), _values(sample)
    if not isinstance(own, Tensor | np.ndarray) or not _is_like(_result(best.transform, sample, generators), sample):
        return False
    is_cropped = best.shape != tuple(own.shape)
    is_blurred = given.std() > 1.001 * np.quantile([each.moments[1] for each in plain], 0.9)
    if keeps_crops if is_cropped else best.likeness < _LEAST_LIKENESS or is_blurred:
        return False

    def results(values: Tensor, draws: list[_Draw]) -> Iterator[Tensor]:
        probe = values.to(torch.as_tensor(own))
        probed = with_input(sample, probe if isinstance(own, Tensor) else probe.numpy())
        return (_values(_result(each.transform, probed, generators)) for each in draws)

    # Values beyond the sample's show a window that it lies inside, and unlike channels show a swap.
    low, high, is_float = given.min(), given.max(), torch.as_tensor(own).is_floating_point()
    levels = [low - 9 * (high - low), given.median(), high + 9 * (high - low)] if is_float else [low, high]
    channels = next((dim for dim, size in enumerate(own.shape) if 1 < size <= 4 and own.ndim > 2), None)
    probes = [level.expand(own.shape) for level in levels]
    if channels is not None:
        colours = torch.linspace(low, high, own.shape[channels], dtype=torch.float64).to(torch.as_tensor(own).dtype)
        probes.append(colours.double().expand(given.movedim(channels, -1).shape).movedim(-1, channels))

    def middles(values: Tensor) -> Tensor:
        rows = (values[None] if channels is None else values.movedim(channels, 0)).flatten(1)
        return rows.contiguous().median(1).values  # Torch reads past the end of one that is expanded.

    tolerance, spreads = 1e-5 * (high - low), []
    for probe in probes:
        seen, level = torch.stack(list(map(middles, results(probe, plain)))), middles(probe)
        if not ((seen.quantile(0.1, 0) - tolerance <= level) & (level <= seen.quantile(0.9, 0) + tolerance)).all():
            return False
        spreads.append(seen.std(0).max())
    if not is_cropped:  # The sample may already have the size that all are brought to.
        larger = given.repeat([1 if dim == channels or size == 1 else 2 for dim, size in enumerate(own.shape)])
        with suppress(Exception):  # Its mask has the old size.
            return next(results(larger, [best])).shape == larger.shape
        return True
    # A crop sees another part of a ramp each time, and a resize all of it.
    ramp = sum(torch.meshgrid([torch.arange(size) for size in own.shape], indexing="ij"), torch.zeros(()))
    seen = torch.stack([each.median() for each in results(low + (high - low) * ramp / ramp.max(), plain)])
    return bool(seen.std() > 2 * min(spreads) + tolerance)


def _is_like(result: Any, sample: Any) -> bool:
    """Whether it has the same kinds of parts, and no label that the sample lacks."""

    def outline(each: Any) -> Any:
        kinds = [(type(leaf), getattr(leaf, "dtype", None), getattr(leaf, "ndim", 0)) for leaf in leaves(each)]
        return list(each) if isinstance(each, Mapping) else None, kinds

    if outline(result) != outline(sample):
        return False
    before, after = (_tensor(target_of(each)) for each in (sample, result))
    return (
        before is None or after is None or bool(torch.isin(after, torch.cat([before.flatten(), torch.zeros(1)])).all())
    )
