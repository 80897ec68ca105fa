"""A copy of a transform without the random steps of MONAI, torchvision, Albumentations, TorchIO, Kornia and Keras."""

import functools
import re
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from outsize.nn.augment import Augment
from outsize.runtime.reachable import is_users_code, names_in

_LIBRARIES = ("monai", "torchvision", "albumentations", "torchio", "kornia", "keras")
# Besides those whose names begin with "Rand", and those with a probability below 1.
_RANDOM = frozenset(
    "AugMix AutoAugment ColorJitter CropNonEmptyMaskIfExists CutMix D4 ElasticTransform GaussianNoise MixUp OneOf "
    "OneOrOther ScaleJitter SomeOf SquareSymmetry TrivialAugmentWide".split()
)
# The options from which Albumentations draws. CLAHE has one too, and is used to prepare.
_RANGE = re.compile(r"(?!clip_)\w*(limit|range)|scale|rotate|shear|translate_\w+")
# A longer container holds data.
_MOST_STEPS = 128


class Unchanged(nn.Module):
    """Takes a random step's place, in the way of calling that any of the libraries has."""

    def forward(self, *samples: Any, **by_name: Any) -> Any:
        return by_name if not samples else samples[0] if len(samples) == 1 else samples


def without_random_steps(transform: Any, *, keeps_crops: bool) -> Any:
    """The transform itself if it has none. It is never changed, since training goes on with it."""

    has_left_out_a_crop = False

    def substitute(step: Any) -> Any:
        nonlocal has_left_out_a_crop
        if has_left_out_a_crop and _library_of(step) in _LIBRARIES and "Crop" in type(step).__name__:
            return Unchanged()  # It makes sure of a patch's size.
        is_crop = step.crop is not None if isinstance(step, Augment) else _sets_the_size(step)
        if keeps_crops and is_crop:
            return _copy_with(step, {"training": False}) if isinstance(step, Augment) else step
        has_left_out_a_crop |= is_crop
        if _library_of(step) == "keras" and not _is_random(step):  # A model of such layers.
            has_random = isinstance(step, nn.Module) and any(map(_is_random, step.modules()))
            return functools.partial(_not_training, step) if has_random else step
        if isinstance(step, Augment) or _is_random(step):
            return functools.partial(_not_training, step) if _library_of(step) == "keras" else Unchanged()
        return None

    return substituted(transform, substitute)


def allowing_missing_keys(transform: Any) -> Any:
    """With MONAI's steps passing over a target that is not there."""

    def substitute(step: Any) -> Any:
        is_strict = _library_of(step) == "monai" and getattr(step, "allow_missing_keys", True) is False
        return _copy_with(step, {"allow_missing_keys": True}) if is_strict else None

    return substituted(transform, substitute)


def substituted(root: Any, substitute: Callable[[Any], Any]) -> Any:
    """With each callable in it replaced by its substitute, if it has one. Only what holds one is copied."""
    done: dict[int, tuple[Any, Any]] = {}

    def changes(named: dict[Any, Any]) -> dict[Any, Any]:
        return {name: new for name, old in named.items() if (new := visit(old)) is not old}

    def visit(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = value, value  # For a cycle.
            done[id(value)] = value, rebuilt(value)
        return done[id(value)][1]

    def rebuilt(value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) <= _MOST_STEPS:
            changed = changes(dict(enumerate(value)))
            return type(value)(changed.get(at, each) for at, each in enumerate(value)) if changed else value
        if type(value) is dict and len(value) <= _MOST_STEPS:
            return value | changed if (changed := changes(value)) else value
        if isinstance(value, types.FunctionType):
            return _function_with(value, changes) if is_users_code(value) else value
        if isinstance(value, types.MethodType):
            changed = changes(vars(value.__self__)) if hasattr(value.__self__, "__dict__") else {}
            is_of_instance = changed and not isinstance(value.__self__, type)
            return types.MethodType(value.__func__, _copy_with(value.__self__, changed)) if is_of_instance else value
        if isinstance(value, functools.partial):
            parts: dict[str, Any] = {"func": value.func, "args": value.args, "keywords": value.keywords}
            parts |= (changed := changes(parts))
            return functools.partial(parts["func"], *parts["args"], **parts["keywords"]) if changed else value
        if not callable(value) or isinstance(value, type) or not hasattr(value, "__dict__"):
            return value
        if (other := substitute(value)) is not None:
            return other
        return _copy_with(value, changed) if (changed := changes(vars(value))) else value

    return visit(root)


def _function_with(function: types.FunctionType, changes: Callable[[dict[Any, Any]], dict[Any, Any]]) -> Any:
    cells = dict(enumerate(function.__closure__ or ()))
    closure = changes({at: cell.cell_contents for at, cell in cells.items() if cell != types.CellType()})
    named = changes({name: function.__globals__[name] for name in names_in(function) & function.__globals__.keys()})
    defaults = changes({"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__})
    if not (closure or named or defaults):
        return function
    cells |= {at: types.CellType(value) for at, value in closure.items()}
    copy = types.FunctionType(function.__code__, function.__globals__ | named, None, None, tuple(cells.values()))
    for name in ("__defaults__", "__kwdefaults__"):
        setattr(copy, name, defaults.get(name, getattr(function, name)))
    return copy


def _copy_with(value: Any, attributes: dict[str, Any]) -> Any:
    """`copy.copy` would run the class's own code for pickling."""
    copy = object.__new__(type(value))
    vars(copy).update(vars(value) | attributes)
    return copy


def _library_of(step: Any) -> str:
    return str(type(step).__module__).partition(".")[0]


def _is_random(step: Any) -> bool:
    if (library := _library_of(step)) not in _LIBRARIES:
        return False
    name, chance = type(step).__name__, vars(step).get("probability" if library == "torchio" else "p", 1)
    if library == "albumentations" and any(_is_range(v) for k, v in vars(step).items() if _RANGE.fullmatch(k)):
        return True
    return name.startswith("Rand") or name in _RANDOM or (isinstance(chance, int | float) and chance < 1)


def _is_range(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_range, value.values()))
    return isinstance(value, tuple) and len(value) == 2 and value[0] != value[1]


def _sets_the_size(step: Any) -> bool:
    has_size = getattr(getattr(step, "rand_affine", None), "spatial_size", None) is not None  # MONAI's RandAffined.
    is_named_so = any(word in type(step).__name__ for word in ("Crop", "Resize", "ShortestSize"))
    return _is_random(step) and _library_of(step) != "keras" and (is_named_so or has_size)


def _not_training(layer: Any, *samples: Any, **options: Any) -> Any:
    return layer(*samples, **options | {"training": False})
