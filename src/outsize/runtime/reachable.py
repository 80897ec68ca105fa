"""Looking through the user's objects: their attributes, closures, and the globals that their code names."""

import dis
import functools
import itertools
import logging
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_PLAIN = (int, float, complex, str, bytes, type(None), range, np.generic, os.PathLike)
_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), "<frozen")  # noqa: PTH120
_OUTSIZE = __file__[: __file__.rindex("outsize") + len("outsize")] + os.sep
_CONTAINERS = (dict, list, tuple, deque)
_MOST_OBJECTS = 20_000
# A container that is longer than this holds samples, and its first few stand for all.
_LONGEST, _FIRST_FEW = 128, 8
# Up to this length, it may as well be a list of datasets or of transforms.
_MOST_PARTS = 1024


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


class Reached(NamedTuple):
    """An object, with the way to it and the one that holds it under `name`."""

    way: str
    value: Any
    holder: "Reached | None" = None
    name: Any = None


def objects_in(root: Any) -> Iterator[Reached]:
    """All that is not plain data, however much there is, by the same ways as in `reachable`.

    An object comes once for each of its holders, first by the shortest way. Only lists of samples are passed over.
    """
    waiting, seen = deque([Reached("", root)]), dict[int, Any]()
    while waiting:
        yield (reached := waiting.popleft())
        if id(value := reached.value) not in seen:
            seen[id(value)] = value
            inside = _inside(value, everything=_may_hold_code(value))
            for name, inner in itertools.chain(inside, _inside_modules_of(value), _objects_of_class(value)):
                if not _is_only_data(inner):
                    waiting.append(Reached(f"{reached.way}.{name}", inner, reached, name))


def _is_only_data(value: Any) -> bool:
    if type(value) in _CONTAINERS and len(value) <= _LONGEST:
        return all(is_plain(each) or is_array(each) for each in (value.values() if type(value) is dict else value))
    return is_plain(value) or is_array(value)


def _may_hold_code(value: Any, depth: int = 3) -> bool:
    """Of a container: whether a transform, a dataset or a generator is among its items, or within its first few."""
    if not isinstance(value, _CONTAINERS):
        return False
    items: Iterable[Any] = dict.values(value) if isinstance(value, dict) else value
    if len(value) > _MOST_PARTS:  # Samples may be callable too, as the graphs of PyTorch Geometric are.
        return any(_is_generator(type(each)) for _, each in reachable(list(itertools.islice(items, _FIRST_FEW))))
    if any(map(_is_code, set(map(type, items)))):
        return True
    first_few = (each if isinstance(each, _CONTAINERS) else getattr(each, "__dict__", None) for each in items)
    return depth > 0 and any(_may_hold_code(each, depth - 1) for each in itertools.islice(first_few, _FIRST_FEW))


@functools.lru_cache(maxsize=1024)
def _is_code(kind: type) -> bool:
    is_data = issubclass(kind, (*_PLAIN, *_CONTAINERS)) or hasattr(kind, "__array__") or issubclass(kind, Mapping)
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return is_callable or _is_generator(kind) or (hasattr(kind, "__getitem__") and not is_data)


def _is_generator(kind: type) -> bool:
    return "random" in str(kind.__module__) or kind.__name__ == "Generator"


def _inside_modules_of(function: Any) -> Iterator[tuple[str, Any]]:
    """What the user's code takes from the user's other modules, as in `augmentations.train(image)`."""
    if not is_users_code(function):
        return
    waiting, names = [each for each in _inside_function(function) if _is_users_module(each[1])], names_in(function)
    for way, module in waiting:
        for name in sorted(names & vars(module).keys()):
            yield (found := (f"{way}.{name}", vars(module)[name]))
            if _is_users_module(found[1]) and all(found[1] is not each for _, each in waiting):
                waiting.append(found)


def _objects_of_class(kind: Any) -> Iterator[tuple[str, Any]]:
    """Such as a transform that all datasets of one of the user's classes share."""
    for base in kind.__mro__ if isinstance(kind, type) else ():
        if any(map(is_users_code, vars(base).values())):
            for name, member in sorted(vars(base).items()):
                if not name.startswith("__") and not isinstance(member, type):
                    yield name, member.fget if isinstance(member, property) else member


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_users_file(vars(value).get("__file__") or "<frozen")


def names_in(function: types.FunctionType) -> set[str]:
    """The globals and the attributes that its code names."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return {name for code in codes for name in code.co_names}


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
    is_hdf5 = str(type(value).__module__).startswith("h5py")
    is_ours = str(type(value).__module__).startswith("outsize.") and type(value).__name__ == "Records"
    return (
        is_plain(value) or is_array(value) or is_hdf5 or is_ours or isinstance(value, types.ModuleType | logging.Logger)
    )


def _inside(value: Any, everything: bool) -> Iterator[tuple[Any, Any]]:
    if is_closed_book(value):
        return
    if isinstance(value, _CONTAINERS):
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
            is_setting = (
                is_users and not name.startswith("__") and (is_plain(member) or type(member) in (dict, list, tuple))
            )
            if is_users_code(member) or _is_generator(type(member)) or is_setting:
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
