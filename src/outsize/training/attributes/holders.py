"""The things that have attributes, variables or items, behind one interface."""

import argparse
import dataclasses
import dis
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from outsize.runtime.frameworks import framework_of
from outsize.runtime.reachable import is_users_code, is_users_file
from outsize.training.attributes.values import ABSENT, CONTAINERS, computes_its_items, is_absent, is_data

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = sorted(name for name in _OF_EVERY_MODULE if name.endswith("hooks"))
_OF_EVERY_OPTIMIZER = ("defaults", "param_groups", "state", "_opt", "_warned", "_zero_grad", "grad_scale", "found_inf")
# Keras's own records, which do not steer a layer.
_OF_EVERY_LAYER = frozenset({"built", "history", "name", "optimizer", "steps_per_execution", "stop_training"})


class Holder:
    """An object's attributes, in its `__dict__` and its slots."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def read(self) -> dict[Any, Any]:
        kinds = [kind for kind in type(self.thing).__mro__ if "__slots__" in vars(kind)]
        members = (item for kind in kinds for item in vars(kind).items())
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        found = {name: getattr(self.thing, name) for name in slots if hasattr(self.thing, name)}
        return found | getattr(self.thing, "__dict__", {})

    def put(self, key: Any, value: Any) -> None:
        """`ABSENT` deletes it."""
        if is_absent(value):
            with suppress(AttributeError):
                object.__delattr__(self.thing, key)
        elif key in getattr(self.thing, "__dict__", ()):
            vars(self.thing)[key] = value
        else:
            object.__setattr__(self.thing, key, value)

    def containers(self) -> list[Any] | None:
        """Those in which all its state lies, or `None` if only `read` and `put` reach that."""
        return None

    def code(self) -> list[Any]:
        """The classes and the functions that may have state of their own."""
        return [kind for kind in type(self.thing).__mro__ if _is_users_class(kind)]


class ModuleHolder(Holder):
    """A torch module's attributes, buffers, parameters and submodules."""

    def read(self) -> dict[Any, Any]:
        module, own = self.thing, vars(self.thing)
        found = dict(module.named_children())
        found |= dict(module.named_parameters(recurse=False, remove_duplicate=False))
        found |= dict(module.named_buffers(recurse=False, remove_duplicate=False))
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        return found | {name: own[name] for name in list(own) if name not in _OF_EVERY_MODULE and not is_scripted}

    def put(self, key: Any, value: Any) -> None:
        if not is_absent(value):
            setattr(self.thing, key, value)
        elif key in vars(self.thing):
            del vars(self.thing)[key]
        elif key in self.read():
            setattr(self.thing, key, None)

    def containers(self) -> list[Any]:
        own = vars(self.thing)
        return [
            own,
            *(each for each in own.values() if isinstance(each, dict | list | set) and not computes_its_items(each)),
        ]

    def code(self) -> list[Any]:
        hooks = [vars(self.thing).get(name) for name in _HOOKS]
        return [*super().code(), *(hook for each in hooks if isinstance(each, dict) for hook in each.values())]


class LayerHolder(ModuleHolder):
    """A Keras layer's public attributes, and those that the user's own methods name."""

    def read(self) -> dict[Any, Any]:
        named = _names_in_methods(type(self.thing))  # type: ignore[arg-type]
        own = {name: each for name, each in vars(self.thing).items() if name in named or not name.startswith("_")}
        return {name: each for name, each in own.items() if name not in _OF_EVERY_LAYER | _OF_EVERY_MODULE}

    def put(self, key: Any, value: Any) -> None:
        Holder.put(self, key, value)


class VariableHolder(Holder):
    """A Keras variable."""

    def read(self) -> dict[Any, Any]:
        return {"value": self.thing.value}

    def put(self, key: Any, value: Any) -> None:
        if value is not self.thing.value:
            self.thing.assign(value)


class OptimizerHolder(Holder):
    """A torch optimizer, such as a discriminator's that a `step` runs itself."""

    def read(self) -> dict[Any, Any]:
        return {"state": self.thing.state_dict()}

    def put(self, key: Any, value: Any) -> None:
        self.thing.load_state_dict(value)

    def containers(self) -> list[Any]:
        return [vars(self.thing), self.thing.state, *self.thing.state.values(), *self.thing.param_groups]


class OwnOptimizerHolder(Holder):
    """What the job's own optimizer keeps outside its `state_dict`, such as a count of steps."""

    def read(self) -> dict[Any, Any]:
        return {name: each for name, each in vars(self.thing).items() if not name.startswith(_OF_EVERY_OPTIMIZER)}


class GradientsHolder(Holder):
    """Which of a model's parameters require gradients."""

    def read(self) -> dict[Any, Any]:
        return {"requires_grad": tuple(each.requires_grad for each in self.thing.parameters())}

    def put(self, key: Any, value: Any) -> None:
        for parameter, flag in zip(self.thing.parameters(), value, strict=False):
            parameter.requires_grad = flag

    def code(self) -> list[Any]:
        return []


class ClassHolder(Holder):
    """The attributes of a class itself."""

    def read(self) -> dict[Any, Any]:
        members = vars(self.thing).items()
        return {name: each for name, each in members if not name.startswith("__") and not hasattr(each, "__get__")}

    def put(self, key: Any, value: Any) -> None:
        delattr(self.thing, key) if is_absent(value) else setattr(self.thing, key, value)

    def code(self) -> list[Any]:
        return _methods(self.thing)


