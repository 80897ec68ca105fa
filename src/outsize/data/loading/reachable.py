"""Looking through the user's objects: their attributes, closures, and the globals that their code names."""

import dis
import functools
import itertools
import logging
import os
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_PLAIN = (int, float, complex, str, bytes, type(None), range, np.generic, os.PathLike)
_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), "<frozen")  # noqa: PTH120
_OUTSIZE = __file__[: __file__.rindex("outsize") + len("outsize")] + os.sep
_MOST_OBJECTS = 20_000
# A container that is longer than this holds samples, and its first few stand for all.
_LONGEST, _FIRST_FEW = 128, 8


def reachable(root: Any, *, everything: bool = False) -> Iterator[tuple[str, Any]]:
    """Each object with the way to it. The ways are the same in any process that has a copy of `root`."""
    waiting, seen = deque([("", root)]), {id(root): root}
    for _ in itertools.count() if everything else range(_MOST_OBJECTS):
        if not waiting:
            return
        way, value = waiting.popleft()
        yield way, value
        for name, inner in _inside(value, everything):
            if is_plain(inner) or id(inner) not in seen:
                if not is_plain(inner):
                    seen[id(inner)] = inner
                waiting.append((f"{way}.{name}", inner))


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def is_users_code(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and is_users_file(function.__code__.co_filename)


def is_users_file(file: str) -> bool:
    return not file.startswith(_OUTSIZE) and not any(folder in file for folder in _LIBRARIES)


def is_closed_book(value: Any) -> bool:
    """What is not looked into. All of these are safe to share among threads."""
    is_hdf5 = type(value).__module__.startswith("h5py")
    is_ours = type(value).__module__.startswith("outsize.") and type(value).__name__ == "Records"
    return (
        is_plain(value) or is_array(value) or is_hdf5 or is_ours or isinstance(value, types.ModuleType | logging.Logger)
    )


def _inside(value: Any, everything: bool) -> Iterator[tuple[Any, Any]]:
    if is_closed_book(value):
        return
    if isinstance(value, dict | list | tuple | deque):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        is_whole = everything or len(value) <= _LONGEST
        for at, (key, inner) in enumerate(items if is_whole else itertools.islice(items, _FIRST_FEW)):
            yield key if is_plain(key) else at, inner
    elif isinstance(value, types.FunctionType):
        yield from _inside_function(value)
    elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        yield "__self__", value.__self__
        yield "__func__", getattr(value, "__func__", None)
    elif isinstance(value, functools.partial):
        yield from [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    elif isinstance(value, type):
        yield from _inside_class(value)
    else:
        attributes = getattr(value, "__dict__", None)
        yield from list(attributes.items()) if isinstance(attributes, Mapping) else []
        for kind in type(value).__mro__:
            slots = [name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)]
            yield from ((name, getattr(value, name, None)) for name in slots if "__slots__" in vars(kind))
        yield "__class__", type(value)


def _inside_class(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        is_users = any(map(is_users_code, vars(base).values()))
        for name, member in sorted(vars(base).items(), key=lambda item: item[0]):
            member = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
            is_generator = "random" in type(member).__module__ or type(member).__name__ == "Generator"
            is_setting = (
                is_users and not name.startswith("__") and (is_plain(member) or type(member) in (dict, list, tuple))
            )
            if is_users_code(member) or is_generator or is_setting:
                yield name, member


def _inside_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    if is_users_code(function):
        yield "__defaults__", function.__defaults__
        yield "__kwdefaults__", function.__kwdefaults__
        yield from (
            (name, function.__globals__[name]) for name in _globals(function.__code__) if name in function.__globals__
        )


@functools.lru_cache(maxsize=1024)
def _globals(code: types.CodeType) -> list[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return sorted(own.union(*(_globals(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))))
