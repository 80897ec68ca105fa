"""The names of the classes, and numbering one dataset's targets as another does."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.errors import DataError, some


def declared_classes(dataset: Any) -> list[str] | None:
    """In the order of their numbers, by the attributes that torchvision's and Keras's datasets use."""
    for name in ("class_to_idx", "class_indices"):
        numbers = _attribute(dataset, name)
        if isinstance(numbers, dict) and numbers and set(numbers.values()) == set(range(len(numbers))):
            return [str(each) for each in sorted(numbers, key=numbers.__getitem__)]
    for name in ("classes", "class_names"):
        if isinstance(names := _attribute(dataset, name), np.ndarray) and names.dtype.kind in "UO":
            names = names.tolist()
        # Some datasets keep each sample's label under that name.
        if isinstance(names, list | tuple) and names and len(set(map(str, names))) == len(names):
            return list(map(str, names))
    return None


def _attribute(dataset: Any, name: str) -> Any:
    try:
        return getattr(dataset, name)
    except (AttributeError, LookupError):  # A dict whose keys are attributes raises the second.
        return None


@dataclass(frozen=True, eq=False)
class Renumbering:
    """Gives a target the number that its class has in `wanted`.

    Attributes:
        own: The name that each of the dataset's own numbers stands for.
        has_masks: A target that is an array of whole numbers has a class at each point.
    """

    own: dict[int, str]
    wanted: list[str]
    has_masks: bool = False

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.wanted)}

    @cached_property
    def changes_nothing(self) -> bool:
        return all(self._numbers.get(name) == number for number, name in self.own.items())

    def require_known(self, names: Iterable[str]) -> None:
        if unknown := sorted(set(names) - self._numbers.keys()):
            raise DataError(
                f"The validation has classes that the training lacks: {some(unknown)}. The training has "
                f"{some(self.wanted)}. Correct or remove them, or give both the same `classes`."
            )

    def __call__(self, sample: Any) -> Any:
        """A new sample. The given one may be the dataset's own."""
        if isinstance(sample, Mapping):
            if (key := next((key for key in ("target", "label") if key in sample), None)) is not None:
                return {**sample, key: self._target(sample[key])}
        elif isinstance(sample, list | tuple) and len(sample) > 1:
            parts = [sample[0], self._target(sample[1]), *sample[2:]]
            return type(sample)(*parts) if hasattr(sample, "_fields") else type(sample)(parts)
        if self.changes_nothing:
            return sample
        raise self.refusal("its samples have no `target`")

    def _target(self, target: Any) -> Any:
        if isinstance(target, str | bytes):
            return self._number(target.decode(errors="replace") if isinstance(target, bytes) else target)
        if self.changes_nothing:
            return target
        values = np.asarray(target) if isinstance(target, int | float | np.generic | np.ndarray | Tensor) else None
        if values is None or values.dtype.kind not in "iuf" or (values.size > 1 and not self.has_masks):
            raise self.refusal("its targets are not single numbers")
        if (values % 1).any():
            raise self.refusal("its targets are not whole numbers")
        renumbered = self.numbers(values)
        if isinstance(target, Tensor):
            return torch.from_numpy(renumbered)
        return renumbered if isinstance(target, np.ndarray) else type(target)(renumbered)

    def numbers(self, values: Any) -> Any:
        """Of an array. What stands for no class, such as a label to ignore, stays."""
        distinct, places = np.unique(values, return_inverse=True)
        found = [self._number(self.own[each]) if each in self.own else each for each in distinct.tolist()]
        return np.array(found, values.dtype)[places.ravel()].reshape(values.shape)

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            self.require_known([name])
        return self._numbers[name]

    def refusal(self, cause: str) -> DataError:
        return DataError(
            f"The validation has the classes {some(list(self.own.values()))} and the training {some(self.wanted)}, "
            f"so a number would mean another class. It cannot be numbered anew, since {cause}. Make it with the "
            "training's classes, as in `data.open(path, classes=train.classes)`. If its targets are right as they "
            "are, give it an attribute `classes` that is the training's."
        )