class FunctionHolder(Holder):
    """A function's attributes, its closure, its defaults and the globals of the user's that it names."""

    def read(self) -> dict[Any, Any]:
        function, found = self.thing, dict[str, Any]()
        if is_users_code(function):
            names = sorted(_globals_in(function.__code__) & function.__globals__.keys())
            found |= {name: function.__globals__[name] for name in names if not name.startswith("__")}
            for name, module in [item for item in found.items() if _is_users_module(item[1])]:
                used = sorted(_names_in(function.__code__) & vars(module).keys())
                found |= {f"{name}.{each}": vars(module)[each] for each in used if not each.startswith("__")}
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            found |= {f"<default {at}>": each for at, each in enumerate(defaults)}
        for name, cell in self._cells().items():
            with suppress(ValueError):  # It is not assigned yet.
                found[name] = cell.cell_contents
        return found | {f"__dict__.{name}": each for name, each in vars(function).items()}

    def put(self, key: Any, value: Any) -> None:
        if key in self._cells():
            cell = self._cells()[key]
            delattr(cell, "cell_contents") if is_absent(value) else setattr(cell, "cell_contents", value)
        elif key in _globals_in(self.thing.__code__):
            ItemsHolder(self.thing.__globals__).put(key, value)
        elif "." in key:  # The rest are the defaults, which change only in place.
            owner, _, name = key.partition(".")
            if thing := self.thing if owner == "__dict__" else self.thing.__globals__.get(owner):
                ItemsHolder(vars(thing)).put(name, value)

    def _cells(self) -> dict[str, Any]:
        return dict(zip(self.thing.__code__.co_freevars, self.thing.__closure__ or (), strict=True))


class PartsHolder(Holder):
    """A bound method or a `partial`."""

    def read(self) -> dict[Any, Any]:
        names = ("func", "args", "keywords") if isinstance(self.thing, functools.partial) else ("__self__", "__func__")
        return {name: getattr(self.thing, name) for name in names}

    def put(self, key: Any, value: Any) -> None:
        """Its parts change only in place."""


class ItemsHolder(Holder):
    """A container with something in it that is not data. A key that is no text or number goes by its place."""

    def read(self) -> dict[Any, Any]:
        if not isinstance(self.thing, dict):
            return dict(enumerate(list(self.thing)))
        return {name: dict.get(self.thing, key, ABSENT) for name, key in self._keys().items()}

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.thing, dict):
            key = self._keys().get(key, key)
            self.thing.pop(key, None) if is_absent(value) else self.thing.__setitem__(key, value)
        elif not isinstance(self.thing, tuple) and not is_absent(value) and key < len(self.thing):
            self.thing[key] = value

    def containers(self) -> list[Any]:
        return [] if isinstance(self.thing, tuple) else [self.thing]

    def _keys(self) -> dict[Any, Any]:
        return {key if type(key) in (str, int) else f"#{at}": key for at, key in enumerate(list(self.thing))}


def holder_for(thing: Any) -> Holder | None:
    """`None` for what is not looked into, such as a logger, a file or a library's client."""
    if computes_its_items(thing):
        return None
    if isinstance(thing, nn.Module) and not framework_of(thing).is_plain_torch:
        return LayerHolder(thing)
    if framework_of(thing).kind_of(thing) == "variable":
        return VariableHolder(thing)
    if isinstance(thing, type):
        return ClassHolder(thing) if _is_users_class(thing) and not hasattr(thing, "__members__") else None
    if isinstance(thing, types.FunctionType):
        return None if _package_of(thing) in ("torch", "keras", "outsize") else FunctionHolder(thing)
    for kinds, holder in _BY_TYPE:
        if isinstance(thing, kinds):
            return holder(thing)
    if isinstance(thing, (*CONTAINERS, torch.Tensor, types.ModuleType)) or hasattr(type(thing), "__members__"):
        return None
    if _is_users_class(type(thing)):
        return Holder(thing)
    if _package_of(type(thing)) in (*sys.stdlib_module_names, "outsize") or not hasattr(thing, "__dict__"):
        return None
    has_state = callable(thing) or dataclasses.is_dataclass(thing) or hasattr(type(thing), "load_state_dict")
    return Holder(thing) if has_state or all(is_data(each, ()) for each in vars(thing).values()) else None


_BY_TYPE: list[tuple[Any, type[Holder]]] = [
    (nn.Module, ModuleHolder),
    (torch.optim.Optimizer, OptimizerHolder),
    ((types.MethodType, functools.partial), PartsHolder),
    ((dict, list, tuple, deque), ItemsHolder),
    ((types.SimpleNamespace, argparse.Namespace), Holder),
]


def unwrapped(thing: Any) -> Any:
    """Without `torch.compile` or one of torch's decorators, so that its state has the same names."""
    if type(thing).__name__ == "OptimizedModule":
        return next(thing.children())
    if isinstance(thing, types.FunctionType):
        return inspect.unwrap(thing, stop=is_users_code)
    return thing


def _package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_users_module(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and is_users_file(vars(thing).get("__file__") or "<frozen")


def _is_users_class(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    if _package_of(kind) in sys.stdlib_module_names:
        return False
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _methods(kind: type) -> list[types.FunctionType]:
    """By their names, which reordering the class does not change."""
    members = (getattr(each, "__func__", getattr(each, "fget", each)) for _, each in sorted(vars(kind).items()))
    return [unwrapped(each) for each in members if is_users_code(unwrapped(each))]


@functools.lru_cache(maxsize=256)
def _names_in_methods(kind: type) -> frozenset[str]:
    methods: Iterable[types.FunctionType] = (each for base in kind.__mro__ for each in _methods(base))
    return frozenset().union(*(_names_in(each.__code__) for each in methods))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return own.union(*(_globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))
