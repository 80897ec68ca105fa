"""What goes wrong with data, and the checks of options."""

import importlib
from collections.abc import Collection
from typing import Any


class DataError(ValueError):
    """A file is missing, damaged or ambiguous, or its samples do not go together."""


class WorkerError(RuntimeError):
    """A loader's worker has died or hangs."""


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"`{name}` has to be a whole number of at least {least}, not {value!r:.60}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"`{name}` has to be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}: pip install "outsize[{extra}]"') from error


def some(items: Collection[Any], most: int = 8) -> str:
    """The first few, for a message."""
    shown = [f"{item!r:.80}" for item, _ in zip(items, range(most), strict=False)]
    return ", ".join(shown) + f" and {len(items) - most:,} more" * (len(items) > most)
