"""Finding by trial the least random form of a function that cannot be taken apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from outsize.data.derandomizing.fixed_draw import FixedDraw
from outsize.data.derandomizing.library_steps import without_random_steps
from outsize.data.loading.generators import Generators, generator_of
from outsize.data.trees import copied, input_of, leaves, target_of, with_input

Transform = Callable[[Any], Any]
_SEEDS, _SEEDS_IF_LARGE, _LARGE = 32, 12, 2**21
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
    """

    transform: FixedDraw
    shape: tuple[int, ...]
    likeness: float
    moments: tuple[float, float]


def derandomized(transform: Transform | None, sample: Any, *, keeps_crops: bool) -> Derandomized:
    """Without libraries' random steps. What still draws is left out if it only augments, and else held to one draw.

    Args:
        keeps_crops: The result has the size that it has in training.
    """
    if transform is None:
        return Derandomized(None)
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
    found, generators = list[_Draw](), _generators(plain[0], sample)
    for fixed in plain:
        if (values := _values(_result(fixed, sample, generators))) is None:  # Such as text.
            return Derandomized(fixed, is_exact=False)
        found.append(_described(fixed, values, given))
    if len({each[1:] for each in found}) == 1:
        return Derandomized(plain[0])
    for fixed in (FixedDraw(transform, seed, is_centred=True) for seed in seeds):
        try:
            found.append(_described(fixed, _values(_result(fixed, sample, generators)), given))
        except Exception:  # It cannot do with numbers that are all alike.
            break
    best = _most_neutral(found, len(plain))
    if best[1:] == _described(best.transform, given, given)[1:]:
        return Derandomized(best.transform)
    if _only_augments(best, plain, sample, generators, keeps_crops=keeps_crops):
        return Derandomized(None)
    return Derandomized(best.transform, sum(each[1:] == best[1:] for each in found) > 2 and best.likeness != 0)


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
    targets = [_tensor(target_of(each)) for each in (sample, *results)]
    if len(list(leaves(results[0]))) > len(list(leaves(sample))) and (
        targets[0] is None or _values(results[0]) is None
    ):
        return True
    if targets[0] is not None and targets[0].shape == given.shape and given.is_floating_point():
        return torch.equal(targets[0], given) or any(torch.equal(given, t) for t in targets[1:] if t is not None)
    return len({each.item() for each in targets[1:] if each is not None and each.numel() == 1}) > 1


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


def _values(sample: Any) -> Any:
    """Those of its input, if that is one array."""
    return _tensor(input_of(sample))


def _described(fixed: FixedDraw, values: Tensor, given: Tensor) -> _Draw:
    pair = (values, given) if values.shape == given.shape else (_thumbnail(values), _thumbnail(given))
    likeness = 0.0
    if pair[0].shape == pair[1].shape and pair[0].numel() > 1:
        likeness = float(torch.corrcoef(torch.stack([each.flatten() for each in pair]))[0, 1].nan_to_num())
    moments = values.mean().nan_to_num(), values.std(correction=0).nan_to_num()
    return _Draw(fixed, tuple(values.shape), round(likeness, 6), (float(moments[0]), float(moments[1])))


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


def _most_neutral(found: list[_Draw], plain: int) -> _Draw:
    """The most like the input. Among equals a centred one, and then the most usual in brightness and contrast."""
    usual = np.median([each.moments for each in found[:plain]], 0)

    def rank(each: _Draw) -> tuple[float, bool, float]:
        return -round(each.likeness, 4), not each.transform.is_centred, float(np.abs(each.moments - usual).sum())

    return min(found, key=rank)


def _only_augments(
    best: _Draw, plain: list[FixedDraw], sample: Any, generators: Generators, *, keeps_crops: bool
) -> bool:
    """Whether the sample could be one of its own results: it changes no value on average, and resizes nothing."""
    own, result = input_of(sample), _result(best.transform, sample, generators)
    if not isinstance(own, Tensor | np.ndarray) or not _is_like(result, sample):
        return False
    given, is_cropped = _values(sample), best.shape != tuple(own.shape)
    if keeps_crops if is_cropped else best.likeness < _LEAST_LIKENESS:
        return False

    def middles(values: Tensor) -> Tensor:
        """The median of each result, for a sample with those values."""
        probe = torch.as_tensor(own).new_empty(own.shape).copy_(values)
        probe = with_input(sample, probe if isinstance(own, Tensor) else probe.numpy())
        return torch.stack([_values(_result(each, probe, generators)).median() for each in plain])

    low, high = given.min(), given.max()
    tolerance, spreads = 1e-6 * (high - low), []
    for level in (low, given.median(), high):
        seen = middles(level.expand(own.shape))
        if not seen.quantile(0.1) - tolerance <= level <= seen.quantile(0.9) + tolerance:
            return False
        spreads.append(seen.std())
    ramp = sum(torch.meshgrid([torch.arange(size) for size in own.shape], indexing="ij"), torch.zeros(()))
    # A crop sees another part of a ramp each time, and a resize all of it.
    return not is_cropped or bool(middles(low + (high - low) * ramp / ramp.max()).std() > 2 * max(spreads) + tolerance)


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
