"""Picking a record's input, target and weight from a file's own fields."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from outsize.data.arrays import as_tensor
from outsize.data.errors import DataError, some
from outsize.data.formats.images import Encoded, looks_like_an_image

Fields = str | list[str] | None


class Picks(NamedTuple):
    """The fields that are a sample's input, target and weight.

    Each role has one field, or several to join into a vector.
    """

    input: Fields = None
    target: Fields = None
    weight: Fields = None
    classes: list[str] | None = None

    @property
    def roles(self) -> dict[str, str | list[str]]:
        return {role: fields for role in ("input", "target", "weight") if (fields := getattr(self, role))}

    @property
    def fields(self) -> list[str]:
        return list(
            dict.fromkeys(f for each in self.roles.values() for f in ([each] if isinstance(each, str) else each))
        )

    def with_input_among(self, fields: list[str]) -> "Picks":
        """If only the target was named, the input is all the other fields, less a data frame's index."""
        if not self.target or self.input:
            return self
        rest = [f for f in fields if f not in self.fields and not f.startswith(("Unnamed: ", "__index_level"))]
        return self._replace(input=rest[0] if len(rest) == 1 else rest)

    @property
    def joined(self) -> list[str]:
        return [field for each in self.roles.values() if isinstance(each, list) for field in each]


def are_numbers(classes: list[str] | None) -> bool:
    """Whether all are whole numbers. A stored 2 is then the class of that name, and otherwise the third."""
    return bool(classes) and all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", name) for name in classes or ())


class Picker:
    """Applies the picks to each record.

    Args:
        unwraps: The format stores a single value as a list of one.
    """

    def __init__(self, picks: Picks, classes: list[str] | None, *, unwraps: bool) -> None:
        self.roles, self._fields, self._unwraps = picks.roles, picks.fields, unwraps
        self._classes = {name: at for at, name in enumerate(classes or ())}
        self._are_numbers_names = are_numbers(picks.classes)

    def pick(self, record: Mapping[str, Any], where: str) -> dict[str, Any]:
        if missing := [field for field in self._fields if field not in record]:
            raise DataError(f"{where} has no field {some(missing)}. It has {some(record, 30) or 'none'}.")
        picked = {role: record[role] for role in ("input", "target", "weight") if role in record}
        for role, fields in self.roles.items():
            if isinstance(fields, str):
                picked[role] = self._one(role, record[fields], f"The field {fields!r:.60} of {where}")
                continue
            parts = [_numbers(record[field], f"The field {field!r:.60} of {where}") for field in fields]
            picked[role] = np.concatenate([part.ravel() for part in parts], dtype=np.float32)
        return picked

    def _name_of(self, number: Any) -> Any:
        """The name of the class that it spells, or else itself."""
        if self._are_numbers_names and number % 1 == 0:
            return str(int(number))
        is_whole = not isinstance(number, bool | np.bool_) and isinstance(number, int | np.integer)
        return next((n for n in (str(number), str(number).lower()) if n in self._classes and not is_whole), number)

    def _one(self, role: str, value: Any, what: str) -> Any:
        if self._unwraps and len(value) == 1 and (role != "input" or isinstance(value, list)):
            value = value[0]
        if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # An image in a Hugging Face table.
            value = value["bytes"]
        if isinstance(value, bytes) and looks_like_an_image(value):
            return Encoded(what, value).or_stack()
        if role == "target" and isinstance(value, int | float | np.number | np.bool_):
            value = self._name_of(value)
        if isinstance(value, str | bytes) and role == "target" and self._classes:
            name = value.decode(errors="replace") if isinstance(value, bytes) else value
            if name not in self._classes:
                raise DataError(f"{what} is {name!r:.60}, which is not among the classes.")
            return self._classes[name]
        if value is None or (isinstance(value, list) and not any(isinstance(v, str | bytes | dict) for v in value[:1])):
            value = _numbers(value, what)
            return value.astype(np.float32) if value.dtype == np.float64 else value
        if isinstance(value, int | float | np.number | np.bool_):
            if role == "target" and not isinstance(value, float | np.floating):
                return int(value)
            return np.array([value], np.float32) if role == "input" else np.float32(value)
        return value


def _numbers(value: Any, what: str) -> Any:
    try:
        array = np.asarray(as_tensor(value))
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{what} has to be numbers of a regular shape, none of them missing, and is {value!r:.80}.")
    return array
