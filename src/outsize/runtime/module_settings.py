"""What a program has assigned in its own modules since it imported them. A fresh process would not have that."""

import enum
import importlib
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from outsize.runtime.reachable import is_plain, is_users_file

# For each module, the values by the names that lead to them.
ModuleSettings = dict[str, dict[tuple[str, ...], Any]]
_OF_LIBRARIES = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}
# A cluster has Spark's modules outside site-packages, and they hold the state of a worker.
_NOT_THE_PROGRAMS = ("__", "pyspark", "py4j")
_DEEPEST, _LONGEST = 3, 10_000


def collect() -> ModuleSettings:
    """Numbers, text and containers of those: at the top of a module, in its classes, and in its objects."""
    found: ModuleSettings = {}
    for name, module in list(sys.modules.items()):
        own = vars(module) if isinstance(module, types.ModuleType) else {}
        if name in _OF_LIBRARIES:
            found[name] = {(_OF_LIBRARIES[name],): own[_OF_LIBRARIES[name]]}
        elif not name.startswith(_NOT_THE_PROGRAMS) and is_users_file(own.get("__file__") or "<frozen"):
            found[name] = dict(_values(module, name, ()))
    return found


def apply(settings: ModuleSettings) -> None:
    for name, values in settings.items():
        module = importlib.import_module(name) if name in _OF_LIBRARIES else sys.modules.get(name)
        for (*way, last), value in values.items() if module else ():
            with suppress(AttributeError):  # It is frozen, or was itself made later.
                owner: Any = module
                for each in way:
                    owner = getattr(owner, each)
                if not hasattr(owner, last) or repr(getattr(owner, last)) != repr(value):
                    setattr(owner, last, value)


def _values(owner: Any, module: str, way: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in list(vars(owner).items()):
        if not isinstance(name, str) or name.startswith("__") or isinstance(value, enum.Enum | enum.EnumType):
            continue
        is_own_class = isinstance(value, type) and value.__module__ == module
        is_object = not callable(value) and not isinstance(value, types.ModuleType) and hasattr(value, "__dict__")
        if _is_data(value, 0):
            yield (*way, name), value
        elif (is_own_class or is_object) and len(way) < _DEEPEST:
            yield from _values(value, module, (*way, name))


def _is_data(value: Any, depth: int) -> bool:
    if type(value) not in (dict, list, tuple, set, frozenset):
        return is_plain(value)
    inside = [*value, *value.values()] if type(value) is dict and len(value) <= _LONGEST else value
    return depth < _DEEPEST and len(value) <= _LONGEST and all(_is_data(each, depth + 1) for each in inside)
